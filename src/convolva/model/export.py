"""A model as one ONNX file, from resized images to calibrated predictions, checked against ONNX Runtime."""

from __future__ import annotations

import json
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import torch
from onnxscript import optimizer
from torch import Tensor, nn

from convolva.engine.activations import require_forward
from convolva.host.atomic import write_together
from convolva.inference.backend import float_maps
from convolva.tasks.network import TaskNetwork, WithFeatures

if TYPE_CHECKING:
    from convolva.inference.familiarity import Familiarity
    from convolva.tasks.config import Config
    from convolva.tasks.decoder import Array, Decoder

INPUT = "images"
OPSET = 18
TOLERANCE = 1e-3  # of the largest value in an array
BATCH = 7  # images, which the check runs together and then one by one

_INPUT_MEANING = "Images as the metadata's `resize` describes them: uint8, batch x height x width x channels."
_TO_ORIGINAL = (
    "The input's top-left corner is (0, 0). If the image fills w x h pixels of it from (left, top), then in the "
    "upright original x = (x - left) * width / w and y = (y - top) * height / h, each clipped to the image."
)


class Pipeline(nn.Module):
    """Normalisation, the network and the decoder. It gives the arrays of `meanings`, and then the network's outputs."""

    def __init__(self, network: TaskNetwork, decoder: Decoder[Any], familiarity: Familiarity | None) -> None:
        super().__init__()
        self.network = WithFeatures(network) if familiarity else network
        self.decoder, self.familiarity = decoder, familiarity
        self.meanings = {**decoder.meanings, **(familiarity.meanings if familiarity else {})}
        self.scale = nn.Buffer(torch.from_numpy(decoder.config.scale)[:, None, None])
        self.shift = nn.Buffer(torch.from_numpy(decoder.config.shift)[:, None, None])

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps = self.maps(images)
        return *self.answers(torch, images, maps), *maps

    def answers(self, xp: ModuleType, images: Array, maps: Sequence[Array]) -> list[Array]:
        if self.familiarity:
            arrays = self.decoder.outputs(xp, maps[:-1]) | self.familiarity.outputs(xp, images, maps[-1])
        else:
            arrays = self.decoder.outputs(xp, maps)
        return [arrays[name] for name in self.meanings]

    def maps(self, images: Tensor) -> list[Tensor]:
        return float_maps(self.network(images.permute(0, 3, 1, 2).float() * self.scale + self.shift))


def export(network: TaskNetwork, decoder: Decoder[Any], path: Path, familiarity: Familiarity | None = None) -> float:
    """Returns the largest relative difference that the check found. Nothing is written unless it passes."""
    pipeline = Pipeline(network, decoder, familiarity).eval()
    names = list(pipeline.meanings)
    require_forward(network, decoder.config.shape, BATCH)
    images = _patterns(decoder.config)
    example = torch.from_numpy(images[:2])
    pipeline(example)  # the exporter knows torchvision's NMS only if something has imported it by now
    with _quietly():
        program = torch.onnx.export(
            pipeline,
            (example,),
            input_names=[INPUT],
            output_names=names,
            dynamic_shapes=[{0: "batch"}],
            opset_version=OPSET,
            external_data=False,
            optimize=False,  # its rewrites take `x + 1e-9` for `x`, which turns a decoder's guarded 0 / 0 into NaN
            verbose=False,
        )
        assert program is not None
        optimizer.fold_constants(program.model)
        optimizer.remove_unused_nodes(program.model)
    proto = program.model_proto
    difference = _check(proto.SerializeToString(), pipeline, images)
    del proto.graph.output[len(names) :]  # the raw maps were there for the check
    _describe(proto, decoder.config, pipeline.meanings, decoder.steps())
    write_together({path: proto.SerializeToString()})
    return difference


def _check(content: bytes, pipeline: Pipeline, images: np.ndarray) -> float:
    """The network against PyTorch, and then the decoder against NumPy on those same maps.

    End to end, a rounding in the network could swap two boxes or cells that all but tie, and look like a fault.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        expected = [one.numpy() for one in pipeline.maps(torch.from_numpy(images))]
    of_network: list[float] = []
    of_decoder: list[float] = []
    for rows in [slice(BATCH), *(slice(row, row + 1) for row in range(BATCH))]:
        outputs = session.run(None, {INPUT: images[rows]})
        answers, maps = outputs[: len(pipeline.meanings)], outputs[len(pipeline.meanings) :]
        of_network += _differences(maps, [one[rows] for one in expected])
        of_decoder += _differences(answers, pipeline.answers(np, images[rows], maps))
    # The last bit of a sigmoid can break a tie too, so one image may differ. A fault of a batch size shows in more.
    by_image = np.reshape(of_decoder, (2, BATCH)).max(0)
    worst = float(np.max([*of_network, *np.sort(by_image)[:-1]]))
    if not worst <= TOLERANCE:
        raise RuntimeError(f"ONNX Runtime's outputs differ from the model's by {worst:.2g}, so nothing was exported.")
    return worst


def _differences(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> list[float]:
    """For each image, the largest in any of the arrays."""
    if any(theirs.shape != ours.shape for theirs, ours in zip(found, expected, strict=True)):
        return [np.inf] * len(expected[0])
    shares = [
        abs(ours.astype(float) - theirs).reshape(len(ours), -1).max(1) / max(abs(ours).max(), 1)
        for theirs, ours in zip(found, expected, strict=True)
    ]
    return np.max(shares, 0).tolist()


def _patterns(config: Config) -> np.ndarray:
    """Grainy patches of several sizes, which give a network something to find."""
    rng, (height, width, channels) = np.random.default_rng(0), config.resize.shape
    images = rng.integers(32, size=(BATCH, height, width, channels), dtype=np.uint8)
    for cells, image in enumerate(images, 3):
        colours = (224 * rng.random((cells, cells, channels)) ** 2).astype(np.uint8)
        image += colours[np.arange(height) * cells // height][:, np.arange(width) * cells // width]
    return images


def _describe(proto: onnx.ModelProto, config: Config, meanings: Mapping[str, str], steps: Sequence[str]) -> None:
    """Everything that it takes to use the file, and nothing of the computer that made it."""
    graph = proto.graph
    for part in [graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer]:
        del part.metadata_props[:]  # the exporter's stack traces hold paths
    for value, meaning in zip([*graph.input, *graph.output], [_INPUT_MEANING, *meanings.values()], strict=True):
        value.doc_string = meaning
    fields: Mapping[str, Any] = {
        "task": config.task,
        "names": config.names,
        "threshold": config.threshold,
        "thresholds": config.thresholds,
        "resize": config.resize.describe(),
        "outputs": meanings,
        **({"steps": steps, "calibration": config.calibration} if steps else {}),
        "coordinates": _TO_ORIGINAL,
        "settings": config.settings,
        "pretrained": config.pretrained,
    }
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in fields.items()})
    proto.producer_name, proto.producer_version = "convolva", version("convolva")


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's warnings are about its own workings, and the check says whether it worked."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
