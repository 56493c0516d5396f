"""`convolva serve`."""

from typing import Annotated, Any

import typer

from convolva.cli.options import DeviceFlag, ModelName, PrecisionFlag, ThresholdFlag, TileFlag, WeightsFlag, thresholds


def _limit(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, min=1, help=text)


def serve(
    model: ModelName,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="0.0.0.0 lets other computers in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free one.")] = 8000,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name that a proxy on this computer passes on.")
    ] = None,
    max_megabytes: Annotated[int, _limit("MB", "The largest upload.")] = 100,
    max_megapixels: Annotated[int, _limit("MP", "The largest image.")] = 120,
    max_memory: Annotated[int, _limit("MB", "The memory that decoding one image may take.")] = 600,
    max_queue: Annotated[int, _limit("N", "Requests at once, beyond which they are refused.")] = 256,
    threshold: ThresholdFlag = None,
    tile: TileFlag = None,
    precision: PrecisionFlag = "fast",
    device: DeviceFlag = "cpu",
    weights: WeightsFlag = None,
) -> None:
    """Serve a model over HTTP: POST an image to /predict, or drop one on the page at /."""
    from convolva.model import load
    from convolva.serve import Limits, run

    loaded = load(model, precision=precision, device=device, weights=weights, tile=tile)
    limits = Limits(max_megabytes, max_megapixels, max_queue, memory=max_memory)
    run(loaded, host, port, limits, thresholds(threshold), allow_host or ())
