"""Warp and recolour a batch of pictures in one pass."""

from __future__ import annotations

import numpy as np


def resample(
    pixels: np.ndarray, backward: np.ndarray, colours: np.ndarray, out_size: tuple[int, int], fill: int | None
) -> np.ndarray:
    import torch
    from torch.nn.functional import grid_sample

    n, h, w, c = pixels.shape
    y, x = np.mgrid[: out_size[0], : out_size[1]].astype(np.float32) + 0.5
    theta = backward * np.array([2 / w, 2 / h])[:, None] - np.array([0, 0, 1])
    grid = torch.from_numpy(np.stack([x, y, np.ones_like(x)], -1)).view(1, -1, 3) @ torch.from_numpy(theta).float().mT
    source = torch.from_numpy(pixels).permute(0, 3, 1, 2).float() - (fill or 0)
    mode = "border" if fill is None else "zeros"
    out = grid_sample(source, grid.view(n, *out_size, 2), padding_mode=mode, align_corners=False) + (fill or 0)
    mix = torch.from_numpy(colours).float()
    out = torch.baddbmm(mix[:, None, :, c], out.flatten(2).mT, mix[:, :, :c].mT)
    return out.round_().clamp_(0, 255).byte().view(n, *out_size, c).numpy()
