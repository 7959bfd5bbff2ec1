"""The reference reader of quantized checkpoints. It reads one tensor at a time, and never unpickles or runs code.

`reader.open_checkpoint` gives the layers, `Layer.read` one layer's weights, and `flaws` what is wrong with them.
"""
