"""A recipe in words, each choice with its reason."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields

from convolva.data.augment import Augmentation
from convolva.data.records import counted
from convolva.tasks.recipe import Recipe


def describe_network(recipe: Recipe) -> str:
    height, width = recipe.size
    fit = {"stretch": "stretched to", "letterbox": "padded to", "tiles": "tiles of"}[recipe.fit]
    scale = f", at {recipe.tiling.scale:.0%} of the images' size" if recipe.fit == "tiles" and recipe.tiling else ""
    return _lines(recipe, {"model": ("network", recipe.model), "size": ("input", f"{fit} {width}x{height}{scale}")})


def describe_training(recipe: Recipe, epochs: int | None = None, minutes: float | None = None) -> str:
    """There are neither `epochs` nor `minutes` where a linear probe is all that is fitted."""
    transfer = {
        "head": f"{'the' if recipe.continues else 'a new'} head on frozen features"
        if epochs or minutes
        else "a linear probe on frozen features",
        "partial": f"fine-tune all but the first {recipe.frozen} stages",
        "full": "fine-tune every layer",
        "none": "every layer goes on learning" if recipe.continues else "from scratch",
    }[recipe.transfer]
    rows = {"transfer": ("transfer", f"{recipe.transfer}, {transfer}")}
    if recipe.balance:
        rows["balance"] = ("weights", "rare classes count for more")
    if not (epochs or minutes):
        return _lines(recipe, rows)
    limits = {"epochs": epochs, "minutes": minutes}
    length = " or ".join(f"{n:g} {unit[:-1] if n == 1 else unit}" for unit, n in limits.items() if n)
    length += f" of about {counted(recipe.crops, 'crop')} an image" * bool(recipe.crops and not minutes)
    length += f", after {recipe.head_epochs} of the head alone" * bool(recipe.head_epochs)
    extras = {"label smoothing": recipe.label_smoothing, "dropout": recipe.dropout}
    rows |= {
        "epochs" if epochs else "minutes": ("length", f"{length}, batch size {recipe.batch}"),
        "lr": ("optimizer", f"{recipe.optimizer} at {recipe.lr:g}, {recipe.schedule} schedule"),
        "loss": ("loss", ", ".join([recipe.loss, *(f"{name} {value:g}" for name, value in extras.items() if value)])),
        "augmentation": ("augment", _augmentation(recipe.augmentation)),
    }
    return _lines(recipe, rows)


def _augmentation(augmentation: Augmentation) -> str:
    plain = Augmentation()
    words = [
        f"rotate {augmentation.rotate:g} degrees" if field.name == "rotate" else field.name.replace("_", " ")
        for field in fields(plain)
        if field.name != "border" and getattr(augmentation, field.name) != getattr(plain, field.name)
    ]
    return ", ".join(words) or "none"


def _lines(recipe: Recipe, rows: Mapping[str, tuple[str, str]]) -> str:
    return "\n".join(
        f"  {title:<10} {text}" + (f" ({recipe.reasons[field]})" if field in recipe.reasons else "")
        for field, (title, text) in rows.items()
    )
