"""What a format of `--labels` supplies, and the folder of images and labels that most of them make."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from convolva import tasks
from convolva.data.annotations import Annotation
from convolva.data.files import Walk, is_image
from convolva.data.formats.ledger import AUTHOR, Ledger
from convolva.data.images import read_header
from convolva.data.records import LabelKind, Moment
from convolva.data.sources import Frame, ImageSource, Video
from convolva.errors import InputError
from convolva.host.atomic import write_together
from convolva.model.compiled import CompiledModel
from convolva.model.copies import content_of, copy_name, frame_name, holds
from convolva.model.inputs import Listed
from convolva.model.outputs import Key, Output, Writer, absolute, distinct, key_of, mirrored_paths, require_writable
from convolva.tasks.decoder import Failure, Result


class LabelFormat(ABC):
    kinds: ClassVar[tuple[LabelKind, ...]]  # that it can hold
    needs: ClassVar[str] = ""  # the same in words, unless it holds all
    needs_ids: ClassVar[bool] = False  # of a video's objects

    def __init__(self, folder: Path, model: CompiledModel) -> None:
        self.folder, self.decoder, self.ledger = folder, model.decoder, Ledger(folder)
        self.kind = tasks.named(model.config.task).labels
        self.author = f"{AUTHOR} {model.title}"

    @abstractmethod
    def output(self, inputs: Sequence[Listed], every: int) -> Output:
        """Or raise, if it would replace anything but a model's answers."""


@dataclass(frozen=True)
class Labelled:
    """An image of the folder, with the model's answer."""

    file: Path  # from the folder
    width: int  # when it is upright
    height: int
    annotations: Sequence[Annotation]
    certainty: float
    moment: Moment | None


class DatasetFormat(LabelFormat):
    """Its folder has the images too, so that it can be opened, moved and trained on as it is."""

    images: ClassVar[str] = ""  # the folder for them, below its own
    per_image: ClassVar[bool] = False  # each has a label file of its own

    @abstractmethod
    def label_file(self, image: Path) -> Path:
        """Both are from the folder."""

    @abstractmethod
    def content(self, images: Sequence[Labelled]) -> str:
        """Of the one label file that these have."""

    def schemas(self) -> Mapping[str, str]:
        """The files that say what the labels mean, by name. Earlier labels rest on them, so they are never changed."""
        return {}

    def output(self, inputs: Sequence[Listed], every: int) -> Output:
        images, videos = self._places(inputs), {key_of(one) for one in inputs if isinstance(one, Video)}
        once = {file: key for key, file in images.items()}  # an earlier run's copy may be given with its original
        labels = {key: self.label_file(file / "0.png" if key in videos else file) for file, key in once.items()}
        if self.per_image:  # one frame has stood for those of a video, whose labels fill a folder
            labels = distinct({key: file.parent if key in videos else file for key, file in labels.items()})
        copies = [(self.folder / images[key_of(one)], one) for one in inputs if isinstance(one, str)]
        paths = {self.folder / path for path in (*images.values(), *labels.values())}
        for path in paths - {copy for copy, _ in copies}:
            for file in Walk(path) if path.is_dir() else [path]:
                self.ledger.refuse_to_replace(file)
        if not self.per_image and any((self.folder / file).exists() for file in labels.values()):
            self._refuse_to_forget(paths)
        for copy, original in copies:
            if copy.exists() and os.path.isfile(original) and not copy.samefile(original):  # noqa: PTH113
                self._refuse_another(copy, content_of(original), "image")
        for name, text in self.schemas().items():
            self._refuse_another(self.folder / name, text.encode(), "set of classes")
        return Output.by(self._writer(images), [*paths, *(self.folder / name for name in self.schemas())])

    def _places(self, inputs: Sequence[Listed]) -> dict[Key, Path]:
        """Of each image, from the folder. One that lies in it already stays where it is."""
        home, places, others = absolute(self.folder / self.images), dict[Key, Path](), list[Listed]()
        for source in inputs:
            if (file := absolute(key_of(source)[0])).is_relative_to(home):
                places[key_of(source)] = self.images / file.relative_to(home).with_name(copy_name(file, source))
            else:
                others.append(source)
        return distinct(places) | mirrored_paths(Path(self.images), others, copy_name)

    def _refuse_to_forget(self, paths: Collection[Path]) -> None:
        """One label file is written anew, so it would lose the images that are not among these files and videos."""
        for file in filter(is_image, Walk(self.folder)):
            if file not in paths and file.parent not in paths:
                raise InputError(
                    f"--labels would drop the answers for other images in {self.folder}, such as {file}. "
                    "Give that folder as an input too, or choose another."
                )

    def _refuse_another(self, file: Path, content: bytes, what: str) -> None:
        if os.path.lexists(file) and not holds(file, content):
            raise InputError(f"--labels would overwrite {file}, which has another {what}. Choose another folder.")

    @contextmanager
    def _writer(self, places: Mapping[Key, Path]) -> Iterator[Writer]:
        require_writable(self.folder)
        for name, text in self.schemas().items():
            _save(self.folder / name, text.encode())
        waiting: dict[Path, Labelled] = {}

        def save() -> None:
            if images := list(waiting.values()):
                waiting.clear()
                self._replace(self.label_file(images[0].file), self.content(images).encode(errors="backslashreplace"))

        def write(result: Result, source: ImageSource) -> None:
            if isinstance(result, Failure):
                return
            file, moment = places[result.image, result.page], None
            if isinstance(source, Frame):
                file, moment = file / frame_name(source), Moment(file.as_posix(), source.number or 0)
            if not isinstance(source, str):
                self._replace(file, content_of(source))
            elif not os.path.lexists(self.folder / file):
                _save(self.folder / file, content_of(source))
            size = source if isinstance(source, Frame) else read_header(source)
            annotations = [_clipped(one, size.width, size.height) for one in result.annotations()]
            waiting[file] = Labelled(file, size.width, size.height, annotations, result.certainty(), moment)
            if self.per_image:
                save()

        try:
            yield write
        finally:  # Ctrl-C leaves the labels of the images so far
            save()

    def _replace(self, file: Path, content: bytes) -> None:
        self.ledger.refuse_to_replace(file := self.folder / file)  # again: an editor may have saved it meanwhile
        _save(file, content)
        self.ledger.record(file)


def _save(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    write_together({file: content})


def _clipped(one: Annotation, width: int, height: int) -> Annotation:
    if one.box is None:
        return one
    sides = (width, height) * 2
    return replace(one, box=[round(min(max(edge, 0), side), 2) for edge, side in zip(one.box, sides, strict=True)])
