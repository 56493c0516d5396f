"""The tasks. Each is a folder with the same four modules, and one line in `TASKS`.

decoder.py   `NameDecoder(Decoder)`   the network's raw maps become typed results     no PyTorch
scorer.py    `NameScorer(Scorer)`     results are compared with labels                no PyTorch
learner.py   `NameLearner(Learner)`   the recipe, the head and the loss
demo.py      `write(folder) -> Demo`  a small data set that needs no network
"""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convolva.errors import InputError

if TYPE_CHECKING:
    from convolva.data.records import Dataset
    from convolva.tasks.decoder import Decoder
    from convolva.tasks.learner import Learner
    from convolva.tasks.recipe import Demo
    from convolva.tasks.scorer import Scorer

# A task, and the kind of label that it learns from. Labels of a kind get the first task that takes them.
TASKS = {
    "classify": "labels",
    "detect": "boxes",
    "localize": "boxes",
    "landmarks": "points",
}


def choose(dataset: Dataset, task: str | None = None) -> str:
    """The task that was asked for, if these labels can teach it, or else the one that they imply."""
    possible = [name for name, kind in TASKS.items() if kind == dataset.kind]
    if task is None:
        return possible[0]
    if any(sample.boxes for sample in dataset.samples):  # as keypoint sets have, beside their points
        possible += [name for name, kind in TASKS.items() if kind == "boxes" and name not in possible]
    if _known(task) not in possible:
        raise InputError(
            f"{dataset.source} holds {dataset.kind}, and the task {task} needs {TASKS[task]}. "
            f"These labels suit: {', '.join(possible)}."
        )
    return task


def decoder_for(task: str) -> type[Decoder]:
    return _part(task, "decoder")


def scorer_for(task: str) -> type[Scorer]:
    return _part(task, "scorer")


def learner_for(task: str) -> type[Learner]:
    return _part(task, "learner")


def write_demo(task: str, folder: Path) -> Demo:
    return import_module(f"{__name__}.{_known(task)}.demo").write(folder)


def _part(task: str, part: str) -> Any:
    return getattr(import_module(f"{__name__}.{_known(task)}.{part}"), task.title() + part.title())


def _known(task: str) -> str:
    if task not in TASKS:
        raise InputError(f"There is no task {task!r}. Choose from: {', '.join(TASKS)}.")
    return task
