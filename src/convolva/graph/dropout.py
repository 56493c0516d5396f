"""Dropout in training, as a product that the kernels can defer.

PyTorch draws the factors at the time of the call, so the random numbers are those that it would have used itself.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convolva.graph.patches import original
from convolva.graph.torch_internals import no_subclass_functions

# Those that draw one number for each channel of an input with so many axes.
DROPOUTS = {original(functional, "dropout"): 2, original(functional, "dropout2d"): 4}


def as_product(function: Any, x: Tensor, **kwargs: Any) -> tuple[Any, tuple[Tensor, ...], dict[str, Any]]:
    """The function, arguments and keywords of a call that does the same."""
    if not (kwargs["training"] and kwargs["p"] and x.ndim == DROPOUTS[function]):
        return function, (x,), kwargs
    # Numbers are drawn in the order of memory, which these lay out as PyTorch does.
    with no_subclass_functions():
        ones = torch.ones_like(x) if x.ndim == 2 else x.new_ones(*x.shape[:2], 1, 1)
    return original(Tensor, "mul_" if kwargs["inplace"] else "mul"), (x, function(ones, **kwargs)), {}
