"""A model's weights as a safetensors file that carries its own checksum and normalisation.

The checksum is in the file, not in `config.json`, so that weights which were changed on purpose and saved again load.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence

import safetensors.torch
from torch import Tensor

from convolva.tasks.config import Config

_KEY = "convolva"  # one entry of the metadata, because several would be written in another order each time


def sealed(weights: bytes, config: Config) -> bytes:
    seal = {"tensors_sha256": _checksum(weights), "mean": config.mean, "std": config.std}
    return safetensors.torch.save(safetensors.torch.load(weights), {_KEY: json.dumps(seal)})


def normalisation(metadata: Mapping[str, str] | None) -> tuple[Sequence[float], Sequence[float]] | None:
    """The mean and the standard deviation that a file with this metadata expects, if it says."""
    seal = json.loads((metadata or {}).get(_KEY, "{}"))
    return (seal["mean"], seal["std"]) if "mean" in seal else None


def verified(weights: bytes) -> dict[str, Tensor]:
    """The tensors. Raises `ValueError` if the file is damaged."""
    try:
        tensors = safetensors.torch.load(weights)
    except safetensors.SafetensorError as error:
        raise ValueError("it is cut short, or is not a safetensors file") from error
    metadata = json.loads(weights[8 : _tensors_start(weights)]).get("__metadata__") or {}
    if _KEY in metadata:
        if json.loads(metadata[_KEY]).get("tensors_sha256") != _checksum(weights):
            raise ValueError("its checksum does not match")
    elif any(tensor.isnan().any() for tensor in tensors.values()):
        raise ValueError("it holds NaN")
    elif not any(tensor.any() for tensor in tensors.values()):
        raise ValueError("it holds only zeros")
    return tensors


def _checksum(weights: bytes) -> str:
    return hashlib.sha256(memoryview(weights)[_tensors_start(weights) :]).hexdigest()


def _tensors_start(weights: bytes) -> int:
    return 8 + int.from_bytes(weights[:8], "little")
