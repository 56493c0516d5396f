"""The table of operations that run on the kernels. All that is known about one is in its own class.

`base` says what an operation must provide, and `graph.rules` which calls into PyTorch become which operation.
"""

from __future__ import annotations

from convolva.graph.nodes import Op
from convolva.graph.ops.activate import Activate
from convolva.graph.ops.add import Add
from convolva.graph.ops.base import NativeOp
from convolva.graph.ops.channels import ChannelSlice, Concat
from convolva.graph.ops.conv import Conv
from convolva.graph.ops.conv_transpose import ConvTranspose
from convolva.graph.ops.gate import Gate
from convolva.graph.ops.group_norm import GroupNorm
from convolva.graph.ops.layer_norm import LayerNorm
from convolva.graph.ops.norms import BatchNorm, Scale
from convolva.graph.ops.pools import AdaptivePool, Pool, Upsample
from convolva.graph.ops.resampling import Bilinear, Pad

OPS: tuple[type[NativeOp], ...] = (
    Activate,
    AdaptivePool,
    Add,
    BatchNorm,
    Bilinear,
    ChannelSlice,
    Concat,
    Conv,
    ConvTranspose,
    Gate,
    GroupNorm,
    LayerNorm,
    Pad,
    Pool,
    Scale,
    Upsample,
)


def native(op: Op) -> NativeOp:
    """The same operation, if the table has it."""
    if not isinstance(op, NativeOp) or type(op) not in OPS:
        raise NotImplementedError(f"{type(op).__name__} is not in the table of operations")
    return op
