"""Fitting what tells an unfamiliar image: a Gaussian of the training images' features, and a cut-off on distance."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from convolva.data.folds import draw_folds
from convolva.errors import InputError
from convolva.inference.batches import batch_size, in_batches
from convolva.inference.familiarity import Familiarity, Gaussian, appearance, directions

if TYPE_CHECKING:
    from convolva.model import Model
    from convolva.training.setup import Setup

FALSE_ALARMS = 0.02  # the share of new images like the training images that may be called unfamiliar
MOST_COMPONENTS = 64

_IMAGES_PER_COMPONENT = 4  # with fewer, the components are noise, and begin to describe single images
_SHRINKAGE = 0.1  # of the mean variance, added in every direction
_ROUNDING = 1e-3  # a distance that another precision can put between an image and itself
_FOLDS = 5
_MOST_TRAINING, _MOST_VALIDATION = 1500, 500  # images


def fit_familiarity(setup: Setup, model: Model, at_hand: np.ndarray | None = None) -> Familiarity:
    """`at_hand` is what the last layer takes for each of `setup.known`, if the layers before it learned nothing."""
    images, rng = setup.images, np.random.default_rng(0)
    train = np.sort(rng.permutation(len(images.train))[:_MOST_TRAINING])
    val = np.sort(rng.permutation(len(images.val))[:_MOST_VALIDATION])
    rows = np.concatenate([train, len(images.train) + val])
    indices = setup.known[rows]

    def features_at(batch: Sequence[int], threads: int | None = None) -> np.ndarray:
        return model.features(images.store.inputs(batch), threads)

    # A last layer that takes a whole map takes more numbers than the features have.
    if at_hand is not None and at_hand.shape[1] == features_at(indices[:1].tolist()).shape[1]:
        features = at_hand[rows]
    else:
        features = np.concatenate(list(in_batches(features_at, indices, batch_size(model.config, model.backend))))
    features = np.nan_to_num(features, posinf=0, neginf=0)
    distances = out_of_fold_distances(features, _folds(setup, indices))
    # Features that learned nothing favour no image, so the validation images are like any others.
    cutoff = choose_cutoff(*np.split(distances, [len(train) if at_hand is None else len(rows)]))
    bounds = fit_bounds(images.store.inputs([index]) for index in indices)
    return Familiarity(fit_gaussian(features, _rank(features)), cutoff, bounds, model.identity)


def fit_bounds(batches: Iterable[np.ndarray]) -> np.ndarray:
    """From half of the least contrast among these images to twice the most, and as far beyond their colours."""
    statistics = np.concatenate([appearance(np, pixels) for pixels in batches])
    return np.stack([statistics.min(0) - 1, statistics.max(0) + 1])


def fit_gaussian(features: np.ndarray, rank: int) -> Gaussian:
    """Probabilistic PCA with shrinkage."""
    points = directions(torch, torch.from_numpy(features))
    mean, width = points.mean(0), points.shape[1]
    offsets = (points - mean) / math.sqrt(len(points))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _, spreads, axes = torch.svd_lowrank(offsets, min(rank + 8, *points.shape))
    variances, total = spreads[:rank].square(), offsets.square().sum()
    narrow = (total - variances.sum()).clamp(0) / max(width - rank, 1) + _SHRINKAGE * total / width + 1e-12
    discounts = 1 - (narrow / (variances + narrow)).sqrt()
    return Gaussian(mean.numpy(), (axes[:, :rank] * discounts.sqrt()).T.contiguous().numpy())


def out_of_fold_distances(features: np.ndarray, folds: Sequence[np.ndarray]) -> np.ndarray:
    """Of each image from a Gaussian that was fitted without its fold. The folds are masks."""
    distances = np.zeros(len(features))
    for held in folds:
        gaussian = fit_gaussian(features[~held], _rank(features))
        # On PyTorch's threads, which those of NumPy's BLAS would spin against.
        distances[held] = gaussian.distances(torch, torch.from_numpy(features[held])).numpy()
    return distances


def choose_cutoff(training: np.ndarray, validation: np.ndarray) -> float:
    """The conformal quantile of out-of-fold distances, or with few images the longest.

    A network draws the images that it learns from together, and the validation images show by how much.
    """
    least = _ROUNDING
    if len(validation):
        training = training * max(np.median(validation) / max(np.median(training), _ROUNDING), 1)
        least = max(least, float(np.quantile(validation, 1 - FALSE_ALARMS)))
    ordered = np.sort(np.concatenate([training, validation]))
    rank = min(math.ceil((len(ordered) + 1) * (1 - FALSE_ALARMS)), len(ordered))
    return max(float(ordered[rank - 1]), least)


def _rank(features: np.ndarray) -> int:
    return max(min(len(features) // _IMAGES_PER_COMPONENT, features.shape[1], MOST_COMPONENTS), 1)


def _folds(setup: Setup, indices: np.ndarray) -> list[np.ndarray]:
    """Duplicates and similar images share one. Apart, each would vouch for the other, and new images look strange."""
    try:
        parts = draw_folds(setup.images.store.samples, indices, setup.images.relations, _FOLDS, 0).parts
    except InputError:  # some class has too few groups to be on both sides
        families = np.unique(setup.images.relations.duplicates[indices], return_inverse=True)[1]
        parts = [indices[families % _FOLDS == fold] for fold in range(_FOLDS)]
    return [np.isin(indices, part) for part in parts if 0 < len(part) < len(indices)]
