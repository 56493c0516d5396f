"""COCO, which CVAT imports too: one JSON file."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from convolva.data.annotations import Annotation
from convolva.data.records import OUTLINED, POINTED
from convolva.model.labels.base import DatasetFormat, Labelled
from convolva.tasks.decoder import plain

Json = dict[str, Any]


class Coco(DatasetFormat):
    kinds, needs = ("boxes", *POINTED, *OUTLINED), "boxes, outlines or keypoints"

    def label_file(self, image: Path) -> Path:
        return Path("annotations.json")

    def content(self, images: Sequence[Labelled]) -> str:
        classes = {name: number for number, name in enumerate(self.decoder.classes, 1)}
        skeleton = {"keypoints": self.decoder.keypoints, "skeleton": []} if self.decoder.keypoints else {}
        videos = list(dict.fromkeys(image.moment.video for image in images if image.moment))
        entries, annotations = [], list[Json]()
        for number, image in enumerate(images, 1):
            entry = {"id": number, "file_name": image.file.as_posix(), "width": image.width, "height": image.height}
            if image.moment:
                entry |= {"video_id": videos.index(image.moment.video) + 1, "frame_id": image.moment.frame}
            entries.append(entry)
            for one in image.annotations:
                ids = {"id": len(annotations) + 1, "image_id": number, "category_id": classes[one.label]}
                annotations.append(ids | self._fields(one, image))
        document = {
            "info": {"description": f"Predicted by the {self.author}"},
            "licenses": [],
            "categories": [{"id": n, "name": name, "supercategory": "", **skeleton} for name, n in classes.items()],
            **({"videos": [{"id": n, "name": name} for n, name in enumerate(videos, 1)]} if videos else {}),
            "images": entries,
            "annotations": annotations,
        }
        return json.dumps(document)

    def _fields(self, one: Annotation, image: Labelled) -> Json:
        assert one.box
        x0, y0, x1, y1 = one.box
        width, height = round(x1 - x0, 2), round(y1 - y0, 2)
        fields: Json = {
            "bbox": [x0, y0, width, height],
            "area": one.region.area if one.region else round(width * height, 2),
            "segmentation": one.region.rle(image.width, image.height) if one.region else [],
            "iscrowd": 0,
            # CVAT takes this for the origin of a shape, which is otherwise "manual".
            "attributes": {"source": "auto"} | ({"track_id": one.id} if one.id else {}),
        }
        if one.points:
            flat = [value for row in one.point_rows(self.decoder.keypoints) for value in row]
            fields |= {"keypoints": flat, "num_keypoints": len(one.points)}
        return fields if one.score is None else fields | {"score": plain(one.score)}
