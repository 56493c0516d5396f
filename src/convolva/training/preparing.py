"""Getting ready to train: read the labels, decode and split the images, choose a recipe, build the network."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from convolva import tasks
from convolva.data.checks import show_findings
from convolva.data.first_release import for_training
from convolva.data.formats import read_dataset
from convolva.data.formats.data_frames import Data
from convolva.data.prepare import Prepared, prepare
from convolva.data.records import OUTLINED, Dataset, Finding, LabelKind, counted, some_of
from convolva.data.splits import with_validation
from convolva.data.statistics import DatasetStatistics, statistics_of
from convolva.data.store import Store
from convolva.errors import InputError
from convolva.tasks.options import Options
from convolva.tasks.recipe import Recipe
from convolva.tasks.thresholds import require_classes
from convolva.training.builder import Builder
from convolva.training.describing import describe_network
from convolva.training.features import feature_vectors
from convolva.training.inheritance import Inheritance
from convolva.training.memory import require_early
from convolva.training.origin import Origin
from convolva.training.run import TrainingRun
from convolva.training.setup import Setup
from convolva.training.trials import Outcome, run_trials


def set_up(data: Data, run: TrainingRun) -> Setup:
    options = run.options
    dataset = _read(data, run)
    task = tasks.choose(dataset, options.task)
    dataset = task.scorer.prepare(dataset)

    # The test split steers nothing, the recipe included.
    known = _without_test(dataset)
    if not known.samples:
        raise InputError(
            f"{dataset.source} has test images only. Give the training images, or the folder that holds both."
        )
    run.say(f"Task {task.name} ({task.title}), from {counted(len(dataset.samples), 'image')}" + _names(known))
    statistics = statistics_of(known.samples)
    if origin := run.start.origin:
        run.say(_describe_origin(origin, known.names))
        losses = *_dropped(origin, known.names), *_lost_at_the_input(origin, statistics)
        dataset = replace(dataset, findings=(*dataset.findings, *losses))
    if options.recall and not task.decoder.has_thresholds:
        raise InputError(f"--recall does not apply to the task {task.name}, which has no threshold. Leave it out.")
    require_classes(options.recall or (), known.names, "--recall")
    if options.recall and options.val == 0:
        raise InputError("--recall needs validation images to find its threshold on. Leave out --val 0.")

    # Before the images are decoded, so that a mistake in the network or a failed download shows at once.
    builder = Builder(task, known, statistics, run)
    recipe = run.start.recipe or builder.first_recipe()
    config, network = builder.draft(recipe)
    require_early(network, config, recipe, known, run)
    setup = _first_setup(dataset, builder, recipe, run)
    if not (run.start.recipe or run.start.origin):
        setup = _after_trials(setup, builder, run)
    _require_scoring(setup, options)
    images, config = setup.images, setup.config
    run.say(f"  {'split':<10} {len(images.train):,} train, {len(images.val):,} validation, {len(images.test):,} test")
    run.say(describe_network(setup.recipe))
    if run.show:
        show_findings(images.findings)

    fingerprint = f"{_digest(config.names, images, dataset.kind)} {run.group.size}"
    if run.start.progress and run.start.fingerprint != fingerprint:
        raise InputError(
            f"{run.out} was begun with other images, labels or processes, so it cannot be resumed with "
            "these. Give it the same, or start again with --overwrite in place of --resume."
        )
    return replace(setup, fingerprint=fingerprint)


def _require_scoring(setup: Setup, options: Options) -> None:
    """Weights that know the images already may leave none to do what the options ask."""
    if options.folds and not setup.can_cross_validate:
        raise InputError(
            "--folds needs starting weights that have learned from none of the images, and those of --from have, or "
            "may have. Leave out --folds, or leave out --from to start again."
        )
    if options.recall and not (len(setup.images.val) or options.folds):
        raise InputError("--recall needs validation images that the model of --from has not learned. Give --val DATA.")


def _describe_origin(origin: Origin, names: tuple[str, ...]) -> str:
    new = origin.lacks(names)
    return f"  {'from':<10} {origin.title}" + (f", adding {some_of(new, 12)}" if new else "")


def _dropped(origin: Origin, names: tuple[str, ...]) -> list[Finding]:
    if not (lacking := [name for name in origin.config.names if name not in names]):
        return []
    message = f"{origin.title} knows {some_of(lacking, 12)}, which this data lacks, so the new model does not"
    return [Finding("dropped-names", f"{message}; to keep a name, add examples of it")]


def _lost_at_the_input(origin: Origin, statistics: DatasetStatistics) -> Iterator[Finding]:
    """The old model's input is kept, though it was chosen for other images."""
    resize, cure = origin.config.resize, "start again without --from"
    if resize.channels == 1 and not statistics.grey:
        yield Finding("channels", f"{origin.title} takes grey images, so colour is lost; if it matters, {cure}")
    if statistics.levels and not resize.levels:
        message = f"{origin.title} has no range for 16-bit or float images, so each is mapped by its own values"
        yield Finding("rescaled", f"{message}; if their brightness matters, {cure}")


