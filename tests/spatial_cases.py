"""What the tests of localize, landmarks and detect build their cases from."""

from pathlib import Path

import numpy as np
import torch

from convolva import tasks
from convolva.data.records import Box, Dataset, Instance, Keypoint, Sample
from convolva.data.resize import Resize
from convolva.tasks.config import Config
from convolva.tasks.decoder import Predictions

SIZE = 64, 96  # not square, so that a mix-up of the axes shows
NETWORK = "conv 8 3x3 stride=2 pad=1, relu, maxpool 2, residual 8 stride=2, residual 8 stride=2"
SETTINGS = {
    "localize": {"loss": "heatmap", "strides": [8, 16], "width": 8, "reach": 16.0},
    "landmarks": {"loss": "heatmap", "strides": [8, 16], "width": 8, "window": None},
    "detect": {"strides": [8, 16], "width": 8, "overlap": 0.6, "limit": 20},
    "pose": {
        "keypoints": ["p", "q"],
        "skeletons": {},
        "strides": [8, 16],
        "width": 8,
        "reach": 8.0,
        "limit": 6,
        "window": None,
    },
    "semantic": {"coarsest": 16, "crop": None},
    "segment": {"coarsest": 16, "crop": None, "radius": 8.0},
}


def config(task, names=("a", "b"), **settings):
    resize = Resize(*SIZE, "letterbox")
    return Config(task, NETWORK, tuple(names), resize, (0.5,) * 3, (0.25,) * 3, settings=SETTINGS[task] | settings)


def sample(name="x.png", boxes=(), points=(), size=SIZE):
    """A box is a label, four edges and perhaps `ignore`. The points, as `Keypoint` takes them, are one instance."""
    instances = [Instance(label, Box(*rest[:4]), ignore=any(rest[4:])) for label, *rest in boxes]
    instances += [Instance(points=tuple(Keypoint(*point) for point in points))] if points else []
    return Sample(name, np.broadcast_to(np.uint8(0), (*size, 3)), instances=tuple(instances))


def dataset(samples, names=("a", "b"), mirror=()):
    kind = "points" if any(one.subject.points for one in samples) else "boxes"
    return Dataset(Path("drawn"), "drawn", kind, tuple(names), tuple(samples), mirror)


def predictions(config, samples, **arrays):
    placements = [config.resize.place(one.image.shape[1], one.image.shape[0]) for one in samples]
    arrays = {name: np.asarray(values) for name, values in arrays.items()}
    return Predictions(tasks.named(config.task).decoder(config), [one.name for one in samples], arrays, placements)


def scorer(config, samples, **arrays):
    """The task's scorer, when it has taken these decoded arrays as one batch."""
    return tasks.named(config.task).scorer.over(config, [predictions(config, samples, **arrays)], samples)


def blank_maps(config, images):
    """Maps of the shapes that the task's head gives."""
    maps = tasks.named(config.task).learner.build(config).eval()(torch.zeros(images, *config.shape))
    return [torch.zeros_like(one) for one in (maps if isinstance(maps, tuple) else [maps])]
