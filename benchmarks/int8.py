"""OpenVINO's calibrated int8 beside `freeze`. Each cell is a time, and the share of float32's top answers that change.

python benchmarks/int8.py FOLDER_OF_PHOTOS [NAME...] [--batches 1 32] [--calibration 300] [--tested 200]

It needs NNCF. The photos that calibrate are not among those tested, and the networks have their pretrained weights.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from peers import engines
from processes import TUNED_MALLOC
from side_by_side import heading, race, restart_with, row
from subjects import PRETRAINED, images, trained

import convolva


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("networks", nargs="*", default=list(PRETRAINED))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--calibration", type=int, default=300, help="photos; this is NNCF's own default")
    parser.add_argument("--tested", type=int, default=200, help="photos")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--conversions", type=Path, default=Path(tempfile.gettempdir()) / "convolva-benchmarks")
    return parser.parse_args()


def answers(engine, photos):
    """Each engine is bound to the memory of its input, so the photos take turns there."""
    call = engine(x := photos[:1].clone())
    return torch.stack([(x.copy_(photo), call().argmax())[1] for photo in photos])


@torch.no_grad()
def main():
    options = parse()
    restart_with(TUNED_MALLOC)
    options.conversions.mkdir(exist_ok=True)
    photos = images(options.photos, options.calibration + options.tested, 224, 224)
    photos = photos[torch.randperm(len(photos), generator=torch.Generator().manual_seed(0))]
    calibration, tested = photos.split([options.calibration, options.tested])
    heading("Network", "Batch size", "Convolva", "OpenVINO", "OpenVINO int8")
    for name in options.networks:
        network, stem = trained(name), options.conversions / f"{name}_224"
        contenders = {
            "Convolva": partial(partial, convolva.freeze(network, tested[:1])),
            "OpenVINO": partial(engines.openvino, network, stem=stem, reduced=True),
            "OpenVINO int8": partial(engines.openvino_int8, network, stem=stem, calibration=calibration),
        }
        exact = answers(partial(partial, network), tested)
        changed = {who: (answers(engine, tested) != exact).float().mean() for who, engine in contenders.items()}
        for batch in options.batches:
            ms = race({who: engine(photos[:batch]) for who, engine in contenders.items()}, options.rounds)
            row(name, batch, *(f"{ms[who]:.{2 if ms[who] < 100 else 0}f} ms, {changed[who]:.1%}" for who in ms))


if __name__ == "__main__":
    main()
