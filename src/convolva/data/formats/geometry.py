"""From the coordinates in a label file to pixels of the upright image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from convolva.data.images import Header
from convolva.data.records import Box, Instance, Keypoint

_SLACK = 1.5  # pixels by which rounding, or counting from 1, puts a label over the edge

Remarks = list[tuple[str, str]]  # the kind of each finding, and its words


@dataclass(frozen=True, slots=True)
class Frame:
    """The image that labels were drawn on, relative to the upright one."""

    header: Header
    scale: tuple[float, float] = (1, 1)
    raw: bool = False  # drawn by a tool that ignored the EXIF orientation
    remark: str = ""

    @classmethod
    def of(
        cls,
        header: Header,
        size: tuple[float, float] | Literal["fractions"] | None,
        instances: Sequence[Instance],
    ) -> Frame:
        """Tell from the size stored with the labels. Raises ValueError if they cannot be this image's."""
        width, height = header.width, header.height
        if size == "fractions":
            return cls(header, (width, height))
        if not size or not all(0 < side < math.inf for side in size) or size == (width, height):
            return cls(header)
        if header.sideways and size == (height, width):
            return cls(header, raw=True)
        mismatch = f"its labels are for {size[0]:g} x {size[1]:g} pixels, but it has {width} x {height}"
        for raw, (across, down) in [(False, (width, height)), (True, (height, width))][: 1 + header.sideways]:
            scale = across / size[0], down / size[1]
            if math.isclose(*scale, rel_tol=0.02):
                return cls(header, scale, raw, f"{mismatch}; they are scaled to it")
        corners = [(one.box.x1, one.box.y1) for one in instances if one.box]
        corners += [(point.x, point.y) for one in instances if not one.secondary for point in one.points]
        if any(x > width + _SLACK or y > height + _SLACK for x, y in corners):
            raise ValueError(f"{mismatch}. Restore the image that was labelled, or label this one")
        return cls(header, remark=f"{mismatch}; they fit, and are used as they are")

    def fit(
        self, instances: Sequence[Instance], outlines: bool = False, every_pose: bool = False
    ) -> tuple[tuple[Instance, ...], Remarks]:
        """What can be used of the instances, in the upright image, and a remark on whatever was not as it should be.

        Where their `outlines` are going to be used, two in one box may be two objects. Unless `every_pose` is, only the
        largest one's points get remarks.
        """
        kept, seen, remarks = list[Instance](), set(), Remarks()
        for one in instances:
            box, remark = self._fit_box(one.box) if one.box else (None, "")
            drawn = one.mask.to_bytes() if outlines and one.mask else b""
            if box and (one.label, box, one.ignore, drawn) in seen:
                box, remark = None, "is there twice, and is used once"
            seen.add((one.label, box, one.ignore, drawn))
            if one.box and remark:
                remarks.append(("bad-box", f"the {one.label} box [{', '.join(f'{x:g}' for x in one.box)}] {remark}"))
            heard = Remarks() if one.secondary and not every_pose else remarks
            points = tuple(filter(None, (self._fit_point(point, heard) for point in one.points)))
            repeated = one.secondary and any(points == other.points for other in kept)
            if box or (points and not repeated):
                mask = one.mask and one.mask.moved(lambda vertices: np.stack(self._upright(*vertices.T), 1))
                kept.append(replace(one, box=box, points=points, mask=mask))
        return tuple(kept), remarks

    def _fit_box(self, box: Box) -> tuple[Box | None, str]:
        (xa, ya), (xb, yb) = self._upright(box.x0, box.y0), self._upright(box.x1, box.y1)
        corners = min(xa, xb), min(ya, yb), max(xa, xb), max(ya, yb)
        x0, y0, x1, y1 = fitted = Box(*self._clipped(*corners[:2]), *self._clipped(*corners[2:]))
        if not math.isfinite(xa + ya + xb + yb) or x0 == x1 or y0 == y1:
            return None, "has no area in the image, and is left out"
        if box.x0 > box.x1 or box.y0 > box.y1:
            return fitted, "has its corners the wrong way round, and is turned"
        overhang = max(x0 - corners[0], y0 - corners[1], corners[2] - x1, corners[3] - y1)
        return fitted, "overhangs the image, and is clipped" if overhang > _SLACK else ""

    def _fit_point(self, point: Keypoint, remarks: Remarks) -> Keypoint | None:
        upright = self._upright(point.x, point.y)
        x, y = self._clipped(*upright)
        if math.dist(upright, (x, y)) <= _SLACK and (point.x, point.y) != (-1, -1):  # the usual mark for "none"
            return replace(point, x=x, y=y)
        where = f"{point.name} at ({point.x:g}, {point.y:g})"
        remarks.append(("bad-point", f"{where} is off the image, so it counts as unlabelled"))
        return None

    def _upright(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Of numbers, or of arrays of them."""
        x, y = x * self.scale[0], y * self.scale[1]
        if not self.raw:
            return x, y
        width, height = self.header.width, self.header.height
        return {5: (y, x), 6: (width - y, x), 7: (width - y, height - x), 8: (y, height - x)}[self.header.orientation]

    def _clipped(self, x: float, y: float) -> tuple[float, float]:
        return float(min(max(x, 0), self.header.width)), float(min(max(y, 0), self.header.height))
