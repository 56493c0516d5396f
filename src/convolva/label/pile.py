"""The images to label, and the labels that came with them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from convolva.data.files import find_images
from convolva.data.formats import class_folders, read_dataset
from convolva.data.formats.masks import find_masks
from convolva.data.formats.tree import others_than
from convolva.data.records import Sample, counted, some_of
from convolva.errors import InputError
from convolva.host.console import note

MOST_IMAGES = 100_000

# Control characters, and bytes that are not UTF-8. A backslash would be read as a separator.
_UNWRITABLE = re.compile(r"[\x00-\x1f\ud800-\udfff\\]")


@dataclass(frozen=True)
class Pile:
    """An image goes by its path from `home`, the folder of the CSV file, which is how that file names it."""

    folder: Path
    home: Path
    images: Mapping[str, Path]

    @classmethod
    def of(cls, folder: Path, home: Path) -> Pile:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Give the folder of the images.")
        folder = folder.resolve()
        files = find_images(folder)
        if len(files) > MOST_IMAGES:
            raise InputError(f"{folder} has {len(files):,} images, and the limit is {MOST_IMAGES:,}. Give a part.")
        if masks := find_masks(files, folder).certain:
            note(f"Left out as segmentation masks: {counted(len(masks), 'image')}, such as {masks[0]}.")
            files = others_than(masks, files)
        start, depth = Path(name_from(home, folder)).parts, len(folder.parts)
        images = {Path(*start, *file.parts[depth:]).as_posix(): file for file in files}
        if odd := [str(images.pop(name)) for name in list(images) if _UNWRITABLE.search(name)]:
            note(f"Left out until they are renamed, as a CSV file cannot name them: {some_of(odd)}.")
        return cls(folder, home, images)

    def given(self, classes: Sequence[str], known: Sequence[str]) -> dict[str, Sample]:
        """The labelled images, as `train` would read the folder, unless they have none of the user's `classes`.

        Mere names of folders also yield to the classes that are `known` to a model.
        """
        try:
            dataset = read_dataset(self.folder, "labels")
        except InputError as error:
            if any(self.folder.glob("*.csv")):
                note(f"No labels are taken from the folder. {error}")
            return {}
        classes = classes or (known if dataset.format == class_folders.NAME else ())
        if dataset.kind != "labels" or len(dataset.names) < 2 or (classes and set(classes).isdisjoint(dataset.names)):
            return {}
        if any(finding.kind == "predicted" for finding in dataset.findings):
            note("The folder's labels are a model's, so they are not taken for yours. --model suggests with it.")
            return {}
        if dataset.multi_label:
            raise InputError(
                f"Some images of {self.folder} have several labels, and `label` gives each one class. "
                "To label them anew, give other --classes."
            )
        note(
            f"The labels so far are from {dataset.format}: {some_of(dataset.names)}. "
            "If those are not your classes, give --classes with a new --out."
        )
        names = {file: name for name, file in self.images.items()}
        return {names[one.image]: one for one in dataset.samples if isinstance(one.image, Path) and one.image in names}


def name_from(home: Path, file: Path) -> str:
    try:
        return Path(os.path.relpath(file, home)).as_posix()
    except ValueError:  # on another drive
        return file.as_posix()
