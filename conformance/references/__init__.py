"""What the right answer is. Nothing here is shared with a backend or a kernel.

`numpy` is the judge, and `gguf` decodes GGUF blocks for it. A case can name a module of `LIBRARIES`
instead: it has a function for each op, named like the op, which runs in a worker process.
"""

JUDGE = "numpy"
LIBRARIES = {"torch": "conformance.references.torch", "quark": "conformance.references.quark"}
