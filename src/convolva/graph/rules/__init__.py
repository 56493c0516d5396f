"""Which calls into PyTorch are operations that we have kernels for. Importing a module enters its rules in `table`.

Each rule takes a recorder and the call's own arguments, and returns the tensor that stands for the result. It
raises `Unmatched` for anything unusual, an invalid call included, and the call is then PyTorch's to make.
"""

from convolva.graph.rules import convolutions, elementwise, layout, norms, spatial

__all__ = ["convolutions", "elementwise", "layout", "norms", "spatial"]
