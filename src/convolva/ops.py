"""The operations of the course on NumPy arrays or lists, channels first, without PyTorch.

    ops.correlate([1, 4, 2, 0, 9, 1, 3], [0.25, 0.5, 0.25])  # [2.75, 2, 2.75, 4.75, 3.5]
    ops.correlate(photo.transpose(2, 0, 1), ops.KERNELS["sobel"], padding="same")

Answers are float32 for input that float32 holds exactly (itself, and integers of up to 16 bits), and float64 otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from convolva.errors import InputError

__all__ = ["KERNELS", "avg_pool", "convolve", "correlate", "global_avg_pool", "max_pool"]

PerAxis = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]

_SMALL = 200_000  # multiply-adds that NumPy finishes before generated code would have started
_SHORT_ROW = 32


def _fixed(rows: ArrayLike, divisor: int = 1) -> np.ndarray:
    kernel = np.array(rows) / divisor
    kernel.flags.writeable = False
    return kernel


# Edge kernels are positive where light is left of or above dark.
KERNELS: Mapping[str, np.ndarray] = MappingProxyType(
    {
        "identity": _fixed([[0, 0, 0], [0, 1, 0], [0, 0, 0]]),
        "box": _fixed(np.ones((3, 3)), 9),
        "gaussian": _fixed([[1, 2, 1], [2, 4, 2], [1, 2, 1]], 16),
        "sharpen": _fixed([[0, -1, 0], [-1, 5, -1], [0, -1, 0]]),
        "edge": _fixed([[-1, -1, -1], [-1, 8, -1], [-1, -1, -1]]),
        "vertical": _fixed([[1, 0, -1], [1, 0, -1], [1, 0, -1]]),
        "horizontal": _fixed([[1, 1, 1], [0, 0, 0], [-1, -1, -1]]),
        "sobel": _fixed([[1, 0, -1], [2, 0, -2], [1, 0, -1]]),
        "sobel_horizontal": _fixed([[1, 2, 1], [0, 0, 0], [-1, -2, -1]]),
    }
)


def correlate(
    x: ArrayLike, kernel: ArrayLike, padding: Padding = "valid", stride: PerAxis = 1, *, dims: int | None = None
) -> np.ndarray:
    """Slide `kernel` over `x` as it is. In 2-D, and with an optional batch axis in front of `x`'s channels:

        x           kernel             result
        (h, w)      (kh, kw)           (h', w')
        (c, h, w)   (kh, kw)           (c, h', w')   each channel alone
        (c, h, w)   (c, kh, kw)        (h', w')      channels summed
        (c, h, w)   (f, c, kh, kw)     (f, h', w')   filters stacked
        (h, w)      (f, kh, kw)        (f, h', w')

    1-D is the same with one axis for two. It is chosen when `x` or `kernel` has one axis, or by `dims=1`.
    `padding` is "valid", "same", "full", zeros for every side, or for each axis a number or `(before, after)`.
    """
    return _correlate(x, kernel, padding, stride, dims, flip=False)


def convolve(
    x: ArrayLike, kernel: ArrayLike, padding: Padding = "valid", stride: PerAxis = 1, *, dims: int | None = None
) -> np.ndarray:
    """`correlate`, with the kernel flipped along each axis that it slides on."""
    return _correlate(x, kernel, padding, stride, dims, flip=True)


def max_pool(
    x: ArrayLike, window: PerAxis = 2, stride: PerAxis | None = None, padding: Padding = 0, *, dims: int | None = None
) -> np.ndarray:
    """The largest value in each window of each channel. The stride is the window unless given. Padding never wins."""
    return _each_channel(*_pooling(x, window, stride, padding, dims), None)


def avg_pool(
    x: ArrayLike, window: PerAxis = 2, stride: PerAxis | None = None, padding: Padding = 0, *, dims: int | None = None
) -> np.ndarray:
    """The mean of each window of each channel, which is correlation with a uniform kernel. Padding counts as zeros."""
    array, slide = _pooling(x, window, stride, padding, dims)
    sums = _each_channel(array, slide, np.ones(slide.window))
    sums /= math.prod(slide.window)
    return sums


def global_avg_pool(x: ArrayLike, *, dims: int | None = None) -> np.ndarray:
    """The mean of each channel: (c, h, w) gives (c,)."""
    array = _numbers(x, "x")
    dims = _dims(dims, array)
    _refuse_channels_last(array, dims)
    # An axis at a time is several times quicker on a transposed photo.
    rows = array.mean(-2, np.float64) if dims == 2 else array
    return np.asarray(rows.mean(-1, np.float64), _result_type(array))


@dataclass(frozen=True)
class _Slide:
    """How a window moves over height and width. A 1-D signal is a picture of one row."""

    dims: int
    size: tuple[int, int]
    window: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[tuple[int, int], tuple[int, int]]

    @property
    def output(self) -> tuple[int, int]:
        axes = zip(self.size, self.window, self.padding, self.stride, strict=True)
        height, width = ((n - k + sum(p)) // s + 1 for n, k, p, s in axes)
        return height, width


def _correlate(
    x: ArrayLike, kernel: ArrayLike, padding: Padding, stride: PerAxis, dims: int | None, flip: bool
) -> np.ndarray:
    array, weights = _numbers(x, "x"), _numbers(kernel, "The kernel")
    dims = _dims(dims, array, weights)
    if flip:
        weights = np.flip(weights, tuple(range(-dims, 0)))
    slide = _slide(array, weights.shape[-dims:], stride, padding, dims)
    outer, bank = array.shape[:-dims], weights.shape[:-dims]
    if not bank:
        _refuse_channels_last(array, dims)
        return _each_channel(array, slide, weights)
    channels, batch = (outer[-1], outer[:-1]) if outer else (1, ())
    filters = bank if len(bank) == 1 and not outer else bank[:-1]
    if len(bank) > 2 or (*filters, channels) not in (bank, (*bank, 1)):
        raise InputError(
            f"x of shape {array.shape} has {channels} channel(s), which a kernel of shape {weights.shape} does not "
            f"match. Channels come first: give a kernel of {(channels, *weights.shape[-dims:])}, or a stack of them."
        )
    planes = array.reshape(-1, channels, *slide.size, 1)
    result = _apply(planes, slide, weights.reshape(-1, channels, *slide.window))
    return result.reshape(*batch, *filters, *slide.output[-dims:])


def _pooling(
    x: ArrayLike, window: PerAxis, stride: PerAxis | None, padding: Padding, dims: int | None
) -> tuple[np.ndarray, _Slide]:
    array = _numbers(x, "x")
    dims = _dims(1 if dims is None and np.shape(window) == (1,) else dims, array)
    _refuse_channels_last(array, dims)
    return array, _slide(array, _whole(window, dims, "window"), window if stride is None else stride, padding, dims)


def _each_channel(array: np.ndarray, slide: _Slide, kernel: np.ndarray | None) -> np.ndarray:
    weights = None if kernel is None else kernel.reshape(1, 1, *slide.window)
    if array.ndim == 3 and slide.dims == 2 and len(array) <= 4 and array.transpose(1, 2, 0).flags.c_contiguous:
        # A transposed photo is filtered as it lies in memory, and the result lies the same way.
        return _apply(array.transpose(1, 2, 0)[None, None], slide, weights)[0, 0].transpose(2, 0, 1)
    result = _apply(array.reshape(-1, 1, *slide.size, 1), slide, weights)
    return result.reshape(*array.shape[: -slide.dims], *slide.output[-slide.dims :])


def _apply(planes: np.ndarray, slide: _Slide, weights: np.ndarray | None) -> np.ndarray:
    """(n, c, h, w, interleaved) to (n, f, h', w', interleaved). Without weights, each window's maximum."""
    images, channels, _, _, interleaved = planes.shape
    filters = 1 if weights is None else len(weights)
    shape = (images, filters, *slide.output, interleaved)
    small = math.prod(shape) * channels * math.prod(slide.window) <= _SMALL
    # Our lanes run along a row. Short rows of many filters are a matrix product, and of wide strides a reduction.
    misfit = slide.output[1] * interleaved < _SHORT_ROW and (filters >= 16 or slide.stride[1] > 8)
    if not small and not misfit:
        from convolva.kernels.isa import Unavailable

        try:
            return _on_kernels(planes, slide, weights, np.empty(shape, _result_type(planes)))
        except Unavailable:
            pass
    real = planes.astype(_result_type(planes), copy=False)
    padded = np.pad(real, ((0, 0), (0, 0), *slide.padding, (0, 0)), constant_values=-np.inf if weights is None else 0)
    windows = sliding_window_view(padded, slide.window, (2, 3))[:, :, :: slide.stride[0], :: slide.stride[1]]
    if weights is None:
        return windows.max((-2, -1))
    return np.einsum("ncyxpij,fcij->nfyxp", windows, weights.astype(real.dtype, copy=False), optimize=filters >= 16)


