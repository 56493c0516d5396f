"""YOLO as Ultralytics has it: `images/`, a text file for each in `labels/`, and `data.yaml`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from convolva.data.annotations import Annotation
from convolva.data.contours import polygon_of
from convolva.data.records import OUTLINED, POINTED
from convolva.model.labels.base import DatasetFormat, Labelled


class Yolo(DatasetFormat):
    kinds, needs = ("boxes", *POINTED, *OUTLINED), "boxes, outlines or keypoints"
    images, per_image = "images", True

    def label_file(self, image: Path) -> Path:
        """YOLO looks where the last folder that is called `images` is `labels`."""
        parts = image.with_suffix(".txt").parts
        last = max(place for place, part in enumerate(parts) if part == "images")
        return Path(*parts[:last], "labels", *parts[last + 1 :])

    def schemas(self) -> dict[str, str]:
        import yaml

        names, keypoints = dict(enumerate(self.decoder.classes)), self.decoder.keypoints
        fields: dict[str, object] = {"train": self.images, "val": self.images, "names": names}
        if keypoints:
            fields |= {"kpt_shape": [len(keypoints), 3], "kpt_names": {number: list(keypoints) for number in names}}
        text = yaml.safe_dump(fields, allow_unicode=True, sort_keys=False)
        return {"data.yaml": f"# The labels were predicted by a Convolva model.\n{text}"}

    def content(self, images: Sequence[Labelled]) -> str:
        (image,) = images
        return "".join(f"{self._row(one, np.array([image.width, image.height]))}\n" for one in image.annotations)

    def _row(self, one: Annotation, size: np.ndarray) -> str:
        """It has no score: Ultralytics would take a sixth number for damage."""
        if one.region:
            values = (polygon_of(one.region) / size).ravel().tolist()
        else:
            assert one.box
            low, high = np.reshape(one.box, (2, 2)) / size
            values = [*(low + high) / 2, *(high - low)]
            for x, y, visibility in one.point_rows(self.decoder.keypoints):
                values += [x / size[0], y / size[1], visibility]
        numbers = (np.format_float_positional(value, 7, trim="-") for value in values)
        return " ".join([str(self.decoder.classes.index(one.label)), *numbers])
