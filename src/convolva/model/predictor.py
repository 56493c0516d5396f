"""A model in use. With a warm cache, nothing here imports PyTorch."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from convolva import nets, tasks
from convolva.data.images import page_of, read_image
from convolva.data.sources import MAX_PIXELS, Frame, ImageSource, Page, UnreadableImage, Video
from convolva.data.tiles import Scene
from convolva.errors import InputError
from convolva.host.atomic import writable
from convolva.inference.backend import Backend, Forward
from convolva.inference.batches import batch_size, decoded, in_batches
from convolva.inference.devices import choose_backend
from convolva.inference.explain import Explainer, overlay
from convolva.inference.familiarity import Familiarity
from convolva.inference.tiles import predict_tiles
from convolva.model import folder
from convolva.model.inputs import named_inputs, require_every, with_frames
from convolva.tasks.config import Config
from convolva.tasks.decoder import Answer, Failure, Predictions, Result
from convolva.tasks.options import ignored
from convolva.tasks.thresholds import Threshold

if TYPE_CHECKING:
    from torch import nn

    from convolva.data.records import Sample
    from convolva.data.resize import Placement
    from convolva.data.store import Store
    from convolva.inference.scoring import Scored
    from convolva.model.evaluating import Subject
    from convolva.tasks.evaluation import Evaluation
    from convolva.tasks.network import TaskNetwork

SMALLEST_TILE, LARGEST_TILE = 32, 4096  # pixels a side
_JUDGED_TILES = 3  # each way
_BATCH_PIXELS = 4_000_000  # of a video's frames, which wait in memory at their own size


@dataclass(frozen=True, slots=True, eq=False)
class _Loaded:
    name: str
    pixels: np.ndarray
    placement: Placement
    source: ImageSource | None = None
    rescaled: float | None = None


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
        identity = _digest(record.file.read_bytes()) if record.file else repr(record)
    except OSError as error:
        raise InputError(f"{weights}: {error.strerror}. Give the path of a weights file.") from error
    return Model(config, lambda: tasks.named(config.task).learner.build(config, record), identity, backend)


class Model:
    """What `train` and `load` return. Several threads may use one at once."""

    def __init__(
        self,
        config: Config,
        build: Callable[[], TaskNetwork],
        identity: str,
        backend: Backend,
        path: Path | None = None,
    ) -> None:
        """`identity` names the weights of the network that `build` makes. `path` is the model's folder, if any."""
        self.config, self.identity, self.backend, self.path = config, identity, backend, path
        self.familiarity: Familiarity | None = None  # without which its answers do not say `unfamiliar`
        self.decoder = tasks.named(config.task).decoder(config)
        self._build = build
        self._key = _digest(repr((identity, config.task, config.network, config.names, config.settings)).encode())
        self._forward: Forward | None = None
        self._lock = threading.Lock()
        self._original: Model | None = None  # that `in_tiles` made this one from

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

        return cls(config, build, _digest(weights), backend, path)

    def __repr__(self) -> str:
        return f"<Model: {self.config.task}, {self.config.network}, {len(self.config.names)} names>"

    @property
    def title(self) -> str:
        return self.path.resolve().name if self.path else self.config.network

    @cached_property
    def module(self) -> TaskNetwork:
        """A plain `torch.nn.Module` in eval mode, from normalised images to raw maps: a copy, yours to change."""
        return self.build()

    def build(self) -> TaskNetwork:
        """`module`, made anew."""
        return self._build().eval()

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
    ) -> list[Any]:
        """A typed result for each image, in order: a `Failure` for one that cannot be read.

            for result in model.predict(["a.jpg", "more/", pil_image, rgb_array]):
                print(result.image, result.label)

        A folder stands for the images below it, sorted by path, a TIFF stack for its pages, and a video for one frame
        in `every`. With `track`, each object of a video has an `id`.
        """
        return list(self.stream(images, threshold, every=every, track=track))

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

    def answers(
        self, inputs: Iterable[tuple[str, ImageSource | Video]], threshold: Threshold, every: int, track: bool
    ) -> Iterator[Answer]:
        """`stream`, for inputs that have their names, with folders and stacks taken apart. It gives the images too."""
        self.decoder.at(threshold)  # which refuses a wrong one before any image is read
        require_every(every)
        if track and not self.decoder.has_objects:
            raise InputError(f"--track follows objects, and the task {self.config.task} finds none. Leave it out.")
        self.warm_up()

        def work(batch: list[tuple[str, ImageSource]], threads: int | None) -> Iterable[Answer]:
            return zip(self.answer(batch, threads, threshold), [source for _, source in batch], strict=True)

        size = 1 if self.config.resize.tiled else batch_size(self.config, self.backend)
        answers = chain.from_iterable(in_batches(work, with_frames(inputs, every), size, _room_for))
        if not track:
            return answers
        from convolva.inference.tracking import tracked

        return tracked(answers)

    def answer(
        self,
        batch: Iterable[tuple[str, ImageSource]],
        threads: int | None = None,
        threshold: Threshold = None,
        max_pixels: int = MAX_PIXELS,
    ) -> list[Result]:
        """`predict`, for one batch of named images, on the caller's thread."""
        if self.config.resize.tiled:
            return [self._tiled_result(name, source, threads, threshold, max_pixels) for name, source in batch]
        loaded = [self._load(name, source, max_pixels) for name, source in batch]
        readable = [one for one in loaded if isinstance(one, _Loaded)]
        results = iter(self._results(readable, threads, threshold) if readable else [])
        return [one if isinstance(one, Failure) else next(results) for one in loaded]

    def example(self) -> Result:
        """The answer for a blank input, which shows the type of this model's results."""
        resize = self.config.resize
        blank = _Loaded("", np.zeros(resize.shape, np.uint8), resize.place(resize.width, resize.height))
        return self._results([blank], None, None)[0]

    def explain(self, image: ImageSource, threads: int | None = None, page: int = 0) -> Image.Image:
        """The upright image under a heatmap, brightest where the answer comes from."""
        image = page_of(image, page)
        if self.config.resize.tiled:
            scene = Scene.of(self.config.resize, image)
            heatmap = self.explainer.stitched(scene, threads)
            return overlay(Image.fromarray(read_image(image)), heatmap, scene.layout.placement)
        pixels, placement = self.config.resize.load(image)
        return overlay(Image.fromarray(read_image(image)), self.explainer.heatmaps(pixels[None], threads)[0], placement)

    @cached_property
    def explainer(self) -> Explainer:
        def prepare(early: nn.Module) -> Forward:
            return self.backend.forward(lambda: early, self.config, f"{self._key} early stages")

        return Explainer(self.decoder, self.maps, self.build, prepare)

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

    def maps(self, pixels: np.ndarray, threads: int | None = None) -> list[np.ndarray]:
        """The network's raw output for images that `config.resize` has loaded, stacked."""
        return self.warm_up()(pixels, threads)[:-1]

    def features(self, pixels: np.ndarray, threads: int | None = None) -> np.ndarray:
        """For the same, the vectors by which an image is familiar or not."""
        return self.warm_up()(pixels, threads)[-1]

    def warm_up(self) -> Forward:
        """Compile the network, or fetch it from the cache, now and not at the first image.

        It gives the raw maps, and then the features.
        """

        def build() -> nn.Module:
            from convolva.tasks.network import WithFeatures

            return WithFeatures(self.build())

        with self._lock:
            if self._forward is None:
                self._forward = self.backend.forward(build, self.config, f"{self._key} with features")
            return self._forward

    def evaluate(
        self,
        data: str | os.PathLike[str],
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

    def score(self, store: Store, indices: np.ndarray, split: str, threshold: Threshold = None) -> Scored:
        """`evaluate`, for images that are decoded already."""
        from convolva.inference.scoring import Scored

        config, size = self.config.at(threshold), batch_size(self.config, self.backend)
        flags: list[bool | None] = []

        def maps() -> Iterator[list[np.ndarray]]:
            for raw, unfamiliar in in_batches(
                lambda some, threads: self._run(store.take(some), threads), indices, size
            ):
                flags.extend(unfamiliar)
                yield raw

        def one_by_one() -> Iterator[Predictions]:
            def work(some: list[Sample], threads: int | None) -> tuple[Predictions, bool | None]:
                return self._tiled(some[0].name, Scene.of(config.resize, some[0].image), threads, threshold)

            for predictions, unfamiliar in in_batches(work, store.samples_at(indices), 1):
                flags.append(unfamiliar)
                yield predictions

        batches = one_by_one() if config.resize.tiled else decoded(config, store, indices, maps())
        scored = Scored.of(config, store, indices, batches, split)
        count = flags.count(True)
        return scored.noting(f"Images that are unfamiliar, unlike the training images: {count:,}.") if count else scored

    def _run(self, pixels: np.ndarray, threads: int | None) -> tuple[list[np.ndarray], list[bool | None]]:
        """The raw maps, and whether each image is unfamiliar."""
        *maps, features = self.warm_up()(pixels, threads)
        if not self.familiarity or self.config.shape != self._as_trained.config.shape:
            return maps, [None] * len(pixels)
        return maps, self.familiarity.outputs(np, pixels, features)["unfamiliar"].tolist()

    @property
    def _as_trained(self) -> Model:
        """With the input that `familiarity` was fitted to."""
        return self._original or self

    def _tiled(
        self, name: str, scene: Scene, threads: int | None, threshold: Threshold
    ) -> tuple[Predictions, bool | None]:
        """An image is unfamiliar if most of its tiles are."""
        flags: list[bool | None] = []

        def forward(pixels: np.ndarray, threads: int | None) -> list[np.ndarray]:
            maps, unfamiliar = self._run(pixels, threads)
            flags.extend(unfamiliar)
            return maps

        size = batch_size(self.config, self.backend)
        predictions = predict_tiles(self.decoder.at(threshold), name, scene, forward, size, threads)
        if self.familiarity and None in flags:  # tiles of the user's size cannot tell, so a few of its own do
            trained = self._as_trained
            _, flags = trained._run(scene.samples(trained.config.shape[1:], _JUDGED_TILES), threads)
        return predictions, None if None in flags else 2 * flags.count(True) > len(flags)

    def _tiled_result(
        self, name: str, source: ImageSource, threads: int | None, threshold: Threshold, max_pixels: int
    ) -> Result:
        try:
            scene = Scene.of(self.config.resize, source, max_pixels)
        except UnreadableImage as error:
            return Failure(name, error.reason, **_place_of(source))
        predictions, unfamiliar = self._tiled(name, scene, threads, threshold)
        return replace(predictions.result(0), rescaled=scene.rescaled, unfamiliar=unfamiliar, **_place_of(source))

    def _load(self, name: str, source: ImageSource, max_pixels: int) -> _Loaded | Failure:
        resize = self.config.resize
        try:
            image = resize.decode(source, max_pixels)
        except UnreadableImage as error:
            return Failure(name, error.reason, **_place_of(source))
        return _Loaded(name, *resize.fitted(image), source, image.rescaled)

    def _results(self, images: list[_Loaded], threads: int | None, threshold: Threshold) -> list[Result]:
        maps, flags = self._run(np.stack([one.pixels for one in images]), threads)
        predictions = self.decoder.predictions([one.name for one in images], maps, [one.placement for one in images])
        return [
            replace(result, rescaled=one.rescaled, unfamiliar=unfamiliar, **_place_of(one.source))
            for one, result, unfamiliar in zip(images, predictions.results(threshold), flags, strict=True)
        ]


def _place_of(source: ImageSource | None) -> dict[str, Any]:
    """The fields of a result that say where in its file an image is."""
    if isinstance(source, Frame):
        return {"frame": source.number, "time": source.time}
    return {"page": source.number} if isinstance(source, Page) else {}


def _room_for(named: tuple[str, ImageSource]) -> int:
    _, source = named
    return 1 + _BATCH_PIXELS // (1 + (source.width * source.height if isinstance(source, Frame) else 0))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
