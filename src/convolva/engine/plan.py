"""Inference on NumPy arrays. A plan that was cached loads and runs without importing torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from convolva.engine.frozen_graph import FrozenGraph
from convolva.errors import InputError
from convolva.host.cache import Cache
from convolva.host.precision import check_precision
from convolva.kernels.compiler import isa
from convolva.kernels.compiler.routine import python_files
from convolva.kernels.operations.array_cache import ArrayCache

if TYPE_CHECKING:
    from torch import nn

PLANS = ArrayCache(Cache("plans", limit=2 << 30))
_MOST_IMAGES = 256  # in one run of a program, which bounds its arena

ImageShape = tuple[int, int, int]  # (c, h, w)


class Plan:
    """A network in eval mode, frozen as it was, for one image size and any batch size. Threads may share it.

    plan = Plan.of(module, (3, 224, 224), "fast")
    (logits,) = plan(images, scale=1 / 255)
    """

    def __init__(self, shape: ImageShape, run: Callable[..., list[np.ndarray]]) -> None:
        self.shape, self._run = shape, run

    @classmethod
    def of(cls, module: nn.Module, shape: ImageShape, precision: str = "fast") -> Plan:
        from convolva.engine.freezing import for_arrays

        return cls(shape, for_arrays(module, shape, check_precision(precision)))

    @classmethod
    def cached(cls, key: str, build: Callable[[], nn.Module], shape: ImageShape, precision: str = "fast") -> Plan:
        """`key` names the content of the module, which is built only if this user has no plan of it."""
        key = repr((key, tuple(shape), _version(), isa.supported()))
        if not (stored := PLANS.get(key)):
            plan = cls.of(build(), shape, precision)
            if isinstance(plan._run, FrozenGraph):
                PLANS.put(key, plan._run.to_arrays())
            if not (stored := PLANS.get(key)):  # by way of the file, so that this process's packed weights are kept too
                return plan
        return cls(shape, FrozenGraph.from_mapped(stored, check_precision(precision)))

    def __call__(
        self, images: np.ndarray, scale: ArrayLike = 1.0, shift: ArrayLike = 0.0, threads: int | None = None
    ) -> list[np.ndarray]:
        """The outputs, shaped as PyTorch shapes them, for `images * scale + shift`. Images are (n, h, w, c)."""
        channels, height, width = self.shape
        if images.shape[1:] != (height, width, channels) or not len(images):
            raise InputError(f"Expected images of shape (n, {height}, {width}, {channels}), got {images.shape}.")
        images = np.ascontiguousarray(images, np.uint8 if images.dtype == np.uint8 else np.float32)
        factors = [np.full(channels, values, np.float32) for values in (scale, shift)]
        parts = [
            self._run(images[i : i + _MOST_IMAGES], *factors, threads) for i in range(0, len(images), _MOST_IMAGES)
        ]
        return parts[0] if len(parts) == 1 else [np.concatenate(outputs) for outputs in zip(*parts, strict=True)]


@cache
def _version() -> Sequence[tuple[str, int, int]]:
    """Changes with any code that shapes a graph, released or not."""
    package = Path(__file__).parents[1]
    files = (file for name in ("kernels", "graph", "engine", "nets", "tasks") for file in python_files(package / name))
    return [(file.name, (status := file.stat()).st_size, status.st_mtime_ns) for file in files]