def _on_kernels(planes: np.ndarray, slide: _Slide, weights: np.ndarray | None, result: np.ndarray) -> np.ndarray:
    from convolva.kernels.filters import TYPES, Filtering, filter_planes
    from convolva.kernels.memory import constant
    from convolva.kernels.program import Program, Schedule

    planes = np.ascontiguousarray(planes, planes.dtype if planes.dtype in TYPES else result.dtype)
    images, channels, _, _, interleaved = planes.shape
    before = slide.padding[0][0], slide.padding[1][0]
    shape = Filtering(
        planes.dtype, images, channels, slide.size, interleaved, slide.window, slide.stride, before, slide.output
    )
    schedule = Schedule()
    filter_planes(schedule, shape, constant(planes), constant(result), weights)
    Program(schedule).run()
    return result


def _result_type(array: np.ndarray) -> type[np.floating]:
    return np.float32 if np.can_cast(array.dtype, np.float32) else np.float64


def _numbers(values: ArrayLike, name: str) -> np.ndarray:
    try:
        array = np.asarray(values)
        if array.dtype == object:  # fractions, or integers beyond 64 bits
            array = np.vectorize(float, otypes=[float])(array)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} must be an array of real numbers, or lists of them of equal length.") from error
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise InputError(f"{name} must be an array of real numbers, not {array.dtype} of shape {array.shape}.")
    return array


