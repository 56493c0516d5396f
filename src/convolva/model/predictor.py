"""A model in use. With a warm cache, nothing here imports PyTorch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from convolva import nets, tasks
from convolva.data.records import some_of
from convolva.data.sources import ImageSource
from convolva.errors import InputError
from convolva.host.atomic import writable
from convolva.inference.backend import Backend
from convolva.inference.devices import choose_backend
from convolva.model import folder
from convolva.model.compiled import CompiledModel, digest
from convolva.model.inputs import listed_inputs, named_inputs
from convolva.model.results import Results
from convolva.model.writing import Files, Job
from convolva.tasks.config import Config
from convolva.tasks.decoder import Failure
from convolva.tasks.options import ignored
from convolva.tasks.thresholds import Threshold

if TYPE_CHECKING:
    from convolva.data.formats.data_frames import Data
    from convolva.model.evaluating import Subject
    from convolva.tasks.evaluation import Evaluation
    from convolva.tasks.network import TaskNetwork

SMALLEST_TILE, LARGEST_TILE = 32, 4096  # pixels a side
_NAMES_SHOWN = 30


def load(
    model: str | os.PathLike[str],
    *,
    precision: str = "fast",
    device: str = "cpu",
    weights: str | os.PathLike[str] | None = None,
    tile: int | None = None,
) -> Model:
    """Open a folder that `train` wrote, or a pretrained network by its name.

        convolva.load("resnet18").predict("cat.jpg")[0].label

    `weights` is a file to use for a pretrained network, in place of a download. For `tile`, see `Model.in_tiles`.
    """
    if tile is not None:
        return load(model, precision=precision, device=device, weights=weights).in_tiles(tile)
    backend, path = choose_backend(device, precision), Path(model).expanduser()
    if path.is_dir() or not isinstance(model, str):
        if weights:
            raise InputError(f"{path} has weights of its own. --weights goes with a pretrained name, such as resnet18.")
        with ThreadPoolExecutor(1) as pool:  # reading and hashing the weights need no GIL, and importing does
            reading = pool.submit(lambda: Model.from_weights(*folder.read(path), backend, path))
            import_module("convolva.engine")
        loaded = reading.result()
        loaded.familiarity = folder.read_familiarity(path, loaded.identity)
        return loaded
    from convolva.tasks.classify.imagenet import pretrained_config

    try:
        config = pretrained_config(model)
    except InputError as error:
        raise InputError(f"{model} is not a folder that `train` wrote, nor a pretrained network. {error}") from error
    record = nets.weights_for(model, weights or None)
    try:
        identity = digest(record.file.read_bytes()) if record.file else repr(record)
    except OSError as error:
        raise InputError(f"{weights}: {error.strerror}. Give the path of a weights file.") from error
    return Model(config, lambda: tasks.named(config.task).learner.build(config, record), identity, backend)


class Model(CompiledModel):
    """What `train` and `load` return. Several threads may use one at once."""

    @classmethod
    def from_weights(cls, config: Config, weights: bytes, backend: Backend, path: Path) -> Model:
        """`weights` is the content of a safetensors file."""

        def build() -> TaskNetwork:
            from convolva.model.weights import verified

            # Damaged weights have another digest than any that are cached, so they always come here.
            file, cure = path / folder.WEIGHTS, "Copy the model again, or train it again."
            try:
                tensors = verified(weights)
            except ValueError as error:
                raise InputError(f"{file} is damaged: {error}. {cure}") from error
            network = tasks.named(config.task).learner.outline(config)
            try:
                network.load_state_dict(tensors, assign=True)
            except RuntimeError as error:
                raise InputError(f"{file} does not belong with its {folder.CONFIG}. {cure}") from error
            return network

        return cls(config, build, digest(weights), backend, path)

    def __repr__(self) -> str:
        return f"<Model: {self.config.task}, {self.config.network}, {len(self.config.names)} names>"

    def _repr_html_(self) -> str:
        from convolva.tasks import notebook

        config, resize = self.config, self.config.resize
        facts = {
            "Network": config.network,
            "Input": f"{resize.width} \N{MULTIPLICATION SIGN} {resize.height} pixels" + ", in tiles" * resize.tiled,
            "Classes": self.decoder.has_classes and some_of(self.decoder.classes, _NAMES_SHOWN),
            "Keypoints": self.decoder.keypoints and some_of(self.decoder.keypoints, _NAMES_SHOWN),
            "Folder": self.path,
        }
        rows = [(name, str(fact)) for name, fact in facts.items() if fact]
        heading = notebook.heading(self.title, tasks.named(config.task).title)
        return notebook.html(heading, notebook.table((), rows, "left"))

    @cached_property
    def module(self) -> TaskNetwork:
        """A plain `torch.nn.Module` in eval mode, from normalised images to raw maps: a copy, yours to change."""
        return self.build()

    def in_tiles(self, side: int) -> Model:
        """This model, seeing images in tiles of about `side` pixels of the original, or with 0 each image whole.

        Tiles are at the scale that it was trained at, so their size changes its memory and time more than its answers.
        """
        if not self.decoder.can_tile:
            raise InputError(f"--tile does not apply to the task {self.config.task}, which answers for a whole image.")
        if not isinstance(side, int) or (side and side < SMALLEST_TILE):
            raise InputError(f"--tile must be {SMALLEST_TILE} pixels or more, or 0 for whole images, not {side!r}.")
        trained = self._as_trained
        if max((resize := trained.config.resize.with_tile(side)).shape) > LARGEST_TILE:
            raise InputError(f"--tile {side} would be over {LARGEST_TILE:,} pixels at this model's scale. Give less.")
        model = Model(replace(self.config, resize=resize), self._build, self.identity, self.backend, self.path)
        model.familiarity, model._original = self.familiarity, trained
        return trained if resize == trained.config.resize else model

    def predict(
        self,
        images: ImageSource | Iterable[ImageSource],
        threshold: Threshold = None,
        *,
        every: int = 1,
        track: bool = False,
        **files: str | os.PathLike[str] | None,
    ) -> list[Any]:
        """A typed result for each image, in order: a `Failure` for one that cannot be read.

            for result in model.predict(["a.jpg", "more/", pil_image, rgb_array]):
                print(result.image, result.label)

        A folder stands for the images below it, sorted by path, a TIFF stack for its pages, and a video for one frame
        in `every`. With `track`, each object of a video has an `id`.

        The other keywords write files, as the flags of `convolva predict` do:

            model.predict("new/", sort="sorted/", labels="to-correct/", format="csv")
        """
        if (wanted := Files.of(**files)) == Files():
            return Results(self.answers(named_inputs(images), threshold, every, track), self.config.names)
        with Job(self, listed_inputs(images), wanted, every, track).answers(threshold) as answers:
            return Results(answers, self.config.names)

    def stream(
        self,
        images: ImageSource | Iterable[ImageSource],
        threshold: Threshold = None,
        *,
        every: int = 1,
        track: bool = False,
    ) -> Iterator[Any]:
        """`predict`, giving each result when it is ready, in memory that does not grow with their number."""
        return (result for result, _ in self.answers(named_inputs(images), threshold, every, track))

    def embed(self, images: ImageSource | Iterable[ImageSource], *, every: int = 1) -> np.ndarray:
        """A feature vector for each result that `predict` would give, as float32 (images, features).

            first, second = model.embed(["a.jpg", "b.jpg"])

        An image that cannot be read raises, since leaving it out would shift the rows.
        """
        vectors: list[np.ndarray] = []
        for result, _ in self.answers(
            named_inputs(images), every=every, on_features=lambda _, row: vectors.append(row)
        ):
            if isinstance(result, Failure):
                raise InputError(f"{result.image}: {result.error}")
        return self.stacked(vectors)

    def export(self, path: str | os.PathLike[str], unfamiliar: bool = False) -> float:
        """Write one ONNX file, from resized images to answers. Returns how far ONNX Runtime's numbers lie off.

        `unfamiliar` adds the outputs that say whether an image is unlike the training images.
        """
        if unfamiliar and not self.familiarity:
            raise InputError(
                f"--unfamiliar needs the {folder.FAMILIARITY} that `convolva train` saves with a model's weights, and "
                f"{self.title} has none. A pretrained name and a model of release 0.1.0 lack it. "
                "Train a model, or leave out --unfamiliar."
            )
        if unfamiliar and self._original:
            raise InputError("--unfamiliar holds only for the input that the model was trained on. Leave out the tile.")
        path = writable(path, ".onnx")
        from convolva.model.export import export

        return export(self.build(), self.decoder, path, self.familiarity if unfamiliar else None)

    def evaluate(
        self,
        data: Data,
        split: str | None = None,
        report: str | os.PathLike[str] | None = None,
        label_column: str | None = None,
        threshold: Threshold = None,
        ignore: int | str | Sequence[int | str] | None = None,
    ) -> Evaluation:
        """Score labelled images: the named split, else the test split, else the validation split, else all.

        `report` is an HTML file to write. On the training data, the split `val` is the one that training validated on.
        `ignore` adds values of masks, or classes, to those that training ignored.
        """
        from convolva.model.evaluating import gather_evidence
        from convolva.report.verdict import judged

        page = writable(report, ".html", ".htm") if report else None
        evidence = gather_evidence(self.subject(threshold), data, split, label_column, ignore=ignored(ignore))
        if page:
            from convolva.report.page import write_report

            write_report(page, evidence, self.build())
        return judged(evidence)

    def subject(self, threshold: Threshold = None) -> Subject:
        """What evaluation needs of a model."""
        from convolva.model.evaluating import Subject

        decoder = self.decoder.at(threshold)
        self.warm_up()
        own, score = threshold is None or not decoder.has_thresholds, partial(self.score, threshold=threshold)
        return Subject(self.title, self.path, decoder, score, self._as_trained.config.resize, own)
