"""Where a run writes: never inside the data or beside another run, and over nothing unless the user says so."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path

from convolva.errors import InputError
from convolva.host.locks import locked
from convolva.model import folder
from convolva.training import checkpoint

_LOCK = ".training.lock"
_OURS = (
    folder.CONFIG,
    folder.WEIGHTS,
    folder.RECORD,
    folder.SEEN,
    folder.LIKENESS,
    folder.VALIDATION,
    folder.FAMILIARITY,
    folder.FEATURES,
    folder.REPORT,
    folder.METRICS,
)


def default_destination(data: Path, reuse: bool) -> Path:
    """`photos-model` for `photos`, then `photos-model-2`. With `reuse`, the latest of those that exists."""
    data = data.resolve()
    here = data.parent if Path.cwd().is_relative_to(data) else Path()
    name = data.name if data.is_dir() else data.stem

    def numbered(number: int) -> Path:
        return here / (f"{name}-model" + (f"-{number}" if number > 1 else ""))

    taken = len(list(takewhile(Path.exists, map(numbered, count(1)))))
    return numbered(max(taken, 1) if reuse else taken + 1)


def check_destination(out: Path, sources: Iterable[Path], *, resume: bool, overwrite: bool) -> None:
    for source in sources:
        if source.is_dir() and out.resolve().is_relative_to(source.resolve()):
            raise InputError(
                f"{out} is inside the data, {source}, which training leaves as it is. Choose another --out."
            )
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file, and a model is a folder. Choose another --out.")
    begun, finished = (out / checkpoint.NAME).exists(), folder.is_finished(out)
    if overwrite or (resume and (begun or finished)):
        return
    if checkpoint.has_steps(out / checkpoint.NAME):
        raise InputError(f"{out} holds an unfinished run. Go on with --resume, or start again with --overwrite.")
    present = [name for name in _OURS if (out / name).exists()]
    if present and (finished or not begun):
        what = "a finished model" if folder.WEIGHTS in present and folder.CONFIG in present else ", ".join(present)
        raise InputError(f"{out} already holds {what}. Choose another --out, or replace it with --overwrite.")


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Keep other runs out of the folder."""
    created = not out.exists()
    refusal = f"Another run is training into {out}. Wait for it to end or stop it, or choose another --out."
    try:
        with locked(out / _LOCK, refusal):
            yield
    finally:
        if created:
            with suppress(OSError):  # unless something was saved
                out.rmdir()
