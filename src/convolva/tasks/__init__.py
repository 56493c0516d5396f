"""The tasks. Each is a folder with the same five modules, and one line in `TASKS`.

settings.py  `NameSettings`           what a model of this task stores beside its weights   no PyTorch
decoder.py   `NameDecoder(Decoder)`   the network's raw maps become typed results           no PyTorch
scorer.py    `NameScorer(Scorer)`     results are compared with labels                      no PyTorch
learner.py   `NameLearner(Learner)`   the recipe, the head and the loss
demo.py      `write(folder) -> Demo`  a small data set that needs no download
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, fields
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convolva.errors import InputError

if TYPE_CHECKING:
    from convolva.data.records import Dataset, LabelKind
    from convolva.tasks.decoder import Decoder
    from convolva.tasks.learner import Learner
    from convolva.tasks.recipe import Demo
    from convolva.tasks.scorer import Scorer


@dataclass(frozen=True)
class Task:
    """Its parts are imported when they are first used, so that prediction does without PyTorch."""

    name: str
    title: str  # what the field calls it
    labels: LabelKind  # that it learns from

    @property
    def decoder(self) -> type[Decoder[Any]]:
        return self._part("decoder")

    @property
    def scorer(self) -> type[Scorer[Any]]:
        return self._part("scorer")

    @property
    def learner(self) -> type[Learner[Any]]:
        return self._part("learner")

    def write_demo(self, folder: Path) -> Demo:
        return import_module(f"{__name__}.{self.name}.demo").write(folder)

    def _part(self, part: str) -> Any:
        return getattr(import_module(f"{__name__}.{self.name}.{part}"), self.name.title() + part.title())


# Labels of a kind get the first task that takes them.
TASKS = {
    task.name: task
    for task in (
        Task("classify", "image classification", "labels"),
        Task("detect", "object detection", "boxes"),
        Task("localize", "object localization", "boxes"),
        Task("landmarks", "keypoint detection", "points"),
        Task("pose", "pose estimation of several instances", "poses"),
        Task("semantic", "semantic segmentation", "pixels"),
        Task("segment", "instance segmentation", "masks"),
    )
}
ON_DOUBTS = "If the folders really are the classes, train with --task classify."
_WORDS = dict.fromkeys(("pixels", "masks"), "masks or polygons") | {"poses": "keypoints"}
TASK_HELP = ", ".join(f"{task.name} ({task.title})" for task in TASKS.values()) + "."


def named(name: str) -> Task:
    if name not in TASKS:
        raise InputError(f"There is no task {name!r}. Choose from: {', '.join(TASKS)}.")
    return TASKS[name]


def with_settings(names: Collection[str]) -> Task:
    """The task whose settings have most nearly these names."""
    return min(
        TASKS.values(), key=lambda task: len({one.name for one in fields(task.decoder.settings_type)} ^ {*names})
    )


def choose(dataset: Dataset, name: str | None = None) -> Task:
    """The task that was asked for, if these labels can train it, or else the one that they imply."""
    possible = [task for task in TASKS.values() if task.labels == dataset.kind]
    if name is None:
        return possible[0]
    if dataset.kind == "points" and any(sample.boxed for sample in dataset.samples):
        possible += [task for task in TASKS.values() if task.labels == "boxes" and task not in possible]
    if (task := named(name)) not in possible:
        held, needed = (_WORDS.get(kind, kind) for kind in (dataset.kind, task.labels))
        raise InputError(
            f"{dataset.source} holds {held}, and the task {name} needs {needed}. "
            f"These labels suit: {', '.join(task.name for task in possible)}."
        )
    return task
