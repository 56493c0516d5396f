"""A model's network in a plain loop of PyAV and PyTorch, for `video.py`: python video_loop.py MODEL VIDEO PRECISION

It has channels last, tuned malloc and batches of four, and takes each heatmap's peak.
"""

import sys
from itertools import islice

import av
import numpy as np
import torch

import convolva

model = convolva.load(sys.argv[1])
config, network = model.config, model.module.to(memory_format=torch.channels_last)
scale, shift = (torch.from_numpy(one)[:, None, None] for one in (config.scale, config.shift))
_, height, width = config.shape
with (
    av.open(sys.argv[2]) as container,
    torch.inference_mode(),
    torch.autocast("cpu", enabled=sys.argv[3] == "bfloat16"),
):
    frames = (frame.to_ndarray(width=width, height=height, format="rgb24") for frame in container.decode(video=0))
    while batch := list(islice(frames, 4)):
        heatmaps, _ = network(torch.from_numpy(np.stack(batch)).permute(0, 3, 1, 2) * scale + shift)
        heatmaps.flatten(2).argmax(2)
