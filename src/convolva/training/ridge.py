"""A cheap stand-in for training: ridge regression on frozen features, cross-validated image by image."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from convolva.tasks.choices import TrialRows

PENALTIES = (0.03, 0.3, 3.0)  # times the mean squared length of a feature vector


def held_out(taught: TrialRows, scored: TrialRows, folds: Sequence[np.ndarray]) -> np.ndarray:
    """The values of each image's `scored` rows, as a regression on the other folds' `taught` rows predicts them.

    The folds are masks of the images. The penalty is the one that errs least.
    """
    features, values = (
        [torch.from_numpy(array).float() for array in pair]
        for pair in ((taught.features, scored.features), (taught.values, scored.values))
    )
    variance, mean = torch.var_mean(features[1], (0, 1), correction=0)
    spread = variance.sqrt()
    spread += spread.mean() / 10 + 1e-12  # so that nearly dead features stay small
    spread *= (variance / spread.square()).sum().sqrt() + 1e-12
    inputs, tests = (functional.pad((rows - mean) / spread, (0, 1), value=1) for rows in features)
    if inputs.shape[:2].numel() < inputs.shape[2]:  # the solution lies in the span of the rows
        basis = torch.linalg.qr(inputs.flatten(0, 1).T).Q
        inputs, tests = inputs @ basis, tests @ basis

    parts = [(inputs[fold].flatten(0, 1), values[0][fold].flatten(0, 1)) for fold in folds]
    grams, moments = torch.stack([x.T @ x for x, _ in parts]), torch.stack([x.T @ y for x, y in parts])
    grams, moments = grams.sum(0) - grams, moments.sum(0) - moments
    predictions = torch.zeros(len(PENALTIES), *values[1].shape)
    for predicted, penalty in zip(predictions, PENALTIES, strict=True):
        lower, _ = torch.linalg.cholesky_ex(grams + penalty * torch.eye(inputs.shape[2]))
        for fold, coefficients in zip(folds, torch.cholesky_solve(moments, lower), strict=True):
            predicted[fold] = tests[fold] @ coefficients
    return predictions[(predictions - values[1]).square().flatten(1).sum(1).argmin()].numpy()
