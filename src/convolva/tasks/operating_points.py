"""What each confidence threshold would cost a class in misses and in false alarms."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

LEVELS = np.array([0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99])


@dataclass(frozen=True)
class Candidates:
    """Whatever a low enough threshold would report as one class."""

    scores: np.ndarray
    right: np.ndarray
    labelled: int  # which may be more than are ever reported
    each: int = 1  # how many cases each stands for, if they are a sample

    def at(self, thresholds: np.ndarray) -> dict[str, np.ndarray]:
        hits, alarms = (
            len(scores) - np.searchsorted(np.sort(scores), thresholds)
            for scores in (self.scores[self.right], self.scores[~self.right])
        )
        with np.errstate(invalid="ignore"):
            shares = {"precision": hits / (hits + alarms), "recall": hits / self.labelled}
        return {**shares, "false_alarms": alarms * self.each}

    def threshold_for(self, recall: float, usual: float) -> float | None:
        """The highest that reaches this recall on new images too, on average; or else one that misses least.

        A new case is as likely to fall in any of the n + 1 gaps between the n labelled ones. Too few of those are no
        reason to miss what the `usual` threshold finds.
        """
        hits = np.sort(self.scores[self.right])[::-1]
        if not len(hits):
            return None
        needed = math.ceil(round(recall * (self.labelled + 1), 9))
        score = hits[needed - 1] if needed <= len(hits) else min(hits[-1], usual)
        # A little lower, so that rounding on another processor does not lose the very case that set it.
        return float(f"{0.998 * score:.4g}")


def operating_points(candidates: Mapping[str, Candidates]) -> dict[str, Any]:
    """For an evaluation's `details`."""
    return {"thresholds": LEVELS, "classes": {name: one.at(LEVELS) for name, one in candidates.items() if one.labelled}}
