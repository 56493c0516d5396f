"""Joining, slicing and reshaping, and the calls that change nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convolva.graph import ops
from convolva.graph.recorder import Recorder, require
from convolva.graph.rules.table import rule
from convolva.kernels.compiler.rounding import ceil_div


@rule("cat concat")
def _concatenate(t: Recorder, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    require(len(tensors) and (view := t.view(tensors[0])) != "nhwc" and dim % tensors[0].ndim == 1)
    sources = [t.image(x, view) for x in tensors]
    shapes = [t.shape(source) for source in sources]
    n, _, height, width = shapes[0]
    require({(s[0], *s[2:]) for s in shapes} == {(n, height, width) if view == "nchw" else (n, 1, 1)})
    return t.add(ops.Concat(), sources, view=view)


def _channels(t: Recorder, x: Tensor, first: int, count: int) -> Tensor:
    return t.add(ops.ChannelSlice(first, count), [t.image(x, "nchw")], alias_of=x)


@rule("split", moves_only=True)
def _split(t: Recorder, x: Tensor, split_size: Any, dim: int = 0) -> Any:
    require(x.ndim == 4 and dim in (1, -3))
    channels = x.shape[1]
    if isinstance(split_size, int):
        require(split_size > 0)
        split_size = [min(split_size, channels - first) for first in range(0, channels, split_size)]
    require(sum(split_size) == channels)
    return tuple(_channels(t, x, sum(split_size[:i]), count) for i, count in enumerate(split_size))


@rule("chunk", moves_only=True)
def _chunk(t: Recorder, x: Tensor, chunks: int, dim: int = 0) -> Any:
    require(x.ndim == 4 and chunks > 0)
    return _split(t, x, ceil_div(x.shape[1], chunks), dim)


@rule("__getitem__", moves_only=True)
def _index(t: Recorder, x: Tensor, index: Any) -> Tensor:
    require(x.ndim == 4 and isinstance(index, tuple) and 2 <= len(index) <= 4)
    batch, channels, *rest = index
    require(all(part is ... or (isinstance(part, slice) and part == slice(None)) for part in rest))
    require(isinstance(batch, slice) and batch == slice(None) and isinstance(channels, slice))
    first, stop, step = channels.indices(x.shape[1])
    require(step == 1)
    return _channels(t, x, first, stop - first)


@rule("view reshape", moves_only=True)
def _reshape(t: Recorder, x: Tensor, *shape: Any) -> Tensor:
    wanted = list(shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape)
    require(wanted and all(isinstance(n, int) and n for n in wanted) and wanted.count(-1) < 2)
    final = tuple(x.numel() // -math.prod(wanted) if n == -1 else n for n in wanted)
    require(math.prod(final) == x.numel())
    if t.is_held(x):
        require(x.numel() in x.shape and not t.differentiable)  # with gradients, autograd has to see the view
        return t.alias(x, final, None)
    require(t.view(x) != "nhwc")
    n, channels, height, width = t.shape(t.image(x, t.view(x)))
    require(final in ((n, channels, height, width), (n, channels * height * width)))
    return t.alias(x, final, "nchw" if len(final) == 4 else "flat")


@rule("flatten", moves_only=True)
def _flatten(t: Recorder, x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    require(x.ndim > 1 and start_dim == 1 and end_dim in (-1, x.ndim - 1))
    return _reshape(t, x, len(x), -1)


@rule("permute", moves_only=True)
def _permute(t: Recorder, x: Tensor, *dims: Any) -> Tensor:
    order = tuple(dims[0] if len(dims) == 1 and isinstance(dims[0], Sequence) else dims)
    require((t.view(x), order) in (("nchw", (0, 2, 3, 1)), ("nhwc", (0, 3, 1, 2))))
    return t.alias(x, tuple(x.shape[axis] for axis in order), "nhwc" if order[1] == 2 else "nchw")


@rule("dropout dropout2d", moves_only=True)
def _dropout(t: Recorder, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    require(not training or p == 0)
    return x


@rule("contiguous", moves_only=True)
def _contiguous(t: Recorder, x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    return x if x.is_contiguous(memory_format=memory_format) else t.copy(x)


@rule("float", moves_only=True)
def _float(t: Recorder, x: Tensor) -> Tensor:
    require(x.dtype == torch.float32)
    return x


@rule("to", moves_only=True)
def _to(t: Recorder, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    require(all(not isinstance(a, Tensor) and a in (x.dtype, torch.device("cpu")) for a in (*args, *kwargs.values())))
    return x
