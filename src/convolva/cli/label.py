"""`convolva label`."""

from pathlib import Path
from typing import Annotated

import typer


def label(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A folder of images, with labels or without.")],
    out: Annotated[Path, typer.Option(metavar="LABELS.csv", help="The file to write, or to go on with.")],
    classes: Annotated[str, typer.Option(metavar="A,B,C", help="Classes to begin with. The page can add more.")] = "",
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            metavar="MODEL",
            help="A folder that `train` wrote, or a pretrained name, to suggest with. "
            "[default: mobilenet_v3_large, then convnext_tiny]",
        ),
    ] = None,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free one.")] = 8000,
) -> None:
    """Give images their classes in a browser, with suggestions that learn from your answers."""
    from convolva.label import run

    run(folder, out, [name for name in classes.split(",") if name.strip()], model, port)