def _after_trials(first: Setup, builder: Builder, run: TrainingRun) -> Setup:
    """The leader tries, so that every process makes the same choices."""
    outcome = Outcome(first.recipe, {})
    if run.group.leads:
        outcome = run_trials(first, builder.propose, partial(builder.trial_setup, first.images), run)
    chosen = builder.setup(run.agreed(outcome.recipe), first.images)
    return replace(chosen, features=first.features if chosen.network is first.network else outcome.features)


def _read(data: Data, run: TrainingRun) -> Dataset:
    options = run.options
    kind = tasks.named(options.task).labels if options.task else None
    if run.start.format == 1 and run.start.recipe:  # its release may have known fewer kinds of label in this data
        kind = tasks.with_settings(run.start.recipe.settings).labels
    old = run.start.origin.config if run.start.origin else None
    names, legend, ignore = (old.names, old.legend, old.ignore) if old else ((), None, ())
    ignore = (*ignore, *(options.ignore or ()))
    dataset = read_dataset(data, kind, options.label_column, names, ignore, legend)
    if isinstance(options.val, str):
        validation = read_dataset(
            options.val, dataset.kind, options.label_column, dataset.names, ignore, dataset.legend
        )
        dataset = with_validation(dataset, validation)
    if dataset.doubts and kind != dataset.kind and not run.start.recipe:
        raise InputError(f"{'. '.join(dataset.doubts[:2])}. {tasks.ON_DOUBTS}")
    return dataset


def _first_setup(dataset: Dataset, builder: Builder, recipe: Recipe, run: TrainingRun) -> Setup:
    """Decode and split the images. A pretrained network's features help to tell which must stay together."""
    (config, network), features = builder.draft(recipe), dict[int, np.ndarray]()
    origin = run.start.origin

    def describe(store: Store) -> np.ndarray:
        at_hand = origin.features_of(store) if origin else {}
        vectors = feature_vectors(network.embedding(), config, store, np.arange(len(store)), run, at_hand)
        features.update(enumerate(vectors))
        return vectors

    share = None if isinstance(run.options.val, str) else run.options.val
    if share is None and not any(sample.split == "val" for sample in dataset.samples):
        share = recipe.validation
    describing = None if recipe.transfer == "none" else describe
    resize, group = for_training(config.resize), run.options.group
    prepared = partial(prepare, dataset, resize, share, group, run.seed, describe=describing)
    with run.progress("Reading images", len(dataset.samples)) as advance:
        images = prepared(advance, run.start.splits, as_in_format_1=run.start.format == 1)
    inheritance = None
    if origin:
        setup = builder.setup(recipe, images)
        probed = recipe.transfer != "none" and setup.probe_site is not None
        inheritance = Inheritance.of(origin, builder.as_seen_by(origin.config, images.store), config.names, probed)
        if setup.drew_validation and not run.start.splits:
            images = inheritance.redrawn(images, dataset, share or recipe.validation, run.seed)
    # Another processor may round a borderline pair of similar images the other way, so the leader's splits hold.
    own = images.to_text(len(images.store))
    if (agreed := run.group.share(own.encode()).decode()) != own:
        images = prepared(settled=agreed)
    if inheritance:
        images = inheritance.flagged(images, wanted_validation=share != 0)
    return replace(builder.setup(recipe, images), features=features, inheritance=inheritance)


def _without_test(dataset: Dataset) -> Dataset:
    """A class that only test images have gets no output, and is scored as one that the model does not know."""
    known = tuple(sample for sample in dataset.samples if sample.split != "test")
    everywhere, here = ({name for sample in some for name in sample.labels} for some in (dataset.samples, known))
    unknown = everywhere - here
    return replace(dataset, samples=known, names=tuple(name for name in dataset.names if name not in unknown))


def _names(dataset: Dataset) -> str:
    shown = ", ".join(dataset.names[:12])
    return f": {shown}" + (f" and {len(dataset.names) - 12:,} more" if len(dataset.names) > 12 else "")


def _digest(names: tuple[str, ...], images: Prepared, kind: LabelKind) -> str:
    """Changes with the labels, the splits or the images' sizes; not with where the files lie. Checkpoints store it."""
    digest = hashlib.sha256(json.dumps(names).encode())
    for split in (images.train, images.val):
        digest.update(split.astype(np.int64).tobytes())
    for sample, placement in zip(images.store.samples, images.store.placements, strict=True):
        boxes = [(one.label, *one.box) for one in sample.instances if one.box]
        posed = sample.instances if kind == "poses" else [sample.subject]
        points = [(point.name, point.x, point.y) for one in posed for point in one.points]
        digest.update(json.dumps([sample.labels, boxes, points, placement.width, placement.height]).encode())
        digest.update(b"".join(one.mask.to_bytes() for one in sample.instances if kind in OUTLINED and one.mask))
    return digest.hexdigest()
