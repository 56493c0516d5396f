"""`convolva check`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from convolva.cli.options import Data, IgnoreFlag, JsonFlag, LabelColumnFlag
from convolva.host.console import printable, progress


def check(
    data: Data,
    group: Annotated[
        str | None,
        typer.Option(metavar="RULE", help="A CSV column or a pattern on file names; report groups that span splits."),
    ] = None,
    label_column: LabelColumnFlag = None,
    task_name: Annotated[
        str | None, typer.Option("--task", metavar="TASK", help="Read the labels as `train` would for this task.")
    ] = None,
    ignore: IgnoreFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Look for unreadable images, duplicates, leaks between splits and bad labels. No file is changed."""
    from convolva import tasks
    from convolva.data.checks import class_counts, summarise
    from convolva.data.formats import read_dataset
    from convolva.data.prepare import inspect
    from convolva.data.records import counted, some_of

    dataset = read_dataset(
        data, tasks.named(task_name).labels if task_name else None, label_column, ignore=ignore or ()
    )
    task = tasks.choose(dataset, task_name)
    dataset = task.scorer.prepare(dataset)
    with progress("Checking", len(dataset.samples)) as advance:
        checked = inspect(dataset, group, advance)
    samples = checked.store.samples
    classes = class_counts(dataset, samples)
    splits = {split: count for split in ("train", "val", "test") if (count := sum(s.split == split for s in samples))}
    files = dataset.files
    if as_json:
        overview = {"task": task.name, "format": dataset.format, "images": len(samples), "splits": splits}
        findings, inventory = list(map(asdict, checked.findings)), asdict(files)
        print(json.dumps({**overview, "classes": classes, "findings": findings, "files": inventory}, default=str))
        return
    parts = ", ".join(f"{count:,} {split}" for split, count in splits.items())
    lines = [f"{counted(len(samples), 'image')} in {data} ({dataset.format}){parts and ': '}{parts}"]
    lines += [f"Read for {task.title} from {some_of(files.labels) if files.labels else 'the names of the folders'}"]
    if data.expanduser().is_dir():
        counts = f"{counted(files.images, 'image')}, {counted(len(files.labels), 'label file')}"
        lines += [f"Files: {counts}, {len(files.clutter):,} clutter, {len(files.unused):,} unused"]
    lines += [""]
    width = max(map(len, classes))
    lines += [f"  {name:{width}}  {count:7,}" for name, count in classes.items()]
    lines += ["", *(summarise(checked.findings, most=20) or ["Nothing is wrong."])]
    if dataset.doubts:
        lines += ["", f"`train` stops at a doubt. {tasks.ON_DOUBTS}"]
    print(printable("\n".join(lines)))
