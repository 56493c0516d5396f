"""The report's images. They come from the store, so none is decoded again, and each is what the network saw."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import TYPE_CHECKING

import numpy as np

from convolva.inference.explain import Explainer, overlay
from convolva.report.sketch import Sketch, as_image, data_uri
from convolva.tasks.drawing import Palette

if TYPE_CHECKING:
    from PIL import Image

    from convolva.report.evidence import Evidence

MOST_SUSPECTS = 50


@dataclass(frozen=True)
class Figure:
    sketch: Sketch
    name: str
    text: str


class Gallery:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._scored, self._store = evidence, evidence.scored, evidence.scored.store
        self._samples, self._palette = self._scored.samples, Palette(evidence.config.names)
        self.marked = any(sample.instances for sample in self._samples)  # so the images need more room
        self._longest, self._most = (640, 6) if self.marked else (256, 12)
        shapes = [place.width / place.height for batch in self._scored.batches for place in batch.placements]
        self.aspect = round(float(np.clip(np.median(shapes), 0.8, 1.6)), 2)
        self.typical = self._one_of_each()

    def worst(self) -> list[Figure]:
        rows = {sample.name: row for row, sample in enumerate(self._samples)}
        mistakes = self._evidence.evaluation.worst[: 12 if self.marked else 18]
        return [self._answered(rows[mistake.image], mistake.message) for mistake in mistakes]

    def suspects(self) -> list[Figure]:
        suspects = self._evidence.suspects[:MOST_SUSPECTS]
        return [Figure(self._sketch(index, self._image(index)), one.image, one.message) for index, one in suspects]

    def answers(self) -> list[Figure]:
        return [self._answered(row) for row in self.typical]

    def explained(self, explainer: Explainer) -> list[Figure]:
        figures = []
        for row, index in zip(self.typical, self._scored.indices[self.typical], strict=True):
            (heatmap,) = explainer.heatmaps(self._store.take([index]))  # one by one: large inputs fill memory
            image = overlay(self._image(index), heatmap, self._store.placements[index])
            result = self._scored.result(row)
            text = self._about(row, result.describe())
            if self._evidence.evaluation.answers != "saved":  # the answer is another model's than the heatmap
                text = f"labelled {self._samples[row].describe()}"
            figures.append(Figure(self._sketch(index, image), result.image, text))
        return figures

    def plain(self, row: int) -> Sketch:
        index = self._scored.indices[row]
        return self._sketch(index, self._image(index))

    def _answered(self, row: int, text: str | None = None) -> Figure:
        sketch, result = self.plain(row), self._scored.result(row)
        sketch.labels, sketch.masks = self._samples[row], self._scored.batches[0].decoder.has_masks
        result.mark(sketch)
        return Figure(sketch, result.image, text or self._about(row, result.describe()))

    def _about(self, row: int, answer: str) -> str:
        """Points would make too long a caption."""
        sample = self._samples[row]
        if sample.labels and not answer.startswith(f"{sample.labels[0]} "):
            return f"{answer} (labelled {', '.join(sample.labels)})"
        if sample.boxed and (self._scored.batches[0].decoder.has_objects or not sample.subject.points):
            return f"{answer} (labelled {sample.describe()})"
        return "" if sample.subject.points and len(answer) > 60 else answer

    def _one_of_each(self) -> list[int]:
        """Rows drawn at random, not for how they turned out, that take turns among the classes."""
        by_classes: dict[frozenset[str], list[int]] = {}
        for row in np.random.default_rng(0).permutation(len(self._samples))[:2000].tolist():
            by_classes.setdefault(frozenset(self._samples[row].classes), []).append(row)
        turns = chain.from_iterable(zip_longest(*(rows[: self._most] for rows in by_classes.values())))
        return [row for row in turns if row is not None][: self._most]

    def _image(self, index: int) -> Image.Image:
        return as_image(self._store.placements[index].unpadded(self._store.take([index])[0]))

    def _sketch(self, index: int, image: Image.Image) -> Sketch:
        placement = self._store.placements[index]
        return Sketch(data_uri(image, self._longest), placement.width, placement.height, self._palette)
