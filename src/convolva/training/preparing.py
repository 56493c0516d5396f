"""Getting ready to train: read the labels, decode and split the images, choose a recipe, build the network."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from convolva import nets, tasks
from convolva.data.checks import show_findings
from convolva.data.first_release import for_training, released_resize
from convolva.data.formats import read_dataset
from convolva.data.prepare import Prepared, prepare
from convolva.data.records import Dataset, Sample, counted
from convolva.data.resize import Resize
from convolva.data.splits import with_validation
from convolva.data.statistics import DatasetStatistics, pixel_moments, statistics_of
from convolva.data.store import Store, decode
from convolva.errors import InputError
from convolva.model import folder
from convolva.nets.files import Unavailable
from convolva.tasks.choices import Choices
from convolva.tasks.config import Config
from convolva.tasks.network import TaskNetwork
from convolva.tasks.recipe import Recipe
from convolva.tasks.thresholds import require_classes
from convolva.training.describing import describe_network
from convolva.training.memory import require_early
from convolva.training.recipes import propose_recipe
from convolva.training.run import TrainingRun
from convolva.training.setup import Setup, spread
from convolva.training.trials import Outcome, run_trials

_SAMPLED = 256  # images, to measure their mean and spread


def set_up(data: Path, run: TrainingRun) -> Setup:
    options = run.options
    dataset = _read(data, run)
    task = tasks.choose(dataset, options.task)
    dataset = task.scorer.prepare(dataset)

    # The test split steers nothing, the recipe included.
    known = _without_test(dataset)
    if not known.samples:
        raise InputError(f"{data} has test images only. Give the training images, or the folder that holds both.")
    run.say(f"Task {task.name} ({task.title}), from {counted(len(dataset.samples), 'image')}" + _names(known))
    if options.recall and not task.decoder.has_thresholds:
        raise InputError(f"--recall does not apply to the task {task.name}, which has no threshold. Leave it out.")
    require_classes(options.recall or (), known.names, "--recall")
    if options.recall and options.val == 0:
        raise InputError("--recall needs validation images to find its threshold on. Leave out --val 0.")

    # Before the images are decoded, so that a mistake in the network or a failed download shows at once.
    builder = _Builder(task, known, statistics_of(known.samples), run)
    recipe = run.start.recipe or builder.first_recipe()
    config, network = builder.draft(recipe)
    require_early(network, config, recipe, known, run)
    setup = builder.setup(recipe, _prepare_images(dataset, config.resize, recipe, run))
    if not run.start.recipe:
        setup = _after_trials(setup, builder, run)
    images, config = setup.images, setup.config
    run.say(f"  {'split':<10} {len(images.train):,} train, {len(images.val):,} validation, {len(images.test):,} test")
    run.say(describe_network(setup.recipe))
    if run.show:
        show_findings(images.findings)

    fingerprint = f"{_digest(config.names, images)} {run.group.size}"
    if run.start.progress and run.start.fingerprint != fingerprint:
        raise InputError(
            f"{run.out} was begun with other images, labels or processes, so it cannot be resumed with "
            "these. Give it the same, or start again with --overwrite in place of --resume."
        )
    return replace(setup, fingerprint=fingerprint)


class _Builder:
    """From choices to recipes, and from recipes to networks. `dataset` has no test split."""

    def __init__(self, task: tasks.Task, dataset: Dataset, statistics: DatasetStatistics, run: TrainingRun) -> None:
        self._task, self._dataset, self._statistics, self._run = task, dataset, statistics, run
        self._drafts: dict[str, tuple[Config, TaskNetwork]] = {}
        self._large_only = False

    def propose(self, choices: Choices) -> Recipe:
        choices = replace(choices, large=choices.large or self._large_only)
        return propose_recipe(self._task.learner, self._dataset, self._statistics, self._run.options, choices)

    def first_recipe(self) -> Recipe:
        """The cautious one. Offline, the large backbone's weights may be the only ones at hand."""
        try:
            self.draft(self.propose(Choices()))
        except Unavailable as error:
            self._large_only = True
            try:
                self.draft(self.propose(Choices()))
            except Unavailable:
                raise error from None
        return self.propose(Choices())

    def draft(self, recipe: Recipe) -> tuple[Config, TaskNetwork]:
        """Without pretrained weights, the configuration still lacks its normalisation."""
        if (key := repr((recipe.model, recipe.size, recipe.settings))) not in self._drafts:
            start, statistics = self._run.start, self._statistics
            weights = None if recipe.transfer == "none" else _starting_weights(recipe.model, self._run)
            channels = 1 if statistics.grey and not weights else 3
            resize = Resize(*recipe.size, recipe.fit, channels, statistics.levels, statistics.exposures)
            if start.format == 1 and start.progress:
                resize = released_resize(resize, self._dataset.samples, pretrained=bool(weights))
            names = self._dataset.names
            config = Config(
                self._task.name, recipe.model, names, start.resize or resize, (), (), settings=recipe.settings
            )
            if weights:
                config = replace(config, mean=weights.mean, std=weights.std, pretrained=weights.provenance)
            # Its random weights do not depend on which others were drafted before it.
            torch.default_generator.manual_seed(self._run.seed)
            self._drafts[key] = config, self._task.learner.build(config, weights)
        return self._drafts[key]

    def setup(self, recipe: Recipe, images: Prepared) -> Setup:
        """The images are decoded again if the recipe has another size."""
        config, network = self.draft(recipe)
        if (resize := for_training(config.resize)) != images.store.resize:
            images = replace(images, store=self._decoded(images.store.samples, resize))
        if not config.mean:  # with no pretrained weights to follow, the training images standardise the input
            mean, std = pixel_moments(images.store.take([index]) for index in spread(images.train, _SAMPLED))
            config = replace(config, mean=mean, std=std)
        trained = replace(self._dataset, samples=tuple(images.store.samples_at(images.train)))
        learner = self._task.learner(config, recipe, trained)
        learner.regularise(network)
        return Setup(network, learner, images, fingerprint="")

    def trial_setup(self, images: Prepared, recipe: Recipe, indices: np.ndarray) -> Setup:
        """To train on the images at `indices`, which are the only ones that are decoded for another size."""
        if (resize := for_training(self.draft(recipe)[0].resize)) == images.store.resize:
            return self.setup(recipe, replace(images, train=indices))
        store = self._decoded(images.store.samples_at(indices), resize)
        return self.setup(recipe, replace(images, store=store, train=np.arange(len(indices))))

    def _decoded(self, samples: Sequence[Sample], resize: Resize) -> Store:
        with self._run.progress("Reading images", len(samples)) as advance:
            store = decode(samples, resize, advance)
        if store.left_out:
            raise InputError(f"{store.left_out[0].name} changed while it was being read. Run the command again.")
        return store


