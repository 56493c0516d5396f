"""`convolva predict`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from convolva.cli.options import DeviceFlag, JsonFlag, ModelName, PrecisionFlag, ThresholdFlag, WeightsFlag, thresholds
from convolva.errors import InputError


def predict(
    model: ModelName,
    images: Annotated[list[str], typer.Argument(metavar="IMAGE_OR_FOLDER...", help="Subfolders are searched too.")],
    as_json: JsonFlag = False,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the predictions as a table.")] = None,
    draw: Annotated[Path | None, typer.Option(metavar="DIR", help="Also draw each prediction on its image.")] = None,
    explain: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also draw a heatmap of what each prediction rests on.")
    ] = None,
    threshold: ThresholdFlag = None,
    precision: PrecisionFlag = "fast",
    device: DeviceFlag = "cpu",
    weights: WeightsFlag = None,
) -> None:
    """Run a model on images, and print one prediction a line."""
    from convolva.cli.answers import print_answers
    from convolva.model import load

    if draw and explain and draw.resolve() == explain.resolve():
        raise InputError(f"--draw and --explain would write the same files in {draw}. Give each a folder of its own.")
    predictor = load(model, precision=precision, device=device, weights=weights)
    print_answers(predictor, images, as_json, thresholds(threshold), csv, draw, explain)
