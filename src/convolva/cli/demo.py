"""`convolva demo`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from convolva.errors import InputError
from convolva.host.console import printable
from convolva.tasks import TASK_HELP


def demo(
    task: Annotated[str, typer.Option(metavar="TASK", help=TASK_HELP)] = "classify",
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The model folder. [default: demo-TASK]")] = None,
) -> None:
    """Train a small model and try it, offline and with no data of yours."""
    from convolva import tasks
    from convolva.model.drawings import drawings
    from convolva.training.destination import check_destination
    from convolva.training.train import train

    tasks.named(task)  # which refuses an unknown task before any folder is made
    out = out or Path(f"demo-{task}")
    examples = out / "examples"
    # The demo replaces an earlier demo, which its examples mark, and nothing else.
    if not (examples / "drawn").is_dir():
        try:
            check_destination(out, [], resume=False, overwrite=False)
            (examples / "drawn").mkdir(parents=True)
        except InputError as error:  # whose cure, --overwrite, the demo does not have
            raise InputError(f"{out} holds something other than a demo. Choose another --out.") from error
        except OSError as error:
            raise InputError(f"{out} cannot be a model folder: {error.strerror}. Choose another --out.") from error
    with tempfile.TemporaryDirectory() as scratch:
        written = tasks.named(task).write_demo(Path(scratch))
        model = train(written.data, out, task=task, overwrite=True, **written.options)
        paths = [str(examples / "-".join(image.parts[-2:])) for image in written.images]
        for image, path in zip(written.images, paths, strict=True):
            Path(path).write_bytes(image.read_bytes())
    print("\nImages that it has never seen:")
    answers = zip(model.predict(paths), paths, strict=True)
    with drawings(examples / "drawn", paths, names=model.config.names).open(answers) as drawn:
        for result, _ in drawn:
            print(printable(f"  {result.image}: {result.describe()}"))
    print(printable(f"Predictions are drawn in {examples / 'drawn'}. Next: convolva predict {out} {paths[0]} --json"))
