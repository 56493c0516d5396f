"""The one file from which an unfinished run goes on. It is a safetensors file, with JSON for all but the tensors."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from convolva.errors import InputError

NAME = "checkpoint.safetensors"
FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    options: Mapping[str, Any]
    fingerprint: str = ""  # of the data
    recipe: Mapping[str, Any] | None = None  # which a later release follows, whatever it would choose itself
    progress: Mapping[str, Any] = field(default_factory=dict)  # empty until a step has been taken
    tensors: Mapping[str, Tensor] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        record = {
            "format": FORMAT,
            "options": self.options,
            "fingerprint": self.fingerprint,
            "recipe": self.recipe,
            "progress": self.progress,
        }
        return to_bytes(self.tensors, {"convolva": json.dumps(record)})

    @classmethod
    def from_bytes(cls, content: bytes, path: Path) -> Checkpoint:
        try:
            tensors = safetensors.torch.load(content)
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            record = json.loads(header["__metadata__"]["convolva"])
        except (safetensors.SafetensorError, ValueError, KeyError) as error:
            raise InputError(f"{path} is damaged. Start again with --overwrite in place of --resume.") from error
        if record["format"] > FORMAT:
            raise InputError(f"{path} was written by a later release of Convolva. Upgrade to resume it.")
        return cls(record["options"], record["fingerprint"], record["recipe"], record["progress"], tensors)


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
