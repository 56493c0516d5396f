"""Curves, laid out for the SVG in the templates. Importing a plotting library would take longer than the report."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from convolva.report.evidence import Evidence
from convolva.report.metrics import metric
from convolva.report.run_record import RunRecord
from convolva.tasks.calibration import UNCHANGED

WIDTH, HEIGHT = 400, 250
LEFT, RIGHT, TOP, BOTTOM = 44, WIDTH - 14, 10, HEIGHT - 40  # of the plot
MOST_LINES = 8
MOST_DOTS = 30

_WHOSE = {
    "saved": "",
    "out-of-fold": " The answers are out of fold.",
    "before-refit": " The answers are from before the last refit.",
}


@dataclass(frozen=True)
class Axis:
    name: str
    ticks: Sequence[float]
    start: float  # where the first tick and the last are drawn
    stop: float

    @classmethod
    def over(cls, name: str, values: np.ndarray, start: float, stop: float, finest: float = 0.0) -> Axis:
        """Round ticks, at least `finest` apart, that span the values."""
        low, high = (values.min(), values.max()) if len(values) else (0, 1)
        if low == high:
            low, high = min(low, 0), max(high, 0)
        rough = max((high - low) / 5, finest) or 1
        unit = 10 ** math.floor(math.log10(rough))
        step = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= rough * 0.999)
        first, last = math.floor(low / step + 1e-6), math.ceil(high / step - 1e-6)
        return cls(name, [step * tick for tick in range(first, max(last, first + 1) + 1)], start, stop)

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(float(self.start + share * (self.stop - self.start)), 1)


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    x: Axis
    y: Axis
    lines: Mapping[str, list[tuple[float, float]]]  # in the SVG's coordinates
    guide: list[tuple[float, float]]  # a dashed line to compare with

    @classmethod
    def of(
        cls,
        title: str,
        note: str,
        names: tuple[str, str],
        lines: Mapping[str, ArrayLike],
        guide: Sequence[tuple[float, float]] = (),
        finest: tuple[float, float] = (0, 0),
        spanning: Sequence[tuple[float, float]] = (),
        bottom: int = BOTTOM,
    ) -> Chart:
        """Each line is rows of x and y. Rows that are not finite are left out, and a guide is cut to the plot.

        `finest` is the least step of each axis, and the axes also reach the points in `spanning`.
        """
        rows = {name: _finite(line) for name, line in lines.items()}
        xs, ys = np.concatenate([_finite(guide), _finite(spanning), *rows.values()]).T
        x, y = Axis.over(names[0], xs, LEFT, RIGHT, finest[0]), Axis.over(names[1], ys, bottom, TOP, finest[1])

        def placed(line: Any) -> list[tuple[float, float]]:
            return [(x.place(a), min(max(y.place(b), TOP), bottom)) for a, b in line]

        return cls(title, note, x, y, {name: placed(line) for name, line in rows.items()}, placed(guide))


def charts(evidence: Evidence) -> Iterator[Chart]:
    if evidence.run and len(evidence.run.history) > 1:
        yield _by_epoch(evidence.run, "loss", "Training loss is on augmented images, so it can be the higher one.")
        yield _by_epoch(evidence.run, evidence.headline, "The dashed line is the epoch that was kept.")
    whose = _WHOSE[evidence.evaluation.answers]
    if (curve := evidence.evaluation.details.get("curve")) and curve["lines"]:
        yield _task_curve(curve, whose)
    scores, right, counts = evidence.claims.binned(10)
    if np.count_nonzero(enough := counts >= 5) > 1:
        note = "On the dashed line, a score of 0.8 is right four times in five. Under it, the model is overconfident."
        if evidence.evaluation.fitted and evidence.config.calibration != UNCHANGED:
            note += " The scores were calibrated on these images, so this is no test of them."
        yield Chart.of(
            "reliability diagram",
            note + whose,
            ("confidence", "accuracy"),
            {"predictions": np.stack([scores, right], 1)[enough]},
            [(0, 0), (1, 1)],
        )


def upright_at(x: float) -> list[tuple[float, float]]:
    """A guide from the bottom of a plot to its top."""
    return [(x, -math.inf), (x, math.inf)]


def _by_epoch(run: RunRecord, name: str, note: str) -> Chart:
    lines = {
        "training": [(epoch.number, epoch.train.get(name, math.nan)) for epoch in run.history],
        "validation": [(epoch.number, epoch.val.get(name, math.nan)) for epoch in run.history if run.validation],
    }
    title = metric(name).title
    return Chart.of(f"{title} by epoch", note, ("epoch", title), lines, upright_at(run.best.number), finest=(1, 0))


def _task_curve(curve: Mapping[str, Any], whose: str) -> Chart:
    lines, note = dict(curve["lines"]), "Higher is better."
    if len(lines) > MOST_LINES:
        lowest = sorted(lines, key=lambda name: np.mean(lines[name]))[: MOST_LINES - 1]
        note += f" These are the mean and the lowest {len(lowest)}."
        lines = {f"mean of {len(lines):,}": np.mean(list(lines.values()), 0)} | {name: lines[name] for name in lowest}
    rows = {name: np.stack([curve["x"], line], 1) for name, line in lines.items()}
    return Chart.of(curve["y_name"], note + whose, (curve["x_name"], ""), rows)


def _finite(line: ArrayLike) -> np.ndarray:
    rows = np.asarray(line, float).reshape(-1, 2)
    return rows[np.isfinite(rows).all(1)]
