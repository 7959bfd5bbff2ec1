"""One adapter for each built-in backend. They are imported only in a worker."""

BUILT_IN = {
    "native": "conformance.backends.native:Native",
    "native-cuda": "conformance.backends.native:NativeCuda",
    "torch": "conformance.backends.torch:Torch",
    "torch-cuda": "conformance.backends.torch:TorchCuda",
    "ggml": "conformance.backends.ggml:Ggml",
    "ggml-vulkan": "conformance.backends.ggml_vulkan:GgmlVulkan",
    "onnxruntime": "conformance.backends.onnxruntime:OnnxRuntime",
    "mlx": "conformance.backends.mlx:Mlx",
    "compressed-tensors": "conformance.backends.compressed_tensors:CompressedTensors",
    "bitsandbytes": "conformance.backends.bitsandbytes:Bitsandbytes",
    "quark": "conformance.backends.quark:Quark",
    "quark-cuda": "conformance.backends.quark:QuarkCuda",
    "torchao": "conformance.backends.torchao:Torchao",
    "vllm": "conformance.backends.vllm:Vllm",
    "aiter": "conformance.backends.aiter:Aiter",
    "transformers": "conformance.backends.transformers:Transformers",
    "vllm-engine": "conformance.backends.vllm_engine:VllmEngine",
}
