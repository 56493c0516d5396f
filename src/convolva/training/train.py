"""`convolva.train`: from labelled images to a finished model folder."""

from __future__ import annotations

import json
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from convolva.data.formats.data_frames import Data, source_of
from convolva.errors import InputError
from convolva.host.console import note, printable
from convolva.host.memory import shortage_explained
from convolva.inference.familiarity import Familiarity
from convolva.model import Model, folder, load
from convolva.tasks.config import Config
from convolva.tasks.options import Options
from convolva.training import checkpoint
from convolva.training.checkpoint import Checkpoint
from convolva.training.destination import check_destination, claimed, default_destination
from convolva.training.device import agreed_backend
from convolva.training.finishing import finish
from convolva.training.fitting import Fitted, fit
from convolva.training.memory import CURE
from convolva.training.origin import Origin
from convolva.training.preparing import set_up
from convolva.training.process_group import ProcessGroup, joined_group
from convolva.training.run import Clock, TrainingRun


def train(
    data: Data,
    out: str | PathLike[str] | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    **keywords: Any,
) -> Model:
    """Train a model on a folder of images, a label file or a DataFrame, and save it in the folder `out`.

        model = convolva.train("photos/", out="run", transfer="head")
        better = convolva.train("more-photos/", out="run-2", from_=model)

    The other keywords mirror the flags of `convolva train`; `convolva.tasks.options.Options` lists them.
    """
    keywords = {key: _folder_of(value) if isinstance(value, Model) else value for key, value in keywords.items()}
    clock, source, options = Clock(), source_of(data), Options.checked(keywords)
    out = default_destination(source, resume or overwrite) if out is None else Path(out).expanduser()
    sources = [source, *([Path(options.val)] if isinstance(options.val, str) else [])]
    check_destination(out, sources, resume=resume, overwrite=overwrite)
    if resume and not overwrite and folder.is_finished(out) and not (out / checkpoint.NAME).exists():
        if not quiet:
            print(printable(f"{out} is finished already, so there is nothing to resume."))
        return load(out)

    with joined_group() as group, torch.random.fork_rng(devices=[]), ExitStack() as stack:
        if group.leads:
            stack.enter_context(claimed(out))
            check_destination(out, sources, resume=resume, overwrite=overwrite)  # another run may just have ended
        stack.enter_context(shortage_explained(CURE))
        run = _open(out, options, resume, group, clock, show=group.leads and not quiet)
        stack.enter_context(run.backend.selected())
        with run.beginning(), shortage_explained(CURE):  # as an InputError, it leaves no unfinished run behind
            setup = set_up(data, run)
        try:
            fitted = fit(setup, run)
        except KeyboardInterrupt:
            if run.show:
                note(f"Stopped. To go on with {out}, add --resume to the same command.")
            raise
        model = finish(fitted, run) if group.leads and fitted.descent.best else None
        if group.leads:
            run.end()
        model = _shared(model, run)
        (diverged,) = group.total([group.leads and fitted.descent.diverged])
    if model is None or diverged:
        raise _divergence(fitted, out)
    run.say(f"Saved {out} after {clock.seconds():.0f} s. Its report is {out / folder.REPORT}")
    return model


def _folder_of(model: Model) -> Path:
    """A run goes on from more than the weights: the folder says what they have learned from."""
    if not model.path:
        raise InputError(f"{model.title} is not a model that `train` wrote. Use model={model.title!r}, not from_.")
    if load(model.path).identity != model.identity:
        raise InputError(
            f"{model.path} has been replaced since this model was loaded. Load it again, or give a folder."
        )
    return model.path


def _open(out: Path, options: Options, resume: bool, group: ProcessGroup, clock: Clock, show: bool) -> TrainingRun:
    """A new run, or the one whose checkpoint the leader finds in `out`."""
    saved = out / checkpoint.NAME
    content = group.share(saved.read_bytes() if resume and group.leads and saved.exists() else b"")
    start = Checkpoint.from_bytes(content, saved).resumed(options, out) if content else Checkpoint(options)
    backend = agreed_backend(start.options, group)
    if (path := start.options.from_) and not start.origin:
        origin = Origin.from_bytes(group.share(Origin.read(Path(path), backend).to_bytes() if group.leads else b""))
        start = replace(start, options=origin.completing(start.options), origin=origin)
    run = TrainingRun(out, start, backend, group, clock, show)
    if resume and not content:
        run.say(f"{out} holds no run to resume, so a new one begins.")
    return run


def _shared(model: Model | None, run: TrainingRun) -> Model | None:
    """The leader's model, in every process."""
    if run.group.size == 1:
        return model
    config = run.group.share(json.dumps(model.config.to_json()).encode() if model else b"")
    weights = run.group.share((run.out / folder.WEIGHTS).read_bytes() if model else b"")
    familiarity = run.group.share(model.familiarity.to_bytes() if model and model.familiarity else b"")
    if model or not config:
        return model
    model = Model.from_weights(Config.from_json(json.loads(config)), weights, run.backend, run.out)
    model.familiarity = Familiarity.from_bytes(familiarity)
    return model


def _divergence(fitted: Fitted, out: Path) -> InputError:
    lr, best = fitted.setup.recipe.lr, fitted.descent.best
    kept = "No epoch had ended, so there is no model to keep."
    if best:
        kept = f"The best model so far, of epoch {best.number}, is saved in {out} (--overwrite replaces it)."
    return InputError(
        f"The loss diverged, so training stopped. {kept} The usual cause is too high a learning rate: "
        f"it was {lr:g}, so try --lr {lr / 10:g}, or a longer --warmup."
    )
