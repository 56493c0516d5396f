"""The one file from which an unfinished run goes on. It is a safetensors file, with JSON for all but the tensors."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from convolva.data.resize import Resize
from convolva.errors import InputError
from convolva.tasks.options import Options, flag
from convolva.tasks.recipe import Recipe
from convolva.training.origin import Origin

NAME = "checkpoint.safetensors"
FORMAT = 2  # 1 stored no splits and no resize
_ORIGIN = "origin"


@dataclass(frozen=True)
class Checkpoint:
    options: Options
    fingerprint: str = ""  # of the data
    recipe: Recipe | None = None  # which a later release follows, whatever it would choose itself
    normalisation: Sequence[Sequence[float]] | None = None  # the mean and the standard deviation, likewise
    splits: str | None = None  # `Splits.to_text`, likewise
    resize: Resize | None = None  # with the mapping of deep images, likewise
    progress: Mapping[str, Any] = field(default_factory=dict)  # empty until a step has been taken
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    format: int = FORMAT
    origin: Origin | None = None  # the model that the run goes on from. It is stored once there is progress.

    def to_bytes(self) -> bytes:
        record = {
            "format": self.format,
            "options": self.options.given(),
            "fingerprint": self.fingerprint,
            "recipe": self.recipe and self.recipe.to_json(),
            "normalisation": self.normalisation,
            "splits": self.splits,
            "resize": self.resize and self.resize.to_json(),
            "progress": self.progress,
        }
        tensors = dict(self.tensors)
        if self.origin and self.progress:
            tensors[_ORIGIN] = torch.frombuffer(bytearray(self.origin.to_bytes()), dtype=torch.uint8)
        return to_bytes(tensors, {"convolva": json.dumps(record)})

    @classmethod
    def from_bytes(cls, content: bytes, path: Path) -> Checkpoint:
        try:
            tensors = safetensors.torch.load(content)
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            record = json.loads(header["__metadata__"]["convolva"])
            origin = Origin.from_bytes(tensors.pop(_ORIGIN).numpy().tobytes()) if _ORIGIN in tensors else None
        except (safetensors.SafetensorError, msgspec.DecodeError, ValueError, KeyError) as error:
            raise InputError(f"{path} is damaged. Start again with --overwrite in place of --resume.") from error
        if record["format"] > FORMAT:
            raise InputError(f"{path} was written by a later release of Convolva. Upgrade to resume it.")
        recipe = Recipe.from_json(record["recipe"]) if record["recipe"] else None
        resize = msgspec.convert(record["resize"], Resize) if record.get("resize") else None
        chosen = recipe, record.get("normalisation"), record.get("splits"), resize
        options = Options(**record["options"])
        return cls(options, record["fingerprint"], *chosen, record["progress"], tensors, record["format"], origin)

    def resumed(self, options: Options, folder: Path) -> Checkpoint:
        """A run goes on with the options that it began with. Only where it runs may change."""
        began = self.options.given()
        for name, value in options.given().items():
            if name != "device" and value != self.options.or_default(name):
                first = f"with {flag(name)} {began[name]}" if name in began else f"without {flag(name)}"
                raise InputError(
                    f"{folder} was begun {first}, so it cannot be resumed with {value}. Leave the option out, "
                    "or start again with --overwrite in place of --resume."
                )
        return replace(self, options=replace(self.options, **options.given()))


def has_steps(path: Path) -> bool:
    """Whether there is a checkpoint here with any work in it to lose."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return bool(file.keys())
    except (OSError, safetensors.SafetensorError):
        return False


def to_bytes(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    return safetensors.torch.save({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, metadata)


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `prefixed`."""
    return {name.partition("/")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")}
