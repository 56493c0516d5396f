"""The end of a run: calibrate, choose the threshold, score the test split once, and write the folder."""

from __future__ import annotations

import timeit
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from convolva import tasks
from convolva.data.checks import class_counts
from convolva.errors import InputError
from convolva.host.atomic import FileInUse, free_name
from convolva.host.console import note
from convolva.inference.scoring import Scored
from convolva.model import Model, folder
from convolva.model.seen import Seen, digests
from convolva.model.stored_features import StoredFeatures
from convolva.model.validation import StoredValidation
from convolva.model.weights import sealed
from convolva.report.evidence import Evidence
from convolva.report.page import write_report
from convolva.report.run_record import RunRecord, as_csv
from convolva.report.verdict import judged
from convolva.tasks.choices import is_large
from convolva.tasks.config import Config
from convolva.tasks.decoder import Predictions
from convolva.training import checkpoint
from convolva.training.familiarity import fit_familiarity
from convolva.training.fitting import Fitted
from convolva.training.run import TrainingRun
from convolva.training.setup import Setup

_MOST_SUSPECTS = 1000


def finish(fitted: Fitted, run: TrainingRun) -> Model:
    setup, descent, images = fitted.setup, fitted.descent, fitted.setup.images
    assert descent.best
    config = _calibrated(fitted, run.options.recall or {})
    weights = sealed(checkpoint.to_bytes(setup.network.state_dict()), config)
    model = Model.from_weights(config, weights, run.backend, run.out)
    at_hand = np.stack([descent.features[index] for index in setup.known]) if descent.features else None
    model.familiarity = fit_familiarity(setup, model, at_hand)
    flattering = (fitted.out_of_fold or images).flattering
    groups = images.relations.groups()
    scores = [_validated(fitted, model).also_without(flattering), *_tested(fitted, model)]
    evidence = [_evidence(model, setup, scored.in_groups(groups[scored.indices])) for scored in scores]
    record = RunRecord(
        options=run.options,
        recipe=setup.recipe,
        training_images=len(fitted.learned),
        counts=class_counts(setup.learner.dataset, images.store.samples_at(fitted.learned)),
        history=descent.history,
        best=descent.best,
        diverged=descent.diverged,
        evaluations=[one.evaluation for one in evidence],
        findings=images.findings,
        suspects=fitted.suspects[:_MOST_SUSPECTS],
    )
    stored = RunRecord.from_json(record.to_json())  # rounded as `eval` will read it, so that both judge alike
    evidence = [replace(one, run=stored) for one in evidence]
    record = replace(record, evaluations=list(map(judged, evidence)))
    seen = (setup.inheritance.seen_after if setup.inheritance else Seen.of)(images.store, fitted.learned)
    files = {
        folder.FAMILIARITY: model.familiarity.to_bytes(),
        folder.METRICS: as_csv(record.history),
        folder.RECORD: folder.as_json(record.to_json()),
        **dict(zip((folder.SEEN, folder.LIKENESS), seen.to_bytes(), strict=True)),
    }
    if len(images.val):
        files[folder.VALIDATION] = StoredValidation.of(scores[0], flattering, groups).to_bytes()
    if at_hand is not None:
        features = StoredFeatures(model.identity, digests(images.store, setup.known), at_hand)
        files[folder.FEATURES] = features.to_bytes()
    _save(run.out, config, weights, files)
    write_report(run.out / folder.REPORT, evidence[-1], model.build(), from_training=True)
    if record.best.number != record.history[-1].number:
        run.say(f"Kept epoch {record.best.number}, which validated clearly better than the later ones")
    run.say(_cost(model, len(weights), setup))
    for name, threshold in config.thresholds.items():
        run.say(f"The threshold for {name} is {threshold:g}")
    run.say("\n".join([*(one.headline() for one in record.evaluations), str(record.evaluations[-1].verdict)]))
    return model


