"""What every reader does with the labels that it has parsed: fit them to their images, and name what is wrong."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from convolva.data.files import is_image
from convolva.data.formats import split_lists
from convolva.data.formats.geometry import Frame
from convolva.data.formats.tree import Tree, others_than
from convolva.data.images import UnreadableImage, read_header
from convolva.data.poses import are_poses
from convolva.data.records import (
    OUTLINED,
    VOID,
    Dataset,
    Finding,
    Instance,
    Inventory,
    LabelKind,
    Moment,
    Sample,
    Split,
    counted,
    largest,
    some_of,
)
from convolva.data.sides import mirror_pairs
from convolva.errors import InputError

_NAMED_FILES = 6
_OUTLINES = (
    "--task segment would learn the outlines; here polygons, rotated boxes, ellipses and masks are learnt as the "
    "upright boxes around them"
)
_CROWDS = "crowds, groups and `difficult` objects are neither learnt nor scored"
_NARROW = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}


class Collector:
    def __init__(self, tree: Tree, format_name: str, files: Iterable[Path] = (), painted: bool = False) -> None:
        """The labels of a format that is `painted` are outlines, unless a task wants less."""
        self.tree, self.format, self.painted = tree, format_name, painted
        self.files = dict.fromkeys(files)  # that have been read
        self.aliases: dict[str, Path] = {}  # other names that a list of a split may have for images
        self.samples: list[Sample] = []
        self.findings: list[Finding] = []
        self.mentioned: set[Path] = set()  # images that are in use, or that a finding accounts for
        self._tallies: dict[tuple[str, str, str], list[Path]] = defaultdict(list)
        self._first_loss = ""
        self._located: dict[tuple[Path, Split | None], Sample] = {}

    def note(self, kind: str, message: str, *files: Path | str) -> None:
        self.findings.append(Finding(kind, message, tuple(map(str, files))))

    def tally(self, words: str, noun: str, image: Path, number: int = 1, kind: str = "reduced") -> None:
        """Count what is reduced or ignored, for one finding: `{words}: 12 {noun}s`."""
        if number:
            self._tallies[kind, words, noun] += [image] * number

    def leave_out(self, kind: str, image: Path, reason: str) -> None:
        self.note(kind, f"{image} is left out: {reason}", image)
        self.mentioned.add(image)
        self._first_loss = self._first_loss or f"{image}: {reason}"

    def locate(self, written: str, label_file: Path, split: Split | None = None, label: str = "") -> Path | None:
        image = self.tree.locate(written, label_file, split, label)
        if image is None:
            self.leave_out("unreadable", Path(written), f"{label_file} names it, but there is no such image")
        return image

    def add(self, sample: Sample) -> None:
        self.samples.append(sample)
        if isinstance(sample.image, Path):
            self.mentioned.add(sample.image)

    def add_located(
        self,
        image: Path,
        split: Split | None,
        instances: Sequence[Instance],
        size: tuple[float, float] | Literal["fractions"] | None = None,
        columns: Mapping[str, str] | None = None,
        moment: Moment | None = None,
        name: str = "",
    ) -> None:
        """Add an image with its instances. `size` is the width and height that were stored with them.

        It has a `name` if its file is only a copy of a frame.
        """
        name = name or str(image)
        subject = largest(one for one in instances if one.points)
        instances = [replace(one, secondary=True) if one.points and one is not subject else one for one in instances]
        try:
            frame = Frame.of(read_header(image), size, instances)
        except UnreadableImage as error:
            return self.leave_out("unreadable", image, error.reason)
        except ValueError as error:
            return self.leave_out("bad-size", image, str(error))
        if frame.remark:
            self.note("bad-size", f"{image}: {frame.remark}", image)
        outlines = self.tree.wanted.kind in OUTLINED or (self.painted and self.tree.wanted.kind != "boxes")
        kept, remarks = frame.fit(instances, outlines, every_pose=self.tree.wanted.kind in ("poses", None))
        for kind, remark in remarks:
            self.note(kind, f"{name}: {remark}", name)
        split = split or self.tree.split_of_folder(image)
        sample = Sample(name, image, (), kept, split, columns or {}, moment)
        earlier = self._located.setdefault((image, split), sample)
        if earlier is sample:
            self.add(sample)
            self.tally(_OUTLINES, "shape", image, sum(bool(one.box and one.mask) for one in kept) * (not outlines))
            self.tally(_CROWDS, "box", image, sum(one.ignore and one.label != VOID for one in kept))
        elif set(earlier.instances) != set(sample.instances):
            self.note("conflict", f"{name} is labelled twice, differently; the first labels are used", name)

    def add_classes(self, samples: Sequence[Sample]) -> None:
        """Where some images have several labels, one may have none. Otherwise that one is unlabelled."""
        blank = [sample.name for sample in samples if not sample.labels]
        several = any(len(sample.labels) > 1 for sample in samples)
        for sample in samples:
            if several or sample.labels:
                self.add(sample)
        if not several:
            self.unlabelled(blank)
        elif blank:
            self.note("format", f"taken to have none of the labels: {counted(len(blank), 'image')}", *blank)

    def dataset(
        self, kind: LabelKind, keypoints: Sequence[str] = (), mirror: Sequence[int] = (), negatives: bool = True
    ) -> Dataset:
        """With `negatives`, an image without keypoints is known to have no object. Without, nobody got to it."""
        self._follow_split_lists()
        samples, wanted = self._with_one_spelling(), self.tree.wanted.kind
        if kind == "points":
            if not (negatives and (wanted in ("boxes", *OUTLINED) or are_poses(samples, wanted))):
                self.unlabelled([sample.name for sample in samples if not sample.instances])
                samples = [sample for sample in samples if sample.instances]
            names = tuple(keypoints) if any(sample.subject.points for sample in samples) else ()
        else:
            names = tuple(sorted(_uses(samples)))
            if self.painted and samples and not names:  # black masks say that a model should find nothing
                names = self.tree.wanted.names[self.tree.wanted.kind == "pixels" :]
        if not names:
            where = some_of(list(self.files) or [self.tree.source])
            faults = (finding.message for finding in self.findings if finding.kind != "format")
            cause = self._first_loss or next(faults, "They are all empty")
            raise InputError(
                f"{where}: none of the {'masks' if self.painted else f'{self.format} labels'} can be used. {cause}"
            )
        if self.tree.is_folder:
            self.unlabelled([str(image) for image in others_than(self.mentioned, filter(is_image, self.tree.files))])
        for (finding, words, noun), images in self._tallies.items():
            self.note(finding, f"{words}: {counted(len(images), noun)}", *dict.fromkeys(images))
        mirror = tuple(mirror) or (mirror_pairs(names) if kind == "points" else ())
        findings, files = tuple(self.findings), Inventory(tuple(self.files))
        return Dataset(self.tree.source, self.format, kind, names, _settled(samples), mirror, findings, files)

    def unlabelled(self, names: Sequence[str]) -> None:
        self.mentioned.update(map(Path, names))
        if names:
            where = f" in {some_of(list(self.files), _NAMED_FILES)}" if 0 < len(self.files) <= _NAMED_FILES else ""
            self.note("unlabelled", f"left out for having no label{where}: {counted(len(names), 'image')}", *names)

    def _follow_split_lists(self) -> None:
        listed = split_lists.follow(self.tree, self.samples, self.files.keys(), self.aliases, self.painted)
        self.samples = listed.samples
        self.files |= dict.fromkeys(listed.files)
        self.findings += listed.findings

    def usual_spellings(self, uses: Counter[str]) -> dict[str, str]:
        """`cat`, `Cat` and `cat.` are one name. `a` and `A` are two, and so are the genotypes `AaBb` and `aabb`."""
        spellings = defaultdict(list)
        for name in sorted(uses, key=lambda name: (-uses[name], name != _tidied(name).lower(), name)):
            spellings[_tidied(name).casefold()].append(name)
        usual: dict[str, str] = {}
        for folded, (first, *others) in spellings.items():
            plain = {folded, folded.upper(), folded.capitalize(), folded.title()}
            if others and (len(folded) > 2 or folded.isdecimal()) and plain >= set(map(_tidied, [first, *others])):
                usual |= dict.fromkeys(others, first)
                self.note("similar-names", f"{' and '.join(map(repr, others))} is taken to be {first!r}")
        return usual

    def _with_one_spelling(self) -> list[Sample]:
        if not (usual := self.usual_spellings(_uses(self.samples))):
            return self.samples
        return [
            replace(
                sample,
                labels=tuple(sorted({usual.get(name, name) for name in sample.labels})),
                instances=tuple(replace(one, label=usual.get(one.label, one.label)) for one in sample.instances),
            )
            for sample in self.samples
        ]


def two_versions(image: Path, first: Path, second: Path) -> InputError:
    return InputError(f"{first} and {second} label {image} differently; give the right file, or move the other away")


def _tidied(name: str) -> str:
    """Without a full stop, the wide letters of an East Asian keyboard, or the `.0` of a number that became a float."""
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", name.translate(_NARROW).removesuffix("."))


def _uses(samples: list[Sample]) -> Counter[str]:
    return Counter(
        name for sample in samples for name in sample.labels or [one.label for one in sample.boxed if one.label]
    )


def _settled(samples: list[Sample]) -> tuple[Sample, ...]:
    """Where some images are set aside for validation or test, the rest are for training. One split alone is none."""
    splits = {sample.split or "train" for sample in samples}
    if len(splits) == 1:
        return tuple(replace(sample, split=None) if sample.split else sample for sample in samples)
    return tuple(sample if sample.split else replace(sample, split="train") for sample in samples)
