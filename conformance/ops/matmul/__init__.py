"""Products `x @ W.T`, with one operand or both in a block format."""
