"""The files of a model folder. None of them holds code, and nothing is unpickled."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from safetensors import SafetensorError

from convolva.errors import InputError
from convolva.host.atomic import write_together
from convolva.host.console import note
from convolva.inference.familiarity import Familiarity
from convolva.nets.weights import Weights
from convolva.tasks.config import Config

if TYPE_CHECKING:
    from convolva.model.seen import Seen
    from convolva.model.stored_features import StoredFeatures
    from convolva.model.validation import StoredValidation
    from convolva.report.run_record import RunRecord

Parsed = TypeVar("Parsed")

FORMAT = 2  # a reader of 1 would pass over the thresholds of single classes, and the scale of deep images

CONFIG = "config.json"  # written last: a folder that has it is finished
WEIGHTS = "weights.safetensors"
RECORD = "training.json"
METRICS = "metrics.csv"
SEEN = "seen.bin"
LIKENESS = "likeness.bin"
VALIDATION = "validation.safetensors"
FAMILIARITY = "familiarity.safetensors"
FEATURES = "features.safetensors"
REPORT = "report.html"


def is_finished(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def read(folder: Path) -> tuple[Config, bytes]:
    try:
        fields = json.loads((folder / CONFIG).read_bytes())
        if fields["format"] > FORMAT:
            raise InputError(f"{folder} was written by a later release of Convolva. Upgrade to load it.")
        config = Config.from_json(fields)
        if "upper_byte_from" not in fields["resize"]:
            config = _as_first_released(config)
        return config, (folder / WEIGHTS).read_bytes()
    except InputError:
        raise
    except OSError as error:
        raise InputError(
            f"{error.filename}: {error.strerror}. Give a folder that `convolva train` has finished writing; "
            "--resume finishes a run that was stopped."
        ) from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder / CONFIG} is damaged, or is not Convolva's ({type(error).__name__}: {error}). "
            "Copy the model again, or train it again."
        ) from error


def _as_first_released(config: Config) -> Config:
    """Release 0.1.0 trained on the upper bytes of 16-bit colour, and did not record whether it met any.

    That leaves 12-bit colour nearly black. It is mapped instead only for a model whose training images were bright,
    which shows in a mean that was measured on them, and on no padding.
    """
    if config.resize.levels:
        return config
    bright = not config.pretrained and config.resize.fit == "stretch" and max(config.mean) >= 1 / 4
    return replace(config, resize=replace(config.resize, upper_byte_from=4096 if bright else 0))


def read_familiarity(folder: Path, weights: str) -> Familiarity | None:
    """`weights` is the SHA-256 of the weights file. Damage is refused, since a script may count on the warning."""
    path, cure = folder / FAMILIARITY, "Copy the model again, or delete that file to predict without `unfamiliar`."
    try:
        familiarity = Familiarity.from_bytes(path.read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. {cure}") from error
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}. {cure}") from error
    if familiarity.weights != weights:  # weights that were changed on purpose still load
        note(f"{path} was made for other weights than these, so the answers do not say `unfamiliar`.")
        return None
    return familiarity


def read_history(folder: Path) -> tuple[RunRecord | None, Seen | None, StoredValidation | None]:
    """What the folder knows of how the model was trained, and on which images."""
    from convolva.model.seen import Seen
    from convolva.model.validation import StoredValidation
    from convolva.report.run_record import RunRecord

    likeness = _optional(folder / LIKENESS, bytes) or b""
    return (
        _optional(folder / RECORD, lambda content: RunRecord.from_json(json.loads(content))),
        _optional(folder / SEEN, lambda content: Seen.from_bytes(content, likeness)),
        _optional(folder / VALIDATION, StoredValidation.from_bytes),
    )


def read_features(folder: Path, weights: str) -> StoredFeatures | None:
    """Unless they are of other weights than those with this SHA-256."""
    from convolva.model.stored_features import StoredFeatures

    features = _optional(folder / FEATURES, StoredFeatures.from_bytes)
    return features if features and features.weights == weights else None


def _optional(path: Path, parse: Callable[[bytes], Parsed]) -> Parsed | None:
    """The model works without this file, so a damaged one costs only a note."""
    try:
        return parse(path.read_bytes()) if path.is_file() else None
    except (ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        note(f"{path} is damaged ({type(error).__name__}: {error}), so it is not used.")
        return None


def weights_record(file: Path) -> Weights | None:
    """If this is the weights file of a model folder, what that folder says of it."""
    if file.name != WEIGHTS or not is_finished(file.parent):
        return None
    try:
        config, _ = read(file.parent)
    except InputError:  # other libraries' folders have files of these names too
        return None
    record = Weights(config.network, file.name, file=file, keys="convolva", interpolation="bilinear")
    return record.normalised(config.mean, config.std)


def write(folder: Path, config: Config, weights: bytes, others: Mapping[str, bytes]) -> None:
    """All or nothing. What is left of a model that this one replaces goes with it."""
    files = {
        REPORT: None,
        VALIDATION: None,
        FAMILIARITY: None,
        FEATURES: None,
        **others,
        WEIGHTS: weights,
        CONFIG: as_json({"format": FORMAT, **config.to_json()}),
    }
    write_together({folder / name: content for name, content in files.items()})


def as_json(fields: Mapping[str, Any]) -> bytes:
    return json.dumps(fields, indent=2).encode() + b"\n"