def _dims(dims: int | None, *arrays: np.ndarray) -> int:
    most = min(2, *(array.ndim for array in arrays))
    if dims not in (None, 1, most):
        raise InputError(f"dims must be 1 or 2, and no more than the arrays have axes, not {dims!r}.")
    return dims or most


def _refuse_channels_last(array: np.ndarray, dims: int) -> None:
    """Read as channels first, a photo straight from `read_image` would give an answer, and a useless one."""
    if dims == 2 and array.ndim == 3 and array.shape[2] == 3 and min(array.shape[:2]) >= 16:
        raise InputError(
            f"x of shape {array.shape} looks like a picture with its channels last. Pass x.transpose(2, 0, 1), "
            f"or x[None] if it really is {len(array)} channels that are 3 pixels wide."
        )


def _slide(array: np.ndarray, window: Sequence[int], stride: PerAxis, padding: Padding, dims: int) -> _Slide:
    size, sides = array.shape[-dims:], _sides(padding, window)
    padded = [length + sum(pair) for length, pair in zip(size, sides, strict=True)]
    if any(length < k for length, k in zip(padded, window, strict=True)):
        raise InputError(
            f"A window of {'x'.join(map(str, window))} does not fit in an input of {'x'.join(map(str, padded))}, "
            "padding included. Pad more, or use a smaller window."
        )
    # Any stride beyond the input gives one output, and need not size a buffer.
    strides = [min(s, length) for s, length in zip(_whole(stride, dims, "stride"), padded, strict=True)]
    return _Slide(dims, _two(size, 1), _two(window, 1), _two(strides, 1), _two(sides, (0, 0)))


def _two(axes: Sequence[Any], row: Any) -> tuple[Any, Any]:
    return axes[0] if len(axes) == 2 else row, axes[-1]


def _sides(padding: Padding, window: Sequence[int]) -> list[tuple[int, ...]]:
    """The padding before and after, on each axis."""
    if isinstance(padding, str):
        if padding.lower() == "same":
            return [((k - 1) // 2, k // 2) for k in window]
        if padding.lower() not in ("valid", "full"):
            raise InputError(f'padding must be "valid", "same", "full" or numbers, not {padding!r}.')
        return [(k - 1, k - 1) if padding.lower() == "full" else (0, 0) for k in window]
    axes = _spread(padding, len(window))
    if len(window) == 1 and len(axes) == 2:
        axes = [axes]
    if len(axes) != len(window):
        raise InputError(f"padding needs an entry for each of {len(window)} axes, not {padding!r}.")
    return [_whole(axis, 2, "padding of an axis", least=0) for axis in axes]


def _spread(setting: Any, count: int) -> list[Any]:
    return list(setting) if np.iterable(setting) else [setting] * count


def _whole(setting: Any, count: int, name: str, least: int = 1) -> tuple[int, ...]:
    values = _spread(setting, count)
    if len(values) != count or not all(isinstance(value, Integral) and int(value) >= least for value in values):
        raise InputError(f"The {name} must be a whole number of at least {least}, or {count} of them, not {setting!r}.")
    return tuple(map(int, values))
