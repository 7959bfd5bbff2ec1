"""A legal and a faulty kernel for `own_op`, entered as those of the catalogue are."""

# isort: skip_file
from conformance.selfcheck.shelf import Shelf


def plain(x, w, sign, gain, relu):
    product = x.float() @ w.float().T * (gain if sign == "plus" else -gain)
    return (product.relu() if relu else product).to(x.dtype)


shelf = Shelf("gain_matmul", dtype=["float16"])
shelf.legal("plain", plain)
shelf.faulty("short", "tails", "", lambda x, w, sign, gain, relu: plain(x[:, 1:], w[:, 1:], sign, gain, relu))
Plain, Short = (kernel.backend() for kernel in shelf.kernels.values())
