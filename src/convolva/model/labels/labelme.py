"""LabelMe: a JSON file beside each image."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from convolva.data.annotations import Annotation
from convolva.data.contours import polygon_of
from convolva.data.formats.labelme import HIDDEN
from convolva.data.records import LabelKind
from convolva.model.labels.base import DatasetFormat, Labelled
from convolva.tasks.decoder import plain

_VERSION = "5.5.0"  # of LabelMe, whose file this is. Some releases warn of a file without one.


class LabelMe(DatasetFormat):
    kinds, per_image = get_args(LabelKind), True

    def label_file(self, image: Path) -> Path:
        return image.with_suffix(".json")

    def content(self, images: Sequence[Labelled]) -> str:
        (image,) = images
        found = {one.label for one in image.annotations}
        objects = enumerate((one for one in image.annotations if one.box), 1)
        document = {
            "version": _VERSION,
            "flags": {name: name in found for name in self.decoder.classes} if self.kind == "labels" else {},
            "shapes": [shape for number, one in objects for shape in self._shapes(one, one.id or number)],
            "imagePath": image.file.name,
            "imageData": None,
            "imageHeight": image.height,
            "imageWidth": image.width,
            "predicted_by": self.author,
        }
        return json.dumps(document, indent=2)

    def _shapes(self, one: Annotation, group: int) -> Iterator[dict[str, Any]]:
        """Outlines are polygons, since LabelMe cannot edit its own masks."""
        assert one.box
        parts = one.region.pieces() if one.region else []
        shared = {
            "group_id": group if one.id or len(parts) > 1 or (one.points and self.kind == "poses") else None,
            "description": "predicted" if one.score is None else f"predicted, score {one.score:.2f}",
            "score": plain(one.score),
            "flags": {},
        }
        for part in parts:
            yield {"label": one.label, "shape_type": "polygon", "points": polygon_of(part).tolist(), **shared}
        if not parts and self.kind != "points":
            yield {"label": one.label, "shape_type": "rectangle", "points": [one.box[:2], one.box[2:]], **shared}
        for name, point in one.points.items():
            flags = {HIDDEN: not point.visible}
            yield {"label": name, "shape_type": "point", "points": [[point.x, point.y]], **shared, "flags": flags}
