"""From a folder to a page on this computer."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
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

PATIENCE = 4.0  # seconds that the first grid waits for features

Arrivals = queue.SimpleQueue[Embedding | InputError | None]  # None is the end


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
    print(printable(f'Saved {counted(work.labeller.view.labelled, "label")}. Next: convolva train "{out}"'))


@contextmanager
def opened(folder: Path, out: Path, classes: Sequence[str] = (), model: str | None = None) -> Iterator[Work]:
    """The folder, ready for its first grid. The features go on being computed until the block ends."""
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
        arrivals = Arrivals()
        threads = [_started(_extract, extractor, arrivals)]
        try:
            labeller = Labeller(pile, journal, _first(arrivals, pile))
            threads.append(_started(_follow, arrivals, labeller))
            yield Work(pile, labeller, extractor)
        finally:
            extractor.stopped = True
            arrivals.put(None)
            for thread in threads:
                thread.join(timeout=10)  # the features are saved, unless a download holds them up


def _journal(sheet: Sheet, pile: Pile, classes: Sequence[str], known: Sequence[str]) -> Journal:
    """The `classes`, or else those `known` to a model, count only until the first step, which may rename them."""
    if sheet.edited:
        journal = Journal(sheet)
        journal.state = with_classes(journal.state, () if journal.last else classes)
        if absent := journal.state.labels.keys() - pile.images.keys():
            note(f"{sheet.file} keeps the labels of {counted(len(absent), 'image')} not here, such as {min(absent)}.")
        return journal
    sheet.adopt(given := pile.given(classes, known))
    labels = {image: sample.labels[0] for image, sample in given.items()}
    return Journal(sheet, with_classes(State(grid=Grid.first(labels)), classes or known).with_labels(labels))


def _started(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _extract(extractor: Extractor, arrivals: Arrivals) -> None:
    try:
        for embedding in extractor:
            arrivals.put(embedding)
    except InputError as error:
        extractor.status = "There are no suggestions: see the terminal"
        arrivals.put(error)


def _first(arrivals: Arrivals, pile: Pile) -> Embedding:
    """A first run also downloads and compiles the network. Meanwhile the person can label at random."""
    try:
        first = arrivals.get(timeout=PATIENCE)
    except queue.Empty:
        first = None
    if isinstance(first, InputError):
        raise first
    return first or Embedding.blank(list(pile.images))


def _follow(arrivals: Arrivals, labeller: Labeller) -> None:
    while arrival := arrivals.get():
        if isinstance(arrival, InputError):
            return note(f"There are no suggestions: {arrival}")
        try:
            labeller.see(arrival)
        except (InputError, OSError) as error:  # the page says so at the next step
            note(f"The suggestions were not saved: {error}")
