"""Heatmaps: which parts of an image an answer rests on.

A network that says where things are puts such maps out itself. For a classifier they are class activation maps
(Grad-CAM), which take a gradient through its last layers, and so import PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from convolva.errors import InputError
from convolva.host.threads import torch_threads
from convolva.inference.tiles import over_tiles
from convolva.tasks.dense.stitching import stitched

if TYPE_CHECKING:
    from torch import nn

    from convolva.data.resize import Placement
    from convolva.data.tiles import Scene
    from convolva.inference.backend import Forward
    from convolva.tasks.decoder import Decoder
    from convolva.tasks.network import TaskNetwork

_SMALLEST = 3  # cells a side, in a map that can point anywhere

# From cold to hot, in RGBA. It brightens all the way, so that it reads in grey and to the colour-blind.
_RAMP = np.array([(8, 8, 48, 165), (110, 25, 130, 130), (240, 90, 40, 125), (255, 235, 70, 135)])
_PALETTE = np.stack([np.interp(np.linspace(0, len(_RAMP) - 1, 256), range(len(_RAMP)), part) for part in _RAMP.T], 1)


class NoHeatmap(InputError):
    """The network has no map that could show where it looks."""

    def __init__(self) -> None:
        super().__init__(
            "This model has no map that shows where it looks. A heatmap needs a convolutional network, "
            "trained with its task's default --loss."
        )


class Explainer:
    def __init__(
        self,
        decoder: Decoder[Any],
        forward: Forward,
        build: Callable[[], TaskNetwork],
        prepare: Callable[[nn.Module], Forward],
    ) -> None:
        """`forward` runs the network that `build` makes, and `prepare` gives the like for its early stages."""
        self._resize = decoder.config.resize
        if decoder.heatmaps(forward(np.zeros((1, *self._resize.shape), np.uint8), None)):
            self._maps: Forward = lambda pixels, threads: decoder.heatmaps(forward(pixels, threads))
        elif decoder.gives_logits:
            self._maps = _class_activation(build(), decoder.config.shape, prepare)
        else:
            raise NoHeatmap

    def heatmaps(self, pixels: np.ndarray, threads: int | None = None) -> np.ndarray:
        """For images at the network's size, (images, height, width) from 0 to 255."""
        size = self._resize.width, self._resize.height
        levels = [
            [Image.fromarray(one.astype(np.float32)).resize(size, Image.Resampling.BICUBIC) for one in level]
            for level in self._maps(pixels, threads)
        ]
        return np.rint(255 * np.nan_to_num(np.array(levels).max(0)).clip(0, 1)).astype(np.uint8)

    def stitched(self, scene: Scene, threads: int | None = None) -> np.ndarray:
        """The heatmap of an image that is seen in tiles, at their scale."""
        tiles = (heatmaps[:1] for heatmaps in over_tiles(scene, self.heatmaps, 1, threads))
        return np.concatenate([np.rint(strip[0]).astype(np.uint8) for strip in stitched(scene.layout, tiles)])


def overlay(image: Image.Image, heatmap: np.ndarray, placement: Placement) -> Image.Image:
    """A copy of the image, of any size, under the heatmap of the network's input in which it was placed."""
    shades = Image.fromarray(placement.unpadded(heatmap)).resize(image.size, Image.Resampling.BILINEAR)
    shades.putpalette(_PALETTE.astype(np.uint8).tobytes(), "RGBA")
    colours, result = shades.convert("RGBA"), image.convert("RGB")
    result.paste(colours, mask=colours)
    return result


def _class_activation(
    network: TaskNetwork, shape: tuple[int, int, int], prepare: Callable[[nn.Module], Forward]
) -> Forward:
    """Each cell of the last map, times the gradient of the highest logit in that cell.

    Under global average pooling this is Grad-CAM. Under dense layers, where a cell's place matters, it is HiResCAM.
    """
    import torch

    outputs = network.feature_maps(torch.zeros(1, *shape))
    stages = [index + 1 for index, output in outputs.items() if min(output.shape[2:]) >= _SMALLEST]
    if not stages:
        raise NoHeatmap
    early, late = prepare(network.stages[: stages[-1]]), network.after(stages[-1])

    def maps(pixels: np.ndarray, threads: int | None) -> list[np.ndarray]:
        with torch.enable_grad(), torch_threads(threads):
            features = torch.from_numpy(early(pixels, threads)[0]).requires_grad_()
            (gradient,) = torch.autograd.grad(late(features.clone()).amax(1).sum(), features)
            evidence = (gradient * features.detach()).sum(1).relu().numpy()
        return [evidence / evidence.max((1, 2), keepdims=True).clip(1e-30)]

    return maps
