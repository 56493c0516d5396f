"""`convolva export`."""

from pathlib import Path
from typing import Annotated

import typer

from convolva.cli.options import ModelName, WeightsFlag
from convolva.host.console import printable


def export(
    model: ModelName,
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="The file to write.")],
    unfamiliar: Annotated[
        bool, typer.Option("--unfamiliar", help="Also put out whether each image is unlike the training images.")
    ] = False,
    weights: WeightsFlag = None,
) -> None:
    """Write a model as one ONNX file, and check it with ONNX Runtime."""
    from convolva.inference.familiarity import Familiarity
    from convolva.model import load

    loaded = load(model, weights=weights)
    difference = loaded.export(out, unfamiliar)
    height, width, channels = loaded.config.resize.shape
    print(printable(f"Wrote {out}. ONNX Runtime agrees with the model to {difference:.0e}."))
    print(f"  {'images':<10} uint8, batch x {height} x {width} x {channels}, resized as the file's metadata says.")
    for name, meaning in {**loaded.decoder.meanings, **(Familiarity.meanings if unfamiliar else {})}.items():
        print(f"  {name:<10} {meaning}")
    if loaded.decoder.steps():
        print("The metadata's `steps` say how to get from those to the answer for a whole image.")