def _after_trials(first: Setup, builder: _Builder, run: TrainingRun) -> Setup:
    """The leader tries, so that every process makes the same choices."""
    outcome = Outcome(first.recipe, {})
    if run.group.leads:
        outcome = run_trials(first, builder.propose, partial(builder.trial_setup, first.images), run)
    recipe = Recipe.from_json(json.loads(run.group.share(json.dumps(outcome.recipe.to_json()).encode())))
    return replace(builder.setup(recipe, first.images), features=outcome.features)


def _read(data: Path, run: TrainingRun) -> Dataset:
    options = run.options
    kind = tasks.named(options.task).labels if options.task else None
    if run.start.format == 1 and run.start.recipe:  # its release may have known fewer kinds of label in this data
        kind = tasks.with_settings(run.start.recipe.settings).labels
    dataset = read_dataset(data, kind, options.label_column)
    if isinstance(options.val, str):
        validation = read_dataset(options.val, dataset.kind, options.label_column, dataset.names)
        dataset = with_validation(dataset, validation)
    if dataset.doubts and kind != dataset.kind and not run.start.recipe:
        raise InputError(f"{'. '.join(dataset.doubts[:2])}. {tasks.ON_DOUBTS}")
    return dataset


def _starting_weights(network: str, run: TrainingRun) -> nets.Weights:
    """A run keeps the normalisation that it began with: the checkpoint's, or the network's usual one."""
    weights = nets.weights_for(network, run.options.weights)
    if run.start.progress:
        mean, std = run.start.normalisation or (weights.mean, weights.std)
        return replace(weights, mean=tuple(mean), std=tuple(std))
    return (weights.file and folder.weights_record(weights.file)) or weights


def _prepare_images(dataset: Dataset, resize: Resize, recipe: Recipe, run: TrainingRun) -> Prepared:
    share = None if isinstance(run.options.val, str) else run.options.val
    if share is None and not any(sample.split == "val" for sample in dataset.samples):
        share = recipe.validation
    prepared = partial(prepare, dataset, for_training(resize), share, run.options.group, run.seed)
    with run.progress("Reading images", len(dataset.samples)) as advance:
        images = prepared(advance, run.start.splits, as_in_format_1=run.start.format == 1)
    # Another processor may round a borderline pair of similar images the other way, so the leader's splits hold.
    own = images.to_text(len(images.store))
    if (agreed := run.group.share(own.encode()).decode()) != own:
        images = prepared(settled=agreed)
    return images


def _without_test(dataset: Dataset) -> Dataset:
    """A class that only test images have gets no output, and is scored as one that the model does not know."""
    known = tuple(sample for sample in dataset.samples if sample.split != "test")
    everywhere, here = ({name for sample in some for name in sample.labels} for some in (dataset.samples, known))
    unknown = everywhere - here
    return replace(dataset, samples=known, names=tuple(name for name in dataset.names if name not in unknown))


def _names(dataset: Dataset) -> str:
    shown = ", ".join(dataset.names[:12])
    return f": {shown}" + (f" and {len(dataset.names) - 12:,} more" if len(dataset.names) > 12 else "")


def _digest(names: tuple[str, ...], images: Prepared) -> str:
    """Changes with the labels, the splits or the images' sizes; not with where the files lie. Checkpoints store it."""
    digest = hashlib.sha256(json.dumps(names).encode())
    for split in (images.train, images.val):
        digest.update(split.astype(np.int64).tobytes())
    for sample, placement in zip(images.store.samples, images.store.placements, strict=True):
        boxes = [(one.label, *one.box) for one in sample.instances if one.box]
        points = [(point.name, point.x, point.y) for point in sample.subject.points]
        digest.update(json.dumps([sample.labels, boxes, points, placement.width, placement.height]).encode())
    return digest.hexdigest()
