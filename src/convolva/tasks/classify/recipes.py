"""How to train a classifier on the data at hand.

`propose` knows the images. `revise` also knows the network, and how well a linear probe does on its features.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import asdict, replace
from statistics import median
from typing import TYPE_CHECKING

import numpy as np
from torch import nn

from convolva import nets
from convolva.data.augment import Augmentation
from convolva.data.records import counted
from convolva.errors import InputError
from convolva.tasks.choices import Choices, ProbeScore, backbone, is_large
from convolva.tasks.classify.settings import ClassifySettings
from convolva.tasks.recipe import Recipe

if TYPE_CHECKING:
    from convolva.data.records import Dataset
    from convolva.data.statistics import DatasetStatistics
    from convolva.tasks.network import TaskNetwork
    from convolva.tasks.options import Options

BACKBONE = "mobilenet_v3_large"
TINY = 64  # pixels a side, up to which an image gives a pretrained network little to work with
PLENTY = 10_000  # tiny images, from which a small network of their own does as well in less time
MANY = 4000  # training images, from which batch norm learns their statistics anew
IMBALANCE = 3  # the largest class against the smallest
NEARLY_PERFECT = 0.99  # a linear probe that scores this leaves nothing to fine-tune for
POOR = 0.75  # a linear probe that scores less has features that do not suit the images

_VARIED = Augmentation(mirror=True, rotate=10, scale=(0.9, 1.3), shift=0.03, brightness=0.2, contrast=0.2)


def class_sizes(dataset: Dataset) -> np.ndarray:
    sizes = Counter(label for sample in dataset.samples for label in sample.labels)
    return np.array([sizes[name] for name in dataset.names])


def propose(dataset: Dataset, statistics: DatasetStatistics, options: Options, choices: Choices) -> Recipe:
    count, sizes = len(dataset.samples), class_sizes(dataset)
    if not dataset.multi_label and len(dataset.names) < 2:
        raise InputError(
            f"{dataset.source} has only the class {dataset.names[0]}, and a classifier needs two classes or more. "
            "Give each class a folder of its own, side by side."
        )
    if options.transfer == "none":
        recipe = _from_scratch(count, statistics, options)
    elif _side(statistics) <= TINY and count >= PLENTY and not (options.transfer or options.model or options.weights):
        why = f"{count:,} tiny images are enough to learn from"
        recipe = _from_scratch(count, statistics, options).but(why, transfer="none")
    else:
        recipe = _transferred(count, statistics, options, choices)
    if dataset.multi_label:
        recipe = replace(recipe, label_smoothing=0.0)
    elif (ratio := sizes.max() / sizes[sizes > 0].min()) >= IMBALANCE:
        recipe = recipe.but(f"the largest has {ratio:.0f} times the images of the smallest", balance=True)
    validation = min(0.15, max(3000, 10 * len(sizes)) / count)  # more would add little certainty
    return replace(recipe, validation=validation, settings=asdict(ClassifySettings(dataset.multi_label)))


def revise(recipe: Recipe, count: int, network: TaskNetwork, probe: ProbeScore | None, options: Options) -> Recipe:
    if recipe.transfer == "none":
        return _with_scratch_rate(recipe, network)
    if probe:
        alone = f"a linear probe reaches {probe.value:.1%} {probe.metric} on {counted(probe.images, 'held-out image')}"
        if probe.value >= NEARLY_PERFECT and not (options.epochs or options.minutes):
            recipe = recipe.but(f"{alone}, which leaves nothing to fine-tune for", transfer="head")
        elif recipe.transfer == "partial" and not is_large(recipe.model):
            if probe.value < POOR:
                recipe = recipe.but(f"{alone}, so ImageNet's features do not suit these images", transfer="full")
            else:
                recipe = recipe.but(f"{alone}, so the early features suit these images", transfer="partial")
    # New batch-norm statistics undo the linear probe at a stroke, which only a long run makes up for.
    normalised = any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules())
    keep = not (recipe.transfer == "full" and count >= MANY and normalised)
    # AdamW moves a weight by about the rate, and pretrained networks' weights differ tenfold in size.
    weights = [weight for weight in network.stages[-2:].parameters() if weight.ndim > 1]
    typical = median(weight.square().mean().sqrt().item() for weight in weights)
    lr = float(f"{typical * (0.003 if keep else 0.01):.1g}")
    why = "small beside the pretrained weights"
    return replace(recipe.but(why, lr=lr), optimizer="adamw", freeze_batch_norm=keep)


def _transferred(count: int, statistics: DatasetStatistics, options: Options, choices: Choices) -> Recipe:
    model = backbone(BACKBONE, options, choices)
    usual = nets.describe(model).size
    # Small images are enlarged, because a pretrained network shrinks its input 32 times.
    side = int(np.clip(3 * _side(statistics), usual * 3 / 7, usual))
    if not (options.model or options.weights or options.transfer == "head"):
        side = max(side, min(round(side * choices.enlargement), _side(statistics)))
    recipe = Recipe(
        model=model,
        size=_size(model, side, statistics, options),
        fit="stretch",
        transfer="partial",
        frozen=3,
        epochs=int(np.clip(round(10 * (1000 / count) ** 0.4), 3, 20)),
        batch=32 if count >= 400 else 16,
        loss="cross-entropy",
        ema=0.3,
        dropout=0.2,
        label_smoothing=0.0 if options.transfer == "head" else 0.1,
        augmentation=_VARIED,
        views=None if options.minutes is not None else 5,
        reasons={"model": "pretrained on ImageNet", "size": _about(statistics)},
    )
    if is_large(model):  # each epoch of fine-tuning would take longer than all of its features
        only_a_probe = choices.deepest and not (options.transfer or options.epochs or options.minutes)
        return replace(recipe, transfer="head", label_smoothing=0.0) if only_a_probe else recipe
    if statistics.grey or _side(statistics) <= TINY:
        return recipe.but(
            f"{'grey' if statistics.grey else 'tiny'} images are unlike ImageNet's photos", transfer="full"
        )
    return recipe


def _from_scratch(count: int, statistics: DatasetStatistics, options: Options) -> Recipe:
    model, side = options.model, _side(statistics)
    if model is None:
        side = min(side, 96)
    elif (description := nets.describe(model)).kind == "line":
        side = min(side, description.size)
    else:
        side = int(np.clip(side, min(description.size, 96), description.size))
    size = _size(model, side, statistics, options)
    tiny = _side(statistics) <= TINY
    return Recipe(
        model=model or _small_network(size),
        size=size,
        fit="stretch",
        transfer="none",
        epochs=int(np.clip(round(10 * (60_000 / count) ** 0.4), 8, 60)),
        batch=128 if max(size) <= TINY and count >= PLENTY else 32,
        loss="cross-entropy",
        weight_decay=0.05,
        warmup=0.2,
        schedule="linear",
        label_smoothing=0.1,
        augmentation=Augmentation(mirror=True, shift=0.04) if tiny else _VARIED,
        reasons={"model": "a small network learns soonest from scratch", "size": _about(statistics)},
    )


def _with_scratch_rate(recipe: Recipe, network: TaskNetwork) -> Recipe:
    def weights(kind: type[nn.Module], part: nn.Module) -> int:
        return sum(p.numel() for layer in part.modules() if isinstance(layer, kind) for p in layer.parameters())

    convolutions = weights(nn.Conv2d, network)
    unnormalised = weights(nn.Linear, network.head.get_submodule("pool")) + (
        0 if weights(nn.BatchNorm2d, network) else convolutions
    )
    if unnormalised > 2e6:
        return recipe.but("low, because large layers without batch norm die easily", lr=2e-4, optimizer="adamw")
    return replace(recipe, lr=1e-3 if convolutions > 2e6 else 5e-3, optimizer="adamw")


def _small_network(size: tuple[int, int]) -> str:
    """A line of 3x3 layers that halves the image until at most 8 cells are left a side."""
    halvings = int(np.clip(math.ceil(math.log2(min(size) / 8)), 0, 5))
    blocks = [f"conv {min(32 << level, 256)} 3x3 same, bn, relu" for level in range(halvings + 1)]
    later = [f"maxpool 2, {block}, {block}" for block in blocks[1:]]
    return ", ".join([blocks[0], *(later or blocks * 2), "gap"])


def _size(model: str | None, side: int, statistics: DatasetStatistics, options: Options) -> tuple[int, int]:
    """As many pixels as a square of this side, in about the shape of the images."""
    if options.size is not None:
        return options.size, options.size
    if side <= TINY or (model and nets.describe(model).kind == "timm"):  # some of timm's take squares only
        return side, side
    tallness = math.sqrt(np.clip(statistics.height / statistics.width, 1 / 4, 4))
    return max(32 * round(side * tallness / 32), TINY), max(32 * round(side / tallness / 32), TINY)


def _side(statistics: DatasetStatistics) -> int:
    return round(math.sqrt(statistics.height * statistics.width))


def _about(statistics: DatasetStatistics) -> str:
    return f"the images are about {statistics.width}x{statistics.height}"
