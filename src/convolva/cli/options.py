"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from convolva.host.precision import Precision
from convolva.tasks.options import IGNORE_HELP, LABEL_COLUMN_HELP
from convolva.tasks.thresholds import Threshold, by_class

Data = Annotated[Path, typer.Argument(metavar="DATA", help="A folder of images, or a label file.")]
ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A folder that `train` wrote, or a pretrained name such as resnet18.")
]
LabelColumnFlag = Annotated[str | None, typer.Option(metavar="NAME", help=LABEL_COLUMN_HELP)]
IgnoreFlag = Annotated[list[str] | None, typer.Option(metavar="VALUE", help=IGNORE_HELP)]
TileFlag = Annotated[
    int | None,
    typer.Option(metavar="PX", help="See images in tiles of this side, or with 0 whole. [default: the model's own]"),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
PrecisionFlag = Annotated[Precision, typer.Option(help="`fast` multiplies in 16 bits.")]
DeviceFlag = Annotated[
    str,
    typer.Option(metavar="D", help="auto, cpu (Convolva's kernels), torch-cpu (PyTorch's), cuda, cuda:N or mps."),
]
SplitFlag = Annotated[
    str | None, typer.Option(metavar="NAME", help="train, val, test or all. [default: test, else val, else all]")
]
ThresholdFlag = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[CLASS=]T", help="The lowest confidence to report, of one class or of all. [default: the model's own]"
    ),
]
WeightsFlag = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The weights of a pretrained name, in place of a download.")
]


def thresholds(flags: list[str] | None) -> Threshold:
    return by_class(flags, "--threshold") if flags else None
