"""What a report is made from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from pathlib import Path

    from convolva.data.records import Finding
    from convolva.inference.scoring import Scored
    from convolva.report.run_record import RunRecord
    from convolva.tasks.calibration import Claims
    from convolva.tasks.config import Config
    from convolva.tasks.evaluation import Evaluation, Mistake
    from convolva.tasks.scorer import Yardstick

_FAINT = 0.1
_MEASURED = 64  # images, for the mean and spread of the network's input


@dataclass(frozen=True)
class Evidence:
    title: str
    source: Path  # of the data
    scored: Scored
    findings: Sequence[Finding]
    readable: int  # the images of the data, in every split
    run: RunRecord | None = None
    learned: np.ndarray | None = None  # whether each answer is by a model that knew the image, where that can be told
    finds_copies: bool = False  # and not only images with the very same pixels
    own_thresholds: bool = True  # and not the user's
    groups: np.ndarray | None = None  # equal for the scored images of one patient, clip or original

    @property
    def config(self) -> Config:
        return self.scored.scorer.config

    @property
    def yardstick(self) -> Yardstick:
        return self.scored.scorer.yardstick()

    @property
    def evaluation(self) -> Evaluation:
        return self.scored.evaluation

    @property
    def validation(self) -> Evaluation:
        """As training scored it. Without a record of that, the present one."""
        return next((one for one in (self.run.evaluations if self.run else ()) if one.split == "val"), self.evaluation)

    @property
    def headline(self) -> str:
        return next(iter(self.evaluation.metrics))

    @property
    def sign(self) -> int:
        """Times the headline metric, more is better."""
        return -1 if self.scored.scorer.lower_is_better else 1

    @cached_property
    def claims(self) -> Claims:
        """Without the faint ones, which come in thousands, are nearly all wrong, and would flatter any model."""
        claims = self.scored.scorer.claims()
        made = claims.scores >= _FAINT
        return replace(claims, scores=claims.scores[made], right=claims.right[made])

    @cached_property
    def suspects(self) -> list[tuple[int, Mistake]]:
        """The suspects whose images are at hand, each with its place in the store."""
        places = {sample.name: index for index, sample in enumerate(self.scored.store.samples)}
        return [(places[one.image], one) for one in (self.run.suspects if self.run else ()) if one.image in places]

    def with_gaps(self, title: str) -> Evidence:
        """Where a model's record of its images is not whole, that can show a leak, and never that there is none."""
        note = f"{title} may have learned from these images: it has no full record of those that it has seen."
        known = self.learned is not None and self.learned.any()
        return replace(self, scored=self.scored.noting(note), learned=self.learned if known else None)

    def input_statistics(self) -> tuple[float, float]:
        """The mean and the standard deviation of what the network is given, without any padding."""
        store, indices = self.scored.store, self.scored.indices
        chosen = indices[:: math.ceil(len(indices) / _MEASURED)]
        images = (store.placements[index].unpadded(store.take([index])[0]) for index in chosen)
        pixels = np.concatenate([image[::5, ::5].reshape(-1, image.shape[2]) for image in images])
        values = pixels * self.config.scale + self.config.shift
        return float(values.mean()), float(np.sqrt(values.var(0).mean()))

    def found(self, kind: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind == kind]
