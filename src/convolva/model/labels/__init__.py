"""`predict --labels`: answers in another tool's format. A new one is a module here, and a line in `FORMATS`."""

from __future__ import annotations

from pathlib import Path

from convolva import tasks
from convolva.errors import InputError
from convolva.model.compiled import CompiledModel
from convolva.model.labels.base import LabelFormat
from convolva.model.labels.coco import Coco
from convolva.model.labels.deeplabcut import DeepLabCut
from convolva.model.labels.label_studio import LabelStudio
from convolva.model.labels.labelme import LabelMe
from convolva.model.labels.table import Table
from convolva.model.labels.yolo import Yolo

FORMATS: dict[str, type[LabelFormat]] = {
    "csv": Table,
    "coco": Coco,
    "yolo": Yolo,
    "labelme": LabelMe,
    "label-studio": LabelStudio,
    "deeplabcut": DeepLabCut,
}


def label_format(name: str, folder: Path, model: CompiledModel) -> LabelFormat:
    task = tasks.named(model.config.task)
    suitable = [known for known, form in FORMATS.items() if task.labels in form.kinds]
    if name not in suitable:
        fault = f"--format {name} needs {FORMATS[name].needs}" if name in FORMATS else f"There is no --format {name!r}"
        raise InputError(f"{fault}. For the task {task.name}, choose from: {', '.join(suitable)}.")
    return FORMATS[name](folder, model)
