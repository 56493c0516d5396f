"""Where weights come from: the Hugging Face hub, or a file of the user's."""

from __future__ import annotations

import pickle
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from convolva.errors import InputError
from convolva.nets.weights import Weights

_FILE = "model.safetensors"
_WRAPPERS = r"^(module\.|_orig_mod\.|model\.)+"  # what DataParallel, torch.compile and trainers put before a name

_downloading = threading.Lock()


class Unavailable(InputError):
    """Weights that are not in the cache, and cannot be downloaded."""


def fetch(weights: Weights) -> Path:
    """The user's file, or one in the hub's cache. The network is touched only if it is not there yet."""
    if weights.file:
        return weights.file
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(weights.source, _FILE, revision=weights.revision)
    if isinstance(cached, str):
        return Path(cached)

    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    try:
        with _without_telemetry():
            # Without a network this fails at once, where a download would log its retries for half a minute.
            get_hf_file_metadata(hf_hub_url(weights.source, _FILE, revision=weights.revision))
            return Path(hf_hub_download(weights.source, _FILE, revision=weights.revision))
    except Exception as error:  # the hub lets its HTTP client's errors through, and they share no other base
        page = f"https://huggingface.co/{weights.source}/resolve/{weights.revision or 'main'}/{_FILE}"
        raise Unavailable(
            f"Could not download the pretrained weights {weights.source} ({type(error).__name__}). On a computer "
            f"with network access, save {page}, then pass that "
            "file with --weights FILE (weights=FILE in Python)."
        ) from error


@contextmanager
def _without_telemetry() -> Iterator[None]:
    """For our download alone. The hub's variables would also bind the user's calls, and are read only at its import.

    Its Xet client has telemetry of its own, which is settled once for the whole process. Plain HTTP does without it.
    """
    from huggingface_hub import constants

    with _downloading:
        before = constants.HF_HUB_DISABLE_TELEMETRY, constants.HF_HUB_DISABLE_XET
        constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_XET = True
        try:
            yield
        finally:
            constants.HF_HUB_DISABLE_TELEMETRY, constants.HF_HUB_DISABLE_XET = before


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file or a PyTorch state dict. No code in the file is run."""
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"  # a length, then a JSON header
        content = (
            safetensors.torch.load_file(path)
            if is_safetensors
            else torch.load(path, map_location="cpu", weights_only=True)
        )
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}. Give the path of a weights file.") from error
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise InputError(
            f"{path} is damaged, or holds more than weights. Give a safetensors file, or a file "
            "written by torch.save(model.state_dict(), FILE)."
        ) from error
    # A training checkpoint keeps the weights under a key.
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping) or not content or not all(isinstance(v, Tensor) for v in content.values()):
        raise InputError(f"{path} is not a state dict. Save one with torch.save(model.state_dict(), FILE).")
    tensors = {re.sub(_WRAPPERS, "", str(name)): tensor for name, tensor in content.items()}
    if "head.dense.weight" in tensors:  # from the folder of a classifier
        return {name.replace("head.dense.", "classifier.").removeprefix("head."): t for name, t in tensors.items()}
    return tensors
