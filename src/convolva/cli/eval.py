"""`convolva eval`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from convolva.cli.options import (
    Data,
    DeviceFlag,
    IgnoreFlag,
    JsonFlag,
    LabelColumnFlag,
    ModelName,
    PrecisionFlag,
    SplitFlag,
    ThresholdFlag,
    TileFlag,
    WeightsFlag,
    thresholds,
)
from convolva.host.console import printable


def eval(
    model: ModelName,
    data: Data,
    split: SplitFlag = None,
    threshold: ThresholdFlag = None,
    label_column: LabelColumnFlag = None,
    ignore: IgnoreFlag = None,
    tile: TileFlag = None,
    as_json: JsonFlag = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a report, as HTML.")] = None,
    precision: PrecisionFlag = "fast",
    device: DeviceFlag = "cpu",
    weights: WeightsFlag = None,
) -> None:
    """Score a model on labelled images."""
    from convolva.model import load

    loaded = load(model, precision=precision, device=device, weights=weights, tile=tile)
    evaluation = loaded.evaluate(data, split, report, label_column, thresholds(threshold), ignore)
    print(json.dumps(evaluation.json()) if as_json else printable(str(evaluation)))
