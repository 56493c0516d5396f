"""A cheap stand-in for training: ridge regression on frozen features, cross-validated image by image."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

PENALTIES = (0.03, 0.3, 3.0)  # times the mean squared length of a feature vector


def held_out(
    features: np.ndarray, values: np.ndarray, folds: Sequence[np.ndarray], asked: np.ndarray | None = None
) -> np.ndarray:
    """Each image's `values`, as a regression on the other folds predicts them. The folds are masks of the images.

    The arrays are (images, rows, ...). The penalty is the one that errs least. Features that are `asked` about are
    answered in place of the image's own, and have no part in the fit.
    """
    inputs, targets = torch.from_numpy(features), torch.from_numpy(values)
    variance, mean = torch.var_mean(inputs, (0, 1), correction=0)
    spread = variance.sqrt()
    spread += spread.mean() / 10 + 1e-12  # so that nearly dead features stay small
    spread *= (variance / spread.square()).sum().sqrt() + 1e-12
    both = inputs[None] if asked is None else torch.stack([inputs, torch.from_numpy(asked)])
    both = functional.pad((both - mean) / spread, (0, 1), value=1)
    if inputs.shape[:2].numel() < both.shape[-1]:  # the solution lies in the span of the rows
        both = both @ torch.linalg.qr(both[0].flatten(0, 1).T).Q
    inputs = both[0]

    parts = [(inputs[fold].flatten(0, 1), targets[fold].flatten(0, 1)) for fold in folds]
    grams, moments = torch.stack([x.T @ x for x, _ in parts]), torch.stack([x.T @ y for x, y in parts])
    grams, moments = grams.sum(0) - grams, moments.sum(0) - moments
    predictions = torch.zeros(len(PENALTIES), len(both), *targets.shape)
    for predicted, penalty in zip(predictions, PENALTIES, strict=True):
        lower, _ = torch.linalg.cholesky_ex(grams + penalty * torch.eye(inputs.shape[2]))
        for fold, coefficients in zip(folds, torch.cholesky_solve(moments, lower), strict=True):
            predicted[:, fold] = both[:, fold] @ coefficients
    return predictions[(predictions[:, 0] - targets).square().flatten(1).sum(1).argmin(), -1].numpy()
