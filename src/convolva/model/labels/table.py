"""One CSV file, with a row for each image, or for each box."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from convolva.data.formats.columns import LABELLED_COLUMNS
from convolva.model.labels.base import DatasetFormat, Labelled
from convolva.model.tables import inert_row
from convolva.tasks.decoder import plain


class Table(DatasetFormat):
    kinds, needs = ("labels", "boxes", "points"), "classes, boxes, or one set of keypoints for each image"

    def label_file(self, image: Path) -> Path:
        return Path("labels.csv")

    def content(self, images: Sequence[Labelled]) -> str:
        columns, text = self._columns(), io.StringIO()
        rows = csv.writer(text)
        rows.writerow(inert_row([*columns, "predicted_by"]))
        for image in images:
            for cells in list(self._rows(image)) or [[None] * (len(columns) - 1)]:
                rows.writerow(inert_row([image.file.as_posix(), *cells, self.author]))
        return "\N{BYTE ORDER MARK}" + text.getvalue()  # without which Excel misreads every name that is not ASCII

    def _columns(self) -> list[str]:
        """Under these, a class is never cut in two at a semicolon or a space in its name."""
        if self.kind == "labels":
            return ["image", *self.decoder.classes] if self.decoder.multi_label else [*LABELLED_COLUMNS, "score"]
        points = [f"{name}_{part}" for name in self.decoder.keypoints for part in ("x", "y", "visible")]
        return ["image", *(points or ["label", "xmin", "ymin", "xmax", "ymax"]), "score"]

    def _rows(self, image: Labelled) -> Iterator[Sequence[object]]:
        if self.decoder.multi_label:
            found = {one.label for one in image.annotations}
            yield [int(name in found) for name in self.decoder.classes]
            return
        for one in image.annotations:
            if one.points:
                yield *(cell for p in one.points.values() for cell in (p.x, p.y, int(p.visible))), plain(one.score)
            elif one.box:
                yield one.label, *one.box, plain(one.score)
            else:  # the second is the suggestion, which stays when someone corrects the first
                yield one.label, one.label, plain(one.score)
