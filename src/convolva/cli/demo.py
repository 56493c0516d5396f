"""`convolva demo`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from convolva.console import printable


def demo(
    task: Annotated[str, typer.Option(metavar="TASK", help="classify, localize, landmarks or detect.")] = "classify",
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The model folder. [default: demo-TASK]")] = None,
) -> None:
    """Train a small model and try it, with no network and no data of yours."""
    from convolva import tasks
    from convolva.model.making import train
    from convolva.model.outputs import drawings

    tasks.decoder_for(task)  # which refuses an unknown task before any folder is made
    out = out or Path(f"demo-{task}")
    examples = out / "examples"
    if not out.exists():
        (examples / "drawn").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        written = tasks.write_demo(task, Path(scratch))
        # The demo replaces an earlier demo, which its examples mark, and nothing else.
        model = train(written.data, out, task=task, overwrite=(examples / "drawn").is_dir(), **written.options)
        examples.mkdir(exist_ok=True)
        paths = [str(examples / "-".join(picture.parts[-2:])) for picture in written.pictures]
        for picture, path in zip(written.pictures, paths, strict=True):
            Path(path).write_bytes(picture.read_bytes())
    print("\nPictures that it has never seen:")
    with drawings(examples / "drawn", paths) as draw:
        for result in model.predict(paths):
            print(printable(f"  {result.image}: {result.describe()}"))
            draw(result)
    print(printable(f"The answers are drawn in {examples / 'drawn'}. Next: convolva predict {out} {paths[0]} --json"))