def _cost(model: Model, nbytes: int, setup: Setup) -> str:
    """Running it also leaves its plan in the cache, for `predict`."""
    pixels = setup.images.store.take(setup.images.train[:1])
    seconds = min(timeit.repeat(partial(model.maps, pixels), number=1, repeat=3))
    size = f"{nbytes / 1e6:,.1f} MB" if nbytes >= 1e6 else f"{nbytes / 1e3:.0f} kB"
    each = "a tile" if model.config.resize.tiled else "an image"
    cost = f"The model is {size}, and takes {seconds * 1000:,.1f} ms {each} here."
    smaller = f" --model {setup.learner.small_backbone} gives a smaller and faster one."
    return cost + smaller * is_large(model.config.network)


def _evidence(model: Model, setup: Setup, scored: Scored) -> Evidence:
    """All but the run's record, which holds its scores."""
    learned, source = np.full(len(scored.indices), scored.evaluation.split == "train"), setup.learner.dataset.source
    evidence = Evidence(
        model.title, source, scored, setup.images.findings, len(scored.store), learned=learned, finds_copies=True
    )
    if not (inheritance := setup.inheritance) or learned.any():
        return evidence
    seen, learned = inheritance.seen, inheritance.learned[scored.indices]
    finds_copies = seen is not None and seen.hashes is not None
    evidence = replace(evidence, scored=scored.as_learned(learned), learned=learned, finds_copies=finds_copies)
    return evidence.with_gaps(inheritance.origin.title) if inheritance.has_gaps else evidence


def _save(out: Path, config: Config, weights: bytes, files: dict[str, bytes]) -> None:
    """A table of metrics that is open in a spreadsheet must not cost the model."""
    try:
        folder.write(out, config, weights, files)
    except FileInUse as error:
        if error.path.name != folder.METRICS:
            raise OSError(f"{error} Close it, and add --resume to the same command.") from error
        beside = free_name(error.path)
        files[beside.name] = files.pop(folder.METRICS)
        _save(out, config, weights, files)
        note(f"{error.path} is open in another program, so this run's metrics are in {beside}.")


def _validation(fitted: Fitted, config: Config) -> Iterator[Predictions]:
    decoder = tasks.named(config.task).decoder(config)
    return (predictions.decoded_by(decoder) for predictions in fitted.validation)


def _calibrated(fitted: Fitted, recalls: Mapping[str, float]) -> Config:
    """The configuration, with what the validation images decide: the calibration, and then the thresholds."""
    setup, config = fitted.setup, fitted.setup.config
    scorer, samples = tasks.named(config.task).scorer, setup.images.store.samples_at(fitted.validated)
    if len(setup.images.val):
        config = replace(config, calibration=scorer.over(config, fitted.validation, samples).calibration())
    calibrated = scorer.over(config, _validation(fitted, config), samples)
    general = calibrated.threshold()
    usual = general or 1 / len(config.names)  # the likeliest class scores at least that
    candidates = calibrated.candidates() if recalls else {}
    own = {name: candidates[name].threshold_for(recall, usual) for name, recall in recalls.items()}
    thresholds = {name: threshold for name, threshold in own.items() if threshold is not None}
    return replace(config, threshold=general, thresholds=thresholds)


def _validated(fitted: Fitted, model: Model) -> Scored:
    """By the very model that is saved, unless that has learned from the validation images."""
    images, indices = fitted.setup.images, fitted.validated
    if not len(images.val):
        scored = model.score(images.store, indices, "train").as_learned(np.ones(len(indices), bool))
        return scored.noting("There is no validation split: these images were trained on, so the figures flatter.")
    if fitted.answers == "saved":
        return model.score(images.store, indices, "val").as_fitted()
    scored = Scored.of(model.config, images.store, indices, _validation(fitted, model.config), "val")
    return scored.by(fitted.answers).as_fitted()


def _tested(fitted: Fitted, model: Model) -> list[Scored]:
    images = fitted.setup.images
    try:
        return (
            [model.score(images.store, images.test, "test").also_without(images.flattering)] if len(images.test) else []
        )
    except InputError as error:  # labels that cannot be scored must not cost the model
        note(f"The test split is not scored. {error}")
        return []
