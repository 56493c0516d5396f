"""Label Studio's tasks with their predictions, and the labelling interface that shows them.

Its own converter from COCO takes no masks, and gives each keypoint the name of its class.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np

from convolva.data.contours import polygon_of
from convolva.data.records import OUTLINED, LabelKind
from convolva.model.labels.base import DatasetFormat, Labelled
from convolva.tasks.decoder import plain

Json = dict[str, Any]

_DOT = 0.5  # per cent of the image's width


class LabelStudio(DatasetFormat):
    kinds = get_args(LabelKind)
    images = "images"  # it serves only a folder below its document root

    def label_file(self, image: Path) -> Path:
        return Path("tasks.json")

    def schemas(self) -> dict[str, str]:
        """Each control is named after its tag, as the `type` of its results is."""
        view = ElementTree.Element("View")
        ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
        shapes = "Choices" if self.kind == "labels" else "PolygonLabels" if self.kind in OUTLINED else "RectangleLabels"
        controls = {shapes: () if self.kind == "points" else self.decoder.classes}
        for tag, names in (controls | {"KeyPointLabels": self.decoder.keypoints}).items():
            if names:
                control = ElementTree.SubElement(view, tag, name=tag.lower(), toName="image")
                control.extend(
                    ElementTree.Element("Choice" if tag == "Choices" else "Label", value=one) for one in names
                )
                if tag == "Choices":
                    control.set("choice", "multiple" if self.decoder.multi_label else "single")
        ElementTree.indent(view)
        return {"label_config.xml": ElementTree.tostring(view, "unicode") + "\n"}

    def content(self, images: Sequence[Labelled]) -> str:
        return json.dumps([self._task(image) for image in images])

    def _task(self, image: Labelled) -> Json:
        if self.kind != "labels":
            results = list(self._regions(image))
        else:
            choices = [one.label for one in image.annotations]
            results = [_result("choices", choices)] if choices else []
        return {
            "data": {"image": f"/data/local-files/?d={quote(os.fsencode(image.file.as_posix()))}"},
            "predictions": [{"model_version": self.author, "score": plain(image.certainty), "result": results}],
        }

    def _regions(self, image: Labelled) -> Iterator[Json]:
        """Coordinates are percentages."""
        scale = 100 / np.array([image.width, image.height])
        size = {"original_width": image.width, "original_height": image.height, "image_rotation": 0}
        for number, one in enumerate(image.annotations, 1):
            assert one.box
            own = size | {"id": f"object{number}"} | ({} if one.score is None else {"score": plain(one.score)})
            if one.region:
                yield own | _result("polygonlabels", [one.label], points=(polygon_of(one.region) * scale).tolist())
            elif self.kind != "points":
                (x, y), (right, bottom) = (np.reshape(one.box, (2, 2)) * scale).tolist()
                place = {"x": x, "y": y, "width": right - x, "height": bottom - y, "rotation": 0}
                yield own | _result("rectanglelabels", [one.label], **place)
            parent = {} if self.kind == "points" else {"parentID": own["id"]}
            for index, (name, point) in enumerate(one.points.items(), 1):
                x, y = (scale * (point.x, point.y)).tolist()
                ids = {"id": f"{own['id']}point{index}", **parent}
                yield size | ids | _result("keypointlabels", [name], x=x, y=y, width=_DOT)


def _result(kind: str, names: Sequence[str], **geometry: object) -> Json:
    return {"type": kind, "from_name": kind, "to_name": "image", "value": {**geometry, kind: names}}
