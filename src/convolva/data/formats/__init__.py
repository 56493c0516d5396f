"""Label formats, recognised without a flag."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from convolva.data.formats import accounting
from convolva.data.formats.catalogue import FORMATS, Format
from convolva.data.formats.choosing import choose
from convolva.data.formats.data_frames import Data, tree_of
from convolva.data.formats.ledger import uncorrected
from convolva.data.formats.tree import Wanted
from convolva.data.outlines import as_wanted, ignoring
from convolva.data.poses import as_poses
from convolva.data.records import Dataset, Finding, LabelKind, Legend
from convolva.errors import InputError


def read_dataset(
    data: Data,
    kind: LabelKind | None = None,
    label_column: str | None = None,
    names: tuple[str, ...] = (),
    ignore: Sequence[str] = (),
    legend: Legend | None = None,
) -> Dataset:
    """Read a folder, a label file or a data frame. Of several formats in a folder, the fullest is used, and named.

    Where there is a choice, labels of this `kind` come first, and those that a model with these `names` can score.
    Masks are read by that model's `legend`. `ignore` has values of masks, or classes, to neither teach nor score.
    """
    tree = tree_of(data, Wanted(kind, label_column, names, tuple(ignore), legend))
    datasets: dict[Format, Dataset] = {}
    failures: dict[Format, InputError] = {}
    for form in FORMATS:
        try:
            if files := form.find(tree):
                datasets[form] = as_poses(as_wanted(form.read(tree, files), kind), kind)
        except InputError as error:
            failures[form] = error
    chosen = choose(tree, datasets, failures)
    findings = [Finding("format", f"not used: {failure}") for failure in dict.fromkeys(map(str, failures.values()))]
    findings += [Finding("format", f"not used: {error}", (str(file),)) for file, error in tree.problems.items()]
    if others := [other for other in datasets.values() if other is not chosen]:
        message = (
            f"{tree.source} also has labels as {' and '.join(other.format for other in others)}; the {chosen.format} "
            "labels are used. To use others, give their file or folder"
        )
        findings.append(Finding("format", message, tuple(str(file) for other in others for file in other.files.labels)))
    findings += uncorrected(chosen, tree.folder)
    return ignoring(accounting.accounted(tree, replace(chosen, findings=(*findings, *chosen.findings))), ignore)
