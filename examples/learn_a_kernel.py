"""One 3x3 layer, shown only inputs and outputs, finds the vertical-edge kernel."""

import lessons
import torch
from torch import nn

from convolva import ops


def experiment(quick):
    images = torch.randn(4 if quick else 32, 1, 12, 12)
    targets = torch.from_numpy(ops.correlate(images, ops.KERNELS["vertical"]))
    layer = nn.Conv2d(1, 1, 3)
    optimiser = torch.optim.SGD(layer.parameters(), lr=0.05)
    kernels = {}
    for step in range(101):
        if step in (0, 3, 10, 100):
            kernels[step] = layer.weight.detach()[0, 0].numpy().copy()
        optimiser.zero_grad()
        nn.functional.mse_loss(layer(images), targets).backward()
        optimiser.step()
    print(kernels[100].round(3) + 0.0)
    return kernels


def draw(figure, kernels):
    for axes, (step, kernel) in zip(figure.subplots(1, len(kernels)), kernels.items(), strict=True):
        axes.imshow(kernel, cmap="RdBu_r", vmin=-2, vmax=2)
        axes.set(title=f"after {step} steps", xticks=[], yticks=[])
        for row in range(3):
            for column in range(3):
                axes.text(column, row, f"{kernel[row, column]:z.2f}", ha="center", va="center")


if __name__ == "__main__":
    lessons.main(__doc__, experiment, draw)
