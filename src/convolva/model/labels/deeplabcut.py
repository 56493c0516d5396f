"""Keypoints as the tables that DeepLabCut's `analyze_videos` writes, which its analysis tools read.

The header's rows are scorer, (individuals,) bodyparts and coords. Then comes a row for each frame.
"""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import IO, Any

from convolva.data.records import POINTED, counted
from convolva.data.sources import Frame, ImageSource, Video
from convolva.data.video import length_of
from convolva.host.console import note
from convolva.model.inputs import Listed
from convolva.model.labels.base import LabelFormat
from convolva.model.outputs import Key, Output, Writer, distinct, key_of, mirrored_paths, require_writable
from convolva.model.tables import rows_of
from convolva.tasks.decoder import Decoder, Result, plain
from convolva.tasks.spatial.points import point_columns

MOST_INDIVIDUALS = 100  # that get columns
SCORER = "Convolva"

_ENDING = f"DLC_{SCORER}.csv"


class DeepLabCut(LabelFormat):
    """A table for each video, and one for all the images."""

    kinds, needs, needs_ids = POINTED, "keypoints", True

    def output(self, inputs: Sequence[Listed], every: int) -> Output:
        videos = [one for one in inputs if isinstance(one, Video)]
        tables = mirrored_paths(self.folder, videos, lambda file, _: file.stem + _ENDING)
        if images := [one for one in inputs if not isinstance(one, Video)]:
            distinct(tables | {key_of(images[0]): self._of_images})
        paths = [*tables.values(), *[self._of_images] * bool(images)]
        for path in paths:
            self.ledger.refuse_to_replace(path)
        return Output.by(self._writer(tables, every), paths)

    @property
    def _of_images(self) -> Path:
        return self.folder / f"images{_ENDING}"

    @contextmanager
    def _writer(self, paths: Mapping[Key, Path], every: int) -> Iterator[Writer]:
        """Rows wait on disk until it is known who gets columns."""
        require_writable(self.folder)
        tables: dict[Video | None, _Table] = {}

        def write(result: Result, source: ImageSource) -> None:
            video = source.video if isinstance(source, Frame) else None
            if video and result.time is None:
                return
            if video not in tables:
                for finished in list(filter(None, tables)):
                    self._save(tables.pop(finished))
                tables[video] = _Table(
                    paths[video.file, None] if video else self._of_images, self.decoder, video, every
                )
            tables[video].add(result)

        try:
            yield write
        finally:
            for table in tables.values():
                self._save(table)

    def _save(self, table: _Table) -> None:
        self.ledger.refuse_to_replace(table.path)
        table.save()
        self.ledger.record(table.path)


class _Table:
    def __init__(self, path: Path, decoder: Decoder[Any], video: Video | None, every: int) -> None:
        self._length, self._every = length_of(video) if video else 0, every
        self.path, self._decoder, self._columns = path, decoder, point_columns(decoder.keypoints)
        self._spool: IO[str] = tempfile.TemporaryFile("w+")  # noqa: SIM115 (`save` closes it)
        self._frames: dict[str, int] = {}  # in which each individual is

    def add(self, result: Result) -> None:
        """An individual is an id, or in an image a place among its objects."""
        rows = (row for row in result.rows() if not row.keys().isdisjoint(self._columns))
        found = {
            str(row.get("id", place)): plain(list(map(row.get, self._columns))) for place, row in enumerate(rows, 1)
        }
        self._frames |= {key: self._frames.get(key, 0) + 1 for key in found}
        # From the table, as `train` reads it. Absolute paths are spared, since they may be on another drive.
        file = result.image if Path(result.image).is_absolute() else os.path.relpath(result.image, self.path.parent)
        name = file if result.page is None else f"{file}, page {result.page}"
        print(json.dumps([name if result.frame is None else result.frame, found]), file=self._spool)

    def save(self) -> None:
        """A frame that was skipped has an empty row, since the tools tell the time by counting rows."""
        kept = sorted(sorted(self._frames, key=lambda key: -self._frames[key])[:MOST_INDIVIDUALS], key=int) or ["1"]
        if spare := len(self._frames) > len(kept) and len(self._frames) - len(kept):
            note(f"{self.path} lacks the {counted(spare, 'briefest individual')}. --csv has a row for each.")
        columns = list(product((f"individual{key}" for key in kept), self._decoder.keypoints, ("x", "y", "likelihood")))
        headers = zip(("individuals", "bodyparts", "coords"), *columns, strict=True)
        with self._spool, rows_of(self.path, "--labels", ["scorer", *[SCORER] * len(columns)]) as add:
            for header in list(headers)[not self._decoder.has_objects :]:
                add(header)
            self._spool.seek(0)
            following, nobody = 0, [None] * len(self._columns)
            for index, found in map(json.loads, self._spool):
                if isinstance(index, int):
                    for skipped in range(following, index):
                        add([skipped, *[None] * len(columns)])
                    following = index + 1
                add([index, *(cell for key in kept for cell in found.get(key, nobody))])
            for skipped in range(following, min(following + self._every - 1, self._length)):
                add([skipped, *[None] * len(columns)])
