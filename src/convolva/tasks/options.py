"""What the user asks of a training run. Each option stands here once, for Python and the command line alike.

The command line imports this at every start, so it imports nothing slow.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from convolva.errors import InputError
from convolva.host.precision import PRECISIONS
from convolva.tasks.thresholds import by_class

LARGEST_SIZE = 4096
LABEL_COLUMN_HELP = "The column of a table, or the attribute in a labelling tool, that has the classes."
IGNORE_HELP = "A value or colour of the masks, or a class, that is neither learnt nor scored."


@dataclass(frozen=True)
class Values:
    """What an option may be set to."""

    typed_as: Any  # on the command line
    wording: str
    allows: Callable[[Any], bool]


def _one_of(*words: str) -> Values:
    return Values(str, f"one of {', '.join(words)}", words.__contains__)


def _whole(least: int, most: float = math.inf) -> Values:
    wording = f"a whole number from {least} " + ("up" if most == math.inf else f"to {most}")
    return Values(int, wording, lambda value: isinstance(value, int) and least <= value <= most)


def _number(wording: str, holds: Callable[[float], bool]) -> Values:
    return Values(float, wording, lambda x: isinstance(x, int | float) and math.isfinite(x) and holds(x))


_TEXT = Values(str, "text", lambda value: isinstance(value, str))
_SWITCH = Values(bool, "True or False", lambda value: isinstance(value, bool))
_POSITIVE = _number("above 0", lambda value: value > 0)
_NOT_NEGATIVE = _number("at least 0", lambda value: value >= 0)
_SHARE = _number("at least 0 and under 1", lambda value: 0 <= value < 1)
_DEGREES = _number("from 0 to 180 degrees", lambda value: 0 <= value <= 180)
_SPLIT = Values(str, "labelled images, or a fraction under 1", lambda x: _TEXT.allows(x) or _SHARE.allows(x))
_TEXTS = Values(list[str], "a number, a colour such as #ff0000, or a class", lambda x: all(map(_TEXT.allows, x)))
_RECALLS = Values(
    list[str],
    "CLASS=R, with R above 0 and at most 1",
    lambda x: (
        isinstance(x, dict) and all(_TEXT.allows(name) and _POSITIVE.allows(r) and r <= 1 for name, r in x.items())
    ),
)


@dataclass(frozen=True)
class Option:
    metavar: str
    help: str
    values: Values
    default: Any = None  # where it is fixed, and not chosen from the data
    alias: str | None = None


def _option(metavar: str, help: str, values: Values, default: Any = None, alias: str | None = None) -> Any:
    return field(default=None, metadata={"option": Option(metavar, help, values, default, alias)})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `convolva.train`, and the flags of `convolva train`. None means that the user did not say."""

    task: str | None = _option("TASK", "By default, the one that the labels imply.", _TEXT)
    from_: str | None = _option("MODEL", "Go on from this model folder: more data, epochs or classes.", _TEXT)
    model: str | None = _option("NET", "The backbone: a built-in name, timm:NAME, or a line of layers.", _TEXT)
    weights: str | None = _option("FILE", "Pretrained weights, in place of a download.", _TEXT)
    transfer: str | None = _option(
        "MODE",
        "Transfer learning: head (a linear probe), partial or full (fine-tuning), or none (from scratch).",
        _one_of("head", "partial", "full", "none"),
    )
    frozen: int | None = _option("N", "How many early stages `partial` freezes.", _whole(1))
    size: int | None = _option("PX", "The side of the network's input.", _whole(1, LARGEST_SIZE))
    epochs: int | None = _option("N", "Passes over the training images.", _whole(1))
    minutes: float | None = _option("M", "Train for this long.", _POSITIVE)
    val: str | float | None = _option("DATA_OR_FRACTION", "Validation images, or the share to draw.", _SPLIT)
    folds: int | None = _option("K", "Score by K-fold cross-validation, and train on every image.", _whole(2, 20))
    recall: Mapping[str, float] | None = _option(
        "CLASS=R", "Save the threshold that finds this share of a class.", _RECALLS
    )
    label_column: str | None = _option("NAME", LABEL_COLUMN_HELP, _TEXT)
    ignore: Sequence[str] | None = _option("VALUE", IGNORE_HELP, _TEXTS)
    group: str | None = _option("RULE", "A CSV column or file-name pattern. Each group stays in one split.", _TEXT)
    augment: bool | None = _option("", "Data augmentation.", _SWITCH)
    flip: bool | None = _option("", "Flip images horizontally at random.", _SWITCH)
    rotate: float | None = _option("DEGREES", "Rotate images at random, by up to this much.", _DEGREES)
    # Batch norm has nothing to compare a lone image with.
    batch: int | None = _option("N", "The batch size.", _whole(2), alias="batch_size")
    loss: str | None = _option("NAME", "One of the task's losses, such as `squared`.", _TEXT)
    optimizer: str | None = _option("NAME", "adamw or sgd.", _one_of("adamw", "sgd"))
    lr: float | None = _option("RATE", "The peak learning rate.", _POSITIVE)
    schedule: str | None = _option(
        "NAME", "The learning-rate schedule: cosine, linear or constant.", _one_of("cosine", "linear", "constant")
    )
    warmup: float | None = _option("SHARE", "The share of the steps over which the learning rate rises.", _SHARE)
    weight_decay: float | None = _option("X", "Weight decay, except for biases and batch norms.", _NOT_NEGATIVE)
    dropout: float | None = _option("P", "The dropout rate before the last layer.", _SHARE)
    label_smoothing: float | None = _option("X", "The share of each label given to the others.", _SHARE)
    balance: bool | None = _option("", "Class weights, so that rare classes count for more.", _SWITCH)
    seed: int | None = _option("N", "The same seed gives the same model.", _whole(0, 2**32 - 1), default=0)
    device: str | None = _option("D", "auto, cpu, torch-cpu, cuda, cuda:N or mps.", _TEXT, default="auto")
    precision: str | None = _option("P", "fast or float32.", _one_of(*PRECISIONS), default="fast")

    @classmethod
    def checked(cls, keywords: Mapping[str, Any]) -> Options:
        names = {key: name for name, option in OPTIONS.items() for key in (name, option.alias) if key} | {
            "from": "from_"
        }
        given: dict[str, Any] = {}
        for key, value in keywords.items():
            if key not in names:
                raise InputError(f"There is no option {key!r}. Choose from: {', '.join(OPTIONS)}.")
            if value is None:
                continue
            if names[key] in given:
                spellings = (other for other in names if names[other] == names[key])
                raise InputError(f"{' and '.join(spellings)} are one option. Give only one.")
            given[names[key]] = _plain(value)
        if isinstance(val := given.get("val"), str) and not Path(val).exists():
            given["val"] = _fraction(os.path.expanduser(val))  # noqa: PTH111 (it may be no path)
        if isinstance(origin := given.get("from_"), str):  # a run may be resumed from another directory
            given["from_"] = str(Path(origin).expanduser().resolve())
        if isinstance(recall := given.get("recall"), str | list | tuple):
            given["recall"] = by_class([recall] if isinstance(recall, str) else map(str, recall), "--recall")
        if "ignore" in given:
            given["ignore"] = list(ignored(given["ignore"]))
        if "folds" in given and not isinstance(given.get("val", ""), str):
            raise InputError("--folds validates on every image, so --val has no share to draw. Leave one out.")
        for name, value in given.items():
            if not (option := OPTIONS[name]).values.allows(value):
                called = flag(name) + (f" ({flag(option.alias)})" if option.alias else "")
                raise InputError(f"{called} must be {option.values.wording}, not {value!r}.")
        return cls(**given)

    def given(self) -> dict[str, Any]:
        """Those that the user set, which is how they are stored."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def or_default(self, name: str) -> Any:
        return self.given().get(name, OPTIONS[name].default)


OPTIONS: Mapping[str, Option] = {each.name: each.metadata["option"] for each in fields(Options)}


def flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def ignored(given: Any) -> tuple[str, ...]:
    """What `ignore=` is given in Python, one value or several, as the command line would have it."""
    several = given if isinstance(given, list | tuple | set) else [] if given is None else [given]
    if not all(isinstance(_plain(one), int | str) for one in several):
        raise InputError(f"ignore must be values of masks or names of classes, not {given!r}.")
    return tuple(str(_plain(one)).strip() for one in several)


def _plain(value: Any) -> Any:
    """Paths and NumPy's scalars as JSON's types, which a checkpoint keeps."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return value.item() if getattr(value, "shape", None) == () else value


def _fraction(text: str) -> str | float:
    try:
        return float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return text
