"""`convolva predict`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from convolva.cli.options import (
    DeviceFlag,
    JsonFlag,
    ModelName,
    PrecisionFlag,
    ThresholdFlag,
    TileFlag,
    WeightsFlag,
    thresholds,
)


def predict(
    model: ModelName,
    images: Annotated[
        list[str], typer.Argument(metavar="IMAGE_FOLDER_OR_VIDEO...", help="Subfolders are searched too.")
    ],
    as_json: JsonFlag = False,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the predictions as a table.")] = None,
    counts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write how many of each class each image has.")
    ] = None,
    masks: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write each image's mask, as a PNG.")] = None,
    pixel_size: Annotated[
        str | None, typer.Option(metavar="LENGTH", help="The side of a pixel, such as 0.05mm, for --csv to measure in.")
    ] = None,
    draw: Annotated[Path | None, typer.Option(metavar="DIR", help="Also draw each prediction on its image.")] = None,
    explain: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also draw a heatmap of what each prediction rests on.")
    ] = None,
    every: Annotated[int, typer.Option(metavar="N", help="Of a video, answer for every Nth frame.")] = 1,
    track: Annotated[bool, typer.Option("--track", help="Give each object of a video an id, and count them.")] = False,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write a page on the videos: trajectories, counts, doubtful frames."),
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write the answers as labels, to correct or to analyse.")
    ] = None,
    label_format: Annotated[
        str | None,
        typer.Option(
            "--format", metavar="NAME", help="Of --labels: csv, coco, yolo, labelme, label-studio, deeplabcut."
        ),
    ] = None,
    sort: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also copy each image into a folder for its class.")
    ] = None,
    embeddings: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Also write each image's feature vector.")
    ] = None,
    threshold: ThresholdFlag = None,
    tile: TileFlag = None,
    precision: PrecisionFlag = "fast",
    device: DeviceFlag = "cpu",
    weights: WeightsFlag = None,
) -> None:
    """Run a model on images or videos, and print one prediction a line."""
    from convolva.cli.answers import print_answers
    from convolva.model import load
    from convolva.model.writing import Files

    files = Files(csv, counts, draw, explain, masks, labels, report, sort, embeddings, label_format, pixel_size)
    predictor = load(model, precision=precision, device=device, weights=weights, tile=tile)
    print_answers(predictor, images, as_json, thresholds(threshold), files, every, track)
