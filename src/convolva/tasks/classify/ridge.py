"""Ridge regression in closed form. One factorisation gives the fit, its uncertainty, and every leave-one-out fit."""

from __future__ import annotations

import numpy as np
from scipy import linalg

_ROWS = 4096  # at a time


def blocks(count: int) -> list[slice]:
    return [slice(start, start + _ROWS) for start in range(0, count, _ROWS)]


class Ridge:
    """Of `targets` on `(features - mean) / length` and a constant. With no rows, it predicts zero."""

    def __init__(
        self,
        features: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray,
        penalty: float,
        mean: np.ndarray | float = 0.0,
        length: float = 1.0,
    ) -> None:
        self._features, self._targets, self._weights = features, targets, weights.astype(np.float32)[:, None]
        self._mean, self._length = mean, length
        gram = penalty * np.eye(features.shape[1] + 1)  # in float64, or many rows would round the penalty away
        moments = np.zeros((len(gram), targets.shape[1]), np.float32)
        for rows in blocks(len(features)):
            roots = np.sqrt(self._weights[rows])
            weighted = self._design(features[rows]) * roots
            gram += weighted.T @ weighted
            moments += weighted.T @ (targets[rows] * roots)
        self._lower = linalg.cholesky(gram, lower=True).astype(np.float32)
        self._coefficients = linalg.cho_solve((self._lower, True), moments)

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self._design(features) @ self._coefficients

    def whiten(self, features: np.ndarray) -> np.ndarray:
        """Rows whose inner products are the posterior covariance of their predictions, for noise of variance 1."""
        return linalg.solve_triangular(self._lower, self._design(features).T, lower=True, check_finite=False).T

    def left_out(self, rows: slice | np.ndarray) -> np.ndarray:
        """What it would predict for each of these of its own rows, had it been fitted without that one."""
        features = self._features[rows]
        leverage = self._weights[rows] * np.square(self.whiten(features)).sum(1, keepdims=True)
        return (self.predict(features) - leverage * self._targets[rows]) / (1 - leverage)

    def _design(self, features: np.ndarray) -> np.ndarray:
        design = np.ones((len(features), features.shape[1] + 1), np.float32)
        np.subtract(features, self._mean, out=design[:, :-1])
        design[:, :-1] /= self._length
        return design
