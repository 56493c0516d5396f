"""Label Studio's exports as JSON, JSON-MIN and CSV. Coordinates are percentages of the image's size."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from convolva.data.files import is_image, split_named
from convolva.data.formats.collector import Collector
from convolva.data.formats.columns import column_key
from convolva.data.formats.drawn import Drawn, chosen_field, name_of, note_unused, read_exports
from convolva.data.formats.label_studio_regions import add_regions, is_region
from convolva.data.formats.ledger import AUTHOR
from convolva.data.formats.reading import read_json
from convolva.data.formats.table import Table, find_tables, parse_table
from convolva.data.formats.tree import Tree
from convolva.data.records import Dataset

NAME = "Label Studio"

_OWN_COLUMNS = (
    *("id", "annotationid", "annotator", "createdat", "updatedat", "leadtime"),
    *("agreement", "history", "split"),
)

_UPLOADS = re.compile(r".*\bupload/\d+/")  # the number is the project's, and says nothing of a folder with that name

Json = dict[str, Any]


@dataclass(frozen=True)
class _Annotation:
    """One person's work on one image."""

    data: Json  # of the task, with the image's address
    results: dict[str, list[Any]] | None  # the values of each control; None if the image has not been labelled
    rank: tuple[bool, str] = (False, "")  # the ground truth wins, and then the latest


def recognises(table: Table) -> bool:
    return table.has("annotationid") and table.has("annotator") and table.has("leadtime")


def find(tree: Tree) -> list[Path]:
    marks = {"data", "result", "from_name"}, {"annotation_id", "annotator", "lead_time"}
    files = tree.json_files(lambda keys: any(some <= keys for some in marks))
    return tree.without_repeats(files) or find_tables(tree, recognises)


def read(tree: Tree, files: list[Path]) -> Dataset:
    return read_exports(Collector(tree, NAME, files), _read_file)


def _annotations(tree: Tree, file: Path) -> Iterator[_Annotation]:
    if file.suffix.lower() != ".json":
        table = tree.parsed(parse_table, file)
        for _, _, row in table.records(tree):
            try:
                cells = {name: _from_cell(row[column]) for column, name in enumerate(table.header) if name}
            except ValueError as error:
                raise table.error(row, f"a cell is not valid JSON ({error}); export it from {NAME} again") from None
            yield _flat(cells)
        return
    document = read_json(file)
    for task in document if isinstance(document, list) else [document]:
        yield from _nested(task) if isinstance(task.get("data"), dict) else [_flat(task)]


def _from_cell(cell: str) -> Any:
    return json.loads(cell) if re.match(r'\[?\{|\["|\[]', cell) else cell


def _nested(task: Json) -> list[_Annotation]:
    """In an export, a model's `predictions` are not labels, and neither is an annotation that was skipped.

    They are all that a task has which `predict --labels` wrote, and which has not been through Label Studio.
    """
    annotations = []
    ours = [one for one in task.get("predictions") or () if _is_ours(one)] if "annotations" not in task else []
    for one in task.get("annotations") or task.get("completions") or ours:
        if not one.get("was_cancelled") and not one.get("skipped"):
            results = defaultdict(list)
            for result in one["result"]:
                if "value" in result:  # a relation has none
                    shared = {key: result.get(key) for key in ("original_width", "original_height", "id", "parentID")}
                    results[name_of(result["from_name"])].append(result["value"] | shared)
            annotations.append(
                _Annotation(task["data"], results, (bool(one.get("ground_truth")), str(one.get("updated_at"))))
            )
    return annotations or [_Annotation(task["data"], None)]


def _is_ours(prediction: object) -> bool:
    return isinstance(prediction, dict) and str(prediction.get("model_version")).startswith(AUTHOR)


def _flat(record: Json) -> _Annotation:
    """A row of the CSV, or an entry of JSON-MIN, where the task's data and the results are side by side."""
    own = {column_key(key): value for key, value in record.items()}
    others = {
        key: value for key, value in record.items() if column_key(key) not in _OWN_COLUMNS and value not in ("", None)
    }
    results = {key: value if isinstance(value, list) else [value] for key, value in others.items() if not _path(value)}
    return _Annotation(record, results if own.get("annotationid") else None, (False, str(own.get("updatedat"))))


def _read_file(collector: Collector, file: Path) -> list[Drawn]:
    annotations, by_image = list(_annotations(collector.tree, file)), defaultdict(list)
    for one in annotations:
        if not (written := next(filter(None, map(_path, one.data.values())), None)):
            raise ValueError("a task names no image file")
        by_image[written].append(one)
    values = [(key, value) for one in annotations for key, some in (one.results or {}).items() for value in some]
    wanted = collector.tree.wanted
    regions, choices = ([key for key, value in values if holds(value)] for holds in (is_region, _choices))
    asked = wanted.label_column in choices if wanted.label_column else wanted.kind and wanted.kind == "labels"
    tagged = bool(choices) and (not regions or bool(10 * len(regions) < len(choices) if asked is None else asked))
    field = (
        chosen_field(file, choices if tagged else regions, wanted.label_column)
        if tagged or wanted.label_column
        else None
    )
    if field:
        collector.note("format", f"the classes are taken from {file}, field {field}")
    images = []
    for written, versions in by_image.items():
        best = max(reversed(versions), key=lambda one: (one.results is not None, one.rank))
        split = split_named(str(best.data.get("split", ""))) or collector.tree.split_of(file)
        if not (image := collector.locate(written, file, split)):
            continue
        if best.results is None:
            collector.tally(f"left out for having no annotation in {file}", "image", image, kind="unlabelled")
            collector.mentioned.add(image)
            continue
        collector.tally(
            "labelled more than once, so the ground truth or the latest is used", "image", image, len(versions) > 1
        )
        used = [value for key, some in best.results.items() if field in (None, key) for value in some]
        images.append(drawn := Drawn(image, file, split))
        if tagged:
            drawn.tags = [name for value in used for name in _choices(value)]
        else:
            add_regions(drawn, list(filter(is_region, used)))
        for key, some in best.results.items():
            ignored = [value for value in some if is_region(value) or (isinstance(value, dict) and _choices(value))]
            if (key != field if field else not any(map(is_region, some))) and ignored:
                note_unused(collector, image, key)
    return images


def _choices(value: Any) -> list[str]:
    if not isinstance(value, dict):
        return [name_of(value)]
    if is_region(value):  # choices that describe one shape
        return []
    return [*map(name_of, value.get("choices", ())), *(name_of(path[-1]) for path in value.get("taxonomy", ()))]


def _path(address: Any) -> str | None:
    """The image in an upload's address, a local file's `?d=`, or a bucket's or a server's URL."""
    if not isinstance(address, str):
        return None
    url = urlsplit(address.replace("[", "%5B").replace("]", "%5D"))
    paths = [*parse_qs(url.query).get("d", ()), _UPLOADS.sub("", unquote(url.path)), address]
    return next((path for path in paths if is_image(Path(path))), None)
