"""`predict --embeddings`: each image's feature vector, in a file that `numpy.load` opens without unpickling."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from convolva.errors import InputError
from convolva.host.atomic import write_together
from convolva.model.compiled import CompiledModel
from convolva.model.outputs import Output, require_writable
from convolva.tasks.decoder import Answer, Result

_PLACES = "pages", "frames"
_MARK = b"Convolva embeddings"  # the archive's comment, since anyone's own vectors may have these names


class Embeddings:
    def __init__(self, path: Path, model: CompiledModel) -> None:
        if path.exists() and not _is_ours(path):
            raise InputError(f"--embeddings would overwrite {path}, which it did not write. Give it another name.")
        self._path, self._model = path, model
        self._vectors: list[np.ndarray] = []
        self._columns: dict[str, list[Any]] = {"images": [], "pages": [], "frames": []}
        self.output = Output([path], self._open)

    def add(self, result: Result, vector: np.ndarray) -> None:
        self._vectors.append(vector)
        for column, value in zip(self._columns.values(), (result.image, result.page, result.frame), strict=True):
            column.append(-1 if value is None else value)

    @contextmanager
    def _open(self, answers: Iterable[Answer]) -> Iterator[Iterable[Answer]]:
        """Only a run that ends is saved: nothing in the file would show that rows are missing."""
        require_writable(self._path.parent)
        yield answers
        images, embeddings = np.array(self._columns["images"], str), self._model.stacked(self._vectors)
        places: dict[str, Any] = {name: self._columns[name] for name in _PLACES if set(self._columns[name]) - {-1}}
        np.savez(content := io.BytesIO(), images=images, embeddings=embeddings, **places)
        with zipfile.ZipFile(content, "a") as archive:
            archive.comment = _MARK
        write_together({self._path: content.getvalue()})


def _is_ours(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == _MARK
    except (OSError, zipfile.BadZipFile):
        return path.is_file() and not path.stat().st_size
