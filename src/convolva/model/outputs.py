"""What every file that is written beside the answers has in common: its paths are known before any work is done."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from convolva.data.sources import ImageSource, Page
from convolva.errors import InputError
from convolva.host.atomic import make_writable_folder
from convolva.model.inputs import Listed
from convolva.tasks.decoder import Answer, Result

Key = tuple[str, int | None]  # a result's image and page
Writer = Callable[[Result, ImageSource], None]  # takes a result, and its image


@dataclass(frozen=True)
class Output:
    """What one flag writes. Nothing is touched until it is opened."""

    paths: Collection[Path]  # its files, and the folders that it fills with names that are not known yet
    open: Callable[[Iterable[Answer]], AbstractContextManager[Iterable[Answer]]]  # passes them on, and writes them

    @classmethod
    def by(cls, writer: AbstractContextManager[Writer], paths: Collection[Path]) -> Output:
        def passed(answers: Iterable[Answer], write: Writer) -> Iterator[Answer]:
            for answer in answers:
                yield answer
                write(*answer)

        @contextmanager
        def opened(answers: Iterable[Answer]) -> Iterator[Iterable[Answer]]:
            with writer as write:
                yield passed(answers, write)

        return cls(paths, opened)


def refuse_clashes(outputs: Mapping[str, Output]) -> None:
    """No path of one flag may be a path of another, or lie inside one."""
    owners: dict[Path, str] = {}
    claims = [(Path(os.path.realpath(path)), flag) for flag, output in outputs.items() for path in output.paths]
    for path, flag in sorted(claims, key=lambda claim: len(claim[0].parts)):
        for place in (path, *path.parents):
            if (other := owners.get(place, flag)) != flag:
                first, second = sorted((flag, other), key=list(outputs).index)
                raise InputError(f"{first} and {second} would write the same files, at {place}. Give each its own.")
        owners[path] = flag


def mirrored_paths(folder: Path, inputs: Sequence[Listed], name: Callable[[Path, Listed], str]) -> dict[Key, Path]:
    """Where in `folder` to write a file for each of these, laid out as they are."""
    files = {key_of(source): (absolute(key_of(source)[0]), source) for source in inputs}
    root = os.path.commonpath([file.parent for file, _ in files.values()]) if files else ""
    return distinct(
        {key: folder / file.relative_to(root).with_name(name(file, one)) for key, (file, one) in files.items()}
    )


def distinct(targets: dict[Key, Path]) -> dict[Key, Path]:
    """These, unless two inputs share one."""
    owners: dict[Path, str] = {}
    for (file, _), target in targets.items():
        if absolute(other := owners.setdefault(target, file)) != absolute(file):
            raise InputError(f"{other} and {file} would both be written to {target}. Rename one, or give only one.")
    return targets


def absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (links keep their names)


def key_of(source: Listed) -> Key:
    if isinstance(source, str):
        return source, None
    return str(source.file), source.number if isinstance(source, Page) else None


def require_writable(folder: Path) -> None:
    try:
        make_writable_folder(folder)
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror}. Choose another folder.") from error
