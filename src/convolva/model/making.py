"""`convolva.train`: from labelled pictures to a finished model folder."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from convolva import tasks
from convolva.atomic import write_together
from convolva.backend import Backend
from convolva.console import printable
from convolva.data.checks import class_counts, show_findings
from convolva.errors import InputError
from convolva.model import folder
from convolva.model.destination import check_destination, default_destination
from convolva.model.predictor import Model, load
from convolva.model.reporting import write_report
from convolva.model.seen import digests
from convolva.report.evidence import Scored
from convolva.tasks.config import Config
from convolva.tasks.decoder import plain
from convolva.training import checkpoint
from convolva.training.checkpoint import Checkpoint
from convolva.training.history import METRICS, as_csv
from convolva.training.lesson import Lesson, prepare_lesson
from convolva.training.options import Options, flag
from convolva.training.session import Outcome, Session
from convolva.training.team import Team, assembled, local_rank

Say = Callable[[str], None]

_MOST_SUSPECTS = 1000


def train(
    data: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    **keywords: Any,
) -> Model:
    """Train a model on a folder of pictures or a label file, and save it in the folder `out`.

        model = convolva.train("photos/", out="run", transfer="head")

    The other keywords mirror the flags of `convolva train`; `convolva.training.options.Options` lists them.
    """
    began = time.perf_counter()
    data, options = Path(data).expanduser(), Options.checked(**keywords)
    out = default_destination(data, resume or overwrite) if out is None else Path(out).expanduser()
    sources = [data, *([Path(options.val)] if isinstance(options.val, str) else [])]
    check_destination(out, sources, resume=resume, overwrite=overwrite)
    saved = out / checkpoint.NAME
    if resume and not overwrite and folder.is_finished(out) and not saved.exists():
        _speaker(quiet)(f"{out} is finished already, so there is nothing to resume.")
        return load(out)

    with assembled() as team, torch.random.fork_rng(devices=[]):
        content = team.share(saved.read_bytes() if resume and team.leads and saved.exists() else b"")
        start = (
            _resumed(Checkpoint.from_bytes(content, saved), options, out) if content else Checkpoint(options.asked())
        )
        options, show = Options(**start.options), team.leads and not quiet
        backend = Backend.choose(options.device or "auto", options.precision or "fast", local_rank())
        if backend.device.type == "cuda":
            torch.cuda.set_device(backend.device)
        say = _speaker(not show)
        with _unfinished(out, start, team):
            torch.default_generator.manual_seed(options.seed or 0)
            lesson = prepare_lesson(data, options, say, show)
            if show:
                show_findings(lesson.pictures.findings)
            session = Session(lesson, backend, team, out, start, began, say, show)
        outcome = session.run()
        model = _finish(lesson, outcome, start.options, backend, out, say) if team.leads and outcome.best else None
        if team.leads:
            saved.unlink(missing_ok=True)
        model = _shared(model, out, backend, team)
        (diverged,) = team.total([team.leads and outcome.diverged])
    if model is None or diverged:
        raise _divergence(lesson, outcome, out)
    say(f"Saved {out} after {time.perf_counter() - began:.0f} s. Its report is {out / folder.REPORT}")
    return model


def _speaker(quiet: bool) -> Say:
    return lambda text: None if quiet else print(printable(text), flush=True)


def _resumed(saved: Checkpoint, options: Options, out: Path) -> Checkpoint:
    """A run goes on with the options that it began with. Only where it runs may change."""
    for name, value in options.asked().items():
        if name != "device" and value != saved.options.get(name, _DEFAULTS.get(name)):
            first = f"with {flag(name)} {saved.options[name]}" if name in saved.options else f"without {flag(name)}"
            raise InputError(
                f"{out} was begun {first}, so it cannot be resumed with {value}. Leave the option out, "
                "or start again with --overwrite in place of --resume."
            )
    return replace(saved, options={**saved.options, **options.asked()})


_DEFAULTS = {"seed": 0, "precision": "fast"}


@contextmanager
def _unfinished(out: Path, start: Checkpoint, team: Team) -> Iterator[None]:
    """Mark the folder as a run with these options, unless the block finds that the run cannot begin."""
    marker, created = out / checkpoint.NAME, not out.exists()
    if not team.leads or checkpoint.has_steps(marker):
        yield
        if team.leads and not start.progress:  # an earlier run is overwritten only once this one can begin
            write_together({marker: start.to_bytes()})
        return
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{out} cannot be created: {error.strerror}. Choose another --out.") from error
    write_together({marker: start.to_bytes()})
    try:
        yield
    except InputError:
        marker.unlink()
        if created:
            with suppress(OSError):
                out.rmdir()
        raise


def _finish(lesson: Lesson, outcome: Outcome, asked: Mapping[str, Any], backend: Backend, out: Path, say: Say) -> Model:
    """Settle the threshold, score the test split once, and write the folder."""
    assert outcome.best and outcome.validation
    pictures, config = lesson.pictures, lesson.learner.config
    scorer, judged = tasks.scorer_for(config.task), lesson.samples(lesson.judged)
    if len(pictures.val):
        config = scorer(config).calibrate(outcome.validation, judged)
    decoder = tasks.decoder_for(config.task)(config)
    validation = replace(outcome.validation, decoder=decoder, arrays=decoder.calibrated(np, outcome.validation.arrays))
    config = scorer(config).tune(validation, judged)
    weights = checkpoint.to_bytes(lesson.network.state_dict())
    model = Model.from_weights(config, weights, backend, out)

    validation = replace(validation, decoder=model.decoder)
    evaluation = scorer(config).evaluate(validation, judged)
    notes = [*evaluation.notes, *_caveats(lesson, outcome)]
    evaluations = [replace(evaluation, split="val" if len(pictures.val) else "train", notes=notes)]
    scored = Scored(pictures.store, lesson.judged, validation, evaluations[0])
    if len(pictures.test):
        scored = model.score(pictures.store, pictures.test, "test")
        evaluations.append(scored.evaluation)

    record = {
        "options": asked,
        "recipe": lesson.learner.recipe,
        "taught": len(pictures.train),
        "counts": class_counts(lesson.learner.dataset, lesson.learner.dataset.samples),
        "history": outcome.history,
        "best_epoch": outcome.best.number,
        "diverged": outcome.diverged,
        "evaluations": evaluations,
        "findings": pictures.findings,
        "suspects": outcome.suspects[:_MOST_SUSPECTS],
    }
    files = {
        METRICS: as_csv(outcome.history),
        folder.RECORD: folder.as_json(plain(record)),
        folder.SEEN: digests(pictures.store, [*pictures.train, *(pictures.val if outcome.refitted else ())]),
    }
    (out / folder.REPORT).unlink(missing_ok=True)  # of a model that this one replaces
    folder.write(out, config, weights, files)
    seen = len(scored.indices) if scored.evaluation.split == "train" else 0
    write_report(out / folder.REPORT, model, scored, pictures.findings, seen)
    if len(outcome.history) > 1:
        say(f"Kept epoch {outcome.best.number}, the best by validation")
    say("\n".join(evaluation.headline() for evaluation in evaluations))
    return model


def _caveats(lesson: Lesson, outcome: Outcome) -> list[str]:
    if not len(lesson.pictures.val):
        return ["There is no validation split: these pictures were trained on, so the figures flatter."]
    if outcome.refitted:
        return ["After this score, the head was fitted once more, to these pictures too."]
    return []


def _shared(model: Model | None, out: Path, backend: Backend, team: Team) -> Model | None:
    """The leader's model, in every process."""
    if team.size == 1:
        return model
    config = team.share(json.dumps(model.config.to_json()).encode() if model else b"")
    weights = team.share((out / folder.WEIGHTS).read_bytes() if model else b"")
    return model or (
        Model.from_weights(Config.from_json(json.loads(config)), weights, backend, out) if config else None
    )


def _divergence(lesson: Lesson, outcome: Outcome, out: Path) -> InputError:
    lr = lesson.learner.recipe.lr
    kept = "No epoch had ended, so there is no model to keep."
    if outcome.best:
        kept = f"The best model so far, of epoch {outcome.best.number}, is saved in {out}."
    return InputError(
        f"The loss diverged, so training stopped. {kept} The usual cause is too high a learning rate: "
        f"it was {lr:g}, so try --lr {lr / 10:g}, or a longer --warmup."
    )
