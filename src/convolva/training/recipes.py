"""Where the recipe is decided. The task proposes one from the data and the trials' choices, and revises it on what a
first look at the network shows. The user's options overrule it both times."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from convolva import nets
from convolva.data.augment import Augmentation
from convolva.errors import InputError
from convolva.tasks.options import Options, flag
from convolva.tasks.recipe import Recipe
from convolva.training.origin import SHORTER, Origin

if TYPE_CHECKING:
    from convolva.data.records import Dataset
    from convolva.data.statistics import DatasetStatistics
    from convolva.tasks.choices import Choices, ProbeScore
    from convolva.tasks.learner import Learner
    from convolva.tasks.network import TaskNetwork

_ASKED = "as you asked"
_SGD_RATE = 20  # times AdamW's
_DECAY = {"sgd": 5e-4, "adamw": 0.01}
_LOSS_OPTIONS = ("dropout", "label_smoothing", "balance")


def propose_recipe(
    learner: type[Learner[Any]],
    dataset: Dataset,
    statistics: DatasetStatistics,
    options: Options,
    choices: Choices,
    origin: Origin | None = None,
) -> Recipe:
    if options.loss is not None and options.loss not in learner.losses:
        raise InputError(f"--loss must be one of {', '.join(learner.losses)} for this task, not {options.loss!r}.")
    for name in _LOSS_OPTIONS:
        if getattr(options, name) and name not in learner.extras:
            raise InputError(f"{flag(name)} does not apply to this task. Leave it out.")

    turns, choices = choices.turns, replace(choices, kept=origin.config.resize if origin else None)
    if origin and origin.recipe:
        turns = tuple(name for name in learner.turns if getattr(origin.recipe.augmentation, name))

    def propose(implied: Options) -> Recipe:
        recipe = learner.propose(dataset, statistics, implied, choices)
        changes: dict[str, Any] = dict.fromkeys(turns, True)
        return replace(recipe, augmentation=replace(recipe.augmentation, **changes))

    return _overruled(partial(_continued, origin, learner, propose) if origin else propose, options)


def settle_recipe(
    learner: Learner[Any],
    network: TaskNetwork,
    options: Options,
    probe: ProbeScore | None,
    keeping_labels: Callable[[Recipe], Recipe] | None,
) -> Recipe:
    """The recipe that training follows and that checkpoints store.

    `keeping_labels` takes the flips out of a recipe that would change a label.
    """
    recipe = _overruled(lambda implied: learner.revise(network, probe, implied), options)
    stages = len(network.stages)
    if recipe.transfer == "partial" and recipe.frozen >= stages:
        if options.frozen:
            raise InputError(f"{recipe.model} has {stages} stages: --frozen {recipe.frozen} leaves none to fine-tune.")
        recipe = replace(recipe, frozen=stages - 1)
    only_a_probe = recipe.transfer == "head" and learner.probe_site(network)  # which sees no augmented image
    return keeping_labels(recipe) if keeping_labels and not only_a_probe else recipe


def _continued(
    origin: Origin, learner: type[Learner[Any]], propose: Callable[[Options], Recipe], options: Options
) -> Recipe:
    """What the task would do with the old model's network, in a fraction of the time."""
    config, why = origin.config, f"as in {origin.title}"
    transfer = options.transfer or origin.transfer(longer=bool(options.epochs or options.minutes))
    # Tasks are warier of a network that the user names than of their own.
    model = None if config.network == learner.small_backbone else config.network
    size = config.shape[1:]
    recipe = propose(replace(options, model=model, transfer=transfer, size=options.size or max(size), loss=origin.loss))
    if not options.size:
        recipe = replace(recipe.but(why, size=size), tiling=config.resize.tiling)
    if origin.recipe and origin.recipe.transfer == transfer:
        recipe = replace(recipe, frozen=origin.recipe.frozen)
    epochs = max(math.ceil((recipe.usual_epochs or recipe.epochs) / SHORTER), 2)
    return replace(
        recipe.but(why, model=config.network).but(f"going on from {origin.title}", transfer=transfer, epochs=epochs),
        continues=not origin.probe_only,
        usual_epochs=epochs,
        head_epochs=0,
        views=recipe.views and math.ceil(recipe.views / SHORTER),
        settings={**config.settings, **{name: recipe.settings[name] for name in learner.renewed}},
    )


def _overruled(choose: Callable[[Options], Recipe], options: Options) -> Recipe:
    """The task's choice, given the options and what they imply, and then overruled by them."""
    implied = _implied_transfer(options)
    options = replace(options, transfer=implied[0]) if implied else options
    chosen = choose(options)
    recipe = replace(_with_options(chosen, options), usual_epochs=chosen.usual_epochs or chosen.epochs)
    return replace(recipe, reasons={**recipe.reasons, "transfer": implied[1]}) if implied else recipe


def _implied_transfer(options: Options) -> tuple[str, str] | None:
    """The transfer mode that other options leave no doubt of, and why."""
    transfer, model = options.transfer, options.model
    if options.weights is not None and transfer == "none":
        raise InputError("--transfer none starts from random weights, so it cannot use --weights. Leave one out.")
    if model and options.weights is None and nets.describe(model).weights is None:
        if transfer not in (None, "none") or options.frozen:
            raise InputError(
                f"{model} has no pretrained weights to transfer. Train it from scratch (--transfer none), "
                "or pass weights of your own with --weights FILE."
            )
        return "none", "this network has no pretrained weights"
    if options.frozen:
        if transfer not in (None, "partial"):
            raise InputError(f"--frozen goes with --transfer partial, not {transfer}. Leave one out.")
        return "partial", "you asked for frozen stages"
    return None


def _with_options(recipe: Recipe, options: Options) -> Recipe:
    """The recipe with everything that the user set. The task has already made a shape of `size`."""
    if options.optimizer and (options.optimizer == "sgd") != (recipe.optimizer == "sgd"):
        # SGD's steps follow the gradient's size, where AdamW's do not, so it needs other settings.
        factor = _SGD_RATE if options.optimizer == "sgd" else 1 / _SGD_RATE
        recipe = replace(recipe, lr=recipe.lr * factor, weight_decay=_DECAY[options.optimizer], clip=recipe.clip or 5)
    asked = options.given()
    changes = {field.name: asked[field.name] for field in fields(Recipe) if field.name in asked.keys() - {"size"}}
    augmentation = Augmentation() if options.augment is False else recipe.augmentation
    if options.flip is not None:
        augmentation = replace(
            augmentation, mirror=options.flip, flip_vertical=augmentation.flip_vertical and options.flip
        )
    if options.rotate is not None:
        augmentation = replace(augmentation, rotate=options.rotate, quarter_turns=False)
    overruled = [*asked, *(["augmentation"] if augmentation != recipe.augmentation else [])]
    reasons = {**recipe.reasons, **dict.fromkeys(overruled, _ASKED)}
    return replace(recipe, **changes, augmentation=augmentation, reasons=reasons)
