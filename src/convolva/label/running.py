"""From a folder to a page on this computer."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from threadpoolctl import threadpool_limits

from convolva.data.records import counted
from convolva.errors import InputError
from convolva.host.atomic import writable
from convolva.host.console import note, printable
from convolva.host.locks import locked
from convolva.label.actions import with_classes
from convolva.label.app import application
from convolva.label.features import BACKBONES, Embedding, Extractor, classes_of
from convolva.label.journal import Grid, Journal, State
from convolva.label.labeller import Labeller
from convolva.label.pile import Pile
from convolva.label.sheet import Sheet
from convolva.model import load
from convolva.serve.listening import answer_on, listen


@dataclass(frozen=True)
class Work:
    pile: Pile
    labeller: Labeller
    extractor: Extractor


def run(folder: Path, out: Path, classes: Sequence[str] = (), model: str | None = None, port: int = 8000) -> None:
    """Serve until interrupted."""
    with listen("127.0.0.1", port, "--port") as listener, opened(folder, out, classes, model) as work:
        app, address = application(work.pile, work.labeller, work.extractor, out), listener.getsockname()
        print(f"Label {counted(len(work.pile.images), 'image')} at http://{address[0]}:{address[1]}", flush=True)
        answer_on(listener, app)
    print(printable(f"{out} has {counted(work.labeller.view.labelled, 'label')}. Next: convolva train {out}"))


@contextmanager
def opened(folder: Path, out: Path, classes: Sequence[str] = (), model: str | None = None) -> Iterator[Work]:
    """It begins when the first features are ready, and the rest are computed behind it."""
    if out.suffix.lower() != ".csv":
        raise InputError(f"--out is a CSV file, such as labels.csv, and not {out}.")
    file = Path(os.path.realpath(out.expanduser()))
    pile = Pile.of(folder.expanduser(), file.parent)
    models = [load(name) for name in ([model] if model else BACKBONES)]
    refusal = f"Another `convolva label` is writing {out}. Use its page or stop it, or choose another --out."
    # The regressions are small, and BLAS's idle threads would spin against the network's.
    with locked(writable(file, ".csv").with_name(f".{file.name}.lock"), refusal), threadpool_limits(1, "blas"):
        journal = _journal(Sheet(file, pile), pile, classes, classes_of(models[0]))
        extractor = Extractor(pile, models, lambda: journal.state.labels)
        embeddings = iter(extractor)
        if (first := next(embeddings, None)) is None:
            raise InputError(f"None of the images in {folder} can be read.")
        labeller = Labeller(pile, journal, first)
        thread = threading.Thread(target=_follow, args=(embeddings, labeller), daemon=True)
        thread.start()
        try:
            yield Work(pile, labeller, extractor)
        finally:
            extractor.stopped = True
            thread.join(timeout=10)  # it saves its features, unless it is held up by a download


def _journal(sheet: Sheet, pile: Pile, classes: Sequence[str], known: Sequence[str]) -> Journal:
    """The `known` classes of a model count only at the first start, since they may have been renamed since."""
    if sheet.edited:
        journal = Journal(sheet)
        journal.state = with_classes(journal.state, classes)
        if absent := journal.state.labels.keys() - pile.images.keys():
            note(f"{sheet.file} keeps the labels of {counted(len(absent), 'image')} not here, such as {min(absent)}.")
        return journal
    sheet.adopt(given := pile.given(classes))
    labels = {image: sample.labels[0] for image, sample in given.items()}
    return Journal(sheet, with_classes(State(grid=Grid.first(labels)), classes or known).with_labels(labels))


def _follow(embeddings: Iterator[Embedding], labeller: Labeller) -> None:
    for embedding in embeddings:
        try:
            labeller.see(embedding)
        except (InputError, OSError) as error:  # the page says so at the next step
            note(f"The suggestions were not saved: {error}")
