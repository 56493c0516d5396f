"""A network that is compiled for a backend, and answers a batch at a time. With a warm cache, no PyTorch here."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image

from convolva import tasks
from convolva.data.images import page_of, read_image
from convolva.data.sources import Frame, ImageSource, Page, UnreadableImage, Video
from convolva.data.tiles import Scene
from convolva.errors import InputError
from convolva.inference.backend import Backend, Forward
from convolva.inference.batches import batch_size, decoded, in_batches
from convolva.inference.explain import Explainer, overlay
from convolva.inference.familiarity import Familiarity
from convolva.inference.tiles import predict_tiles
from convolva.model.inputs import require_every, with_frames
from convolva.tasks.config import Config
from convolva.tasks.decoder import Answer, Failure, Predictions, Result
from convolva.tasks.thresholds import Threshold

if TYPE_CHECKING:
    from torch import nn

    from convolva.data.records import Sample
    from convolva.data.resize import Placement
    from convolva.data.store import Store
    from convolva.inference.scoring import Scored
    from convolva.tasks.network import TaskNetwork

Embedded = tuple[Result, np.ndarray | None]  # a result and its image's feature vector, which a `Failure` lacks

_JUDGED_TILES = 3  # each way
_BATCH_PIXELS = 4_000_000  # of a video's frames, which wait in memory at their own size


@dataclass(frozen=True, slots=True, eq=False)
class _Loaded:
    name: str
    pixels: np.ndarray
    placement: Placement
    source: ImageSource | None = None
    rescaled: float | None = None


class CompiledModel:
    """The part of a `Model` that runs its network."""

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
        self._key = digest(repr((identity, config.task, config.network, config.names, config.settings)).encode())
        self._forward: Forward | None = None
        self._lock = threading.Lock()
        self._original: Self | None = None  # that `in_tiles` made this one from

    @property
    def title(self) -> str:
        return self.path.resolve().name if self.path else self.config.network

    def build(self) -> TaskNetwork:
        """A plain `torch.nn.Module` in eval mode, made anew."""
        return self._build().eval()

    def answers(
        self,
        inputs: Iterable[tuple[str, ImageSource | Video]],
        threshold: Threshold = None,
        every: int = 1,
        track: bool = False,
        on_features: Callable[[Result, np.ndarray], object] | None = None,
    ) -> Iterator[Answer]:
        """`stream`, for inputs that have their names, with folders and stacks taken apart. It gives the images too.

        `on_features` is given the feature vector of each image that can be read, in order.
        """
        self.decoder.at(threshold)  # which refuses a wrong one before any image is read
        require_every(every)
        if track and not self.decoder.has_objects:
            raise InputError(f"--track follows objects, and the task {self.config.task} finds none. Leave it out.")
        self.warm_up()

        def work(batch: list[tuple[str, ImageSource]], threads: int | None) -> Iterable[tuple[Embedded, ImageSource]]:
            return zip(self._embedded(batch, threads, threshold), [source for _, source in batch], strict=True)

        def answered(embedded: Embedded, source: ImageSource) -> Answer:
            result, features = embedded
            if on_features and features is not None:
                on_features(result, features)
            return result, source

        size = 1 if self.config.resize.tiled else batch_size(self.config, self.backend)
        answers = starmap(answered, chain.from_iterable(in_batches(work, with_frames(inputs, every), size, _room_for)))
        if not track:
            return answers
        from convolva.inference.tracking import tracked

        return tracked(answers)

    def answer(
        self,
        batch: Iterable[tuple[str, ImageSource]],
        threads: int | None = None,
        threshold: Threshold = None,
    ) -> list[Result]:
        """`predict`, for one batch of named images, on the caller's thread."""
        return [result for result, _ in self._embedded(batch, threads, threshold)]

    def example(self) -> Result:
        """The answer for a blank input, which shows the type of this model's results."""
        resize = self.config.resize
        blank = _Loaded("", np.zeros(resize.shape, np.uint8), resize.place(resize.width, resize.height))
        return self._results([blank], None, None)[0][0]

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

    def maps(self, pixels: np.ndarray, threads: int | None = None) -> list[np.ndarray]:
        """The network's raw output for images that `config.resize` has loaded, stacked."""
        return self.warm_up()(pixels, threads)[:-1]

    def features(self, pixels: np.ndarray, threads: int | None = None) -> np.ndarray:
        """For the same, the vectors by which an image is familiar or not."""
        return self.warm_up()(pixels, threads)[-1]

    def stacked(self, vectors: Sequence[np.ndarray]) -> np.ndarray:
        """Feature vectors as a matrix, which has its width even if there are none."""
        if vectors:
            return np.array(vectors, np.float32)
        return self.features(np.zeros((1, *self.config.resize.shape), np.uint8))[:0]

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

    def score(self, store: Store, indices: np.ndarray, split: str, threshold: Threshold = None) -> Scored:
        """`evaluate`, for images that are decoded already."""
        from convolva.inference.scoring import Scored

        config, size = self.config.at(threshold), batch_size(self.config, self.backend)
        flags: list[bool | None] = []

        def maps() -> Iterator[list[np.ndarray]]:
            for raw, _, unfamiliar in in_batches(
                lambda some, threads: self._run(store.take(some), threads), indices, size
            ):
                flags.extend(unfamiliar)
                yield raw

        def one_by_one() -> Iterator[Predictions]:
            def work(some: list[Sample], threads: int | None) -> tuple[Predictions, np.ndarray, bool | None]:
                return self._tiled(some[0].name, Scene.of(config.resize, some[0].image), threads, threshold)

            for predictions, _, unfamiliar in in_batches(work, store.samples_at(indices), 1):
                flags.append(unfamiliar)
                yield predictions

        batches = one_by_one() if config.resize.tiled else decoded(config, store, indices, maps())
        scored = Scored.of(config, store, indices, batches, split)
        count = flags.count(True)
        return scored.noting(f"Images that are unfamiliar, unlike the training images: {count:,}.") if count else scored

    def _embedded(
        self,
        batch: Iterable[tuple[str, ImageSource]],
        threads: int | None,
        threshold: Threshold,
    ) -> list[Embedded]:
        if self.config.resize.tiled:
            return [self._tiled_result(name, source, threads, threshold) for name, source in batch]
        loaded = [self._load(name, source) for name, source in batch]
        readable = [one for one in loaded if isinstance(one, _Loaded)]
        results = iter(self._results(readable, threads, threshold) if readable else [])
        return [(one, None) if isinstance(one, Failure) else next(results) for one in loaded]

    def _run(self, pixels: np.ndarray, threads: int | None) -> tuple[list[np.ndarray], np.ndarray, list[bool | None]]:
        """The raw maps, the feature vectors, and whether each image is unfamiliar."""
        *maps, features = self.warm_up()(pixels, threads)
        if not self.familiarity or self.config.shape != self._as_trained.config.shape:
            return maps, features, [None] * len(pixels)
        return maps, features, self.familiarity.outputs(np, pixels, features)["unfamiliar"].tolist()

    @property
    def _as_trained(self) -> Self:
        """With the input that `familiarity` was fitted to."""
        return self._original or self

    def _tiled(
        self, name: str, scene: Scene, threads: int | None, threshold: Threshold
    ) -> tuple[Predictions, np.ndarray, bool | None]:
        """An image has the mean of its tiles' feature vectors, and is unfamiliar if most of them are."""
        vectors, flags = list[np.ndarray](), list[bool | None]()

        def forward(pixels: np.ndarray, threads: int | None) -> list[np.ndarray]:
            maps, features, unfamiliar = self._run(pixels, threads)
            vectors.extend(features)
            flags.extend(unfamiliar)
            return maps

        size = batch_size(self.config, self.backend)
        predictions = predict_tiles(self.decoder.at(threshold), name, scene, forward, size, threads)
        if self.familiarity and None in flags:  # tiles of the user's size cannot tell, so a few of its own do
            trained = self._as_trained
            *_, flags = trained._run(scene.samples(trained.config.shape[1:], _JUDGED_TILES), threads)
        return predictions, np.mean(vectors, 0), None if None in flags else 2 * flags.count(True) > len(flags)

    def _tiled_result(self, name: str, source: ImageSource, threads: int | None, threshold: Threshold) -> Embedded:
        try:
            scene = Scene.of(self.config.resize, source)
        except UnreadableImage as error:
            return Failure(name, error.reason, **_place_of(source)), None
        predictions, features, unfamiliar = self._tiled(name, scene, threads, threshold)
        result = replace(predictions.result(0), rescaled=scene.rescaled, unfamiliar=unfamiliar, **_place_of(source))
        return result, features

    def _load(self, name: str, source: ImageSource) -> _Loaded | Failure:
        resize = self.config.resize
        try:
            image = resize.decode(source)
        except UnreadableImage as error:
            return Failure(name, error.reason, **_place_of(source))
        return _Loaded(name, *resize.fitted(image), source, image.rescaled)

    def _results(self, images: list[_Loaded], threads: int | None, threshold: Threshold) -> list[Embedded]:
        maps, features, flags = self._run(np.stack([one.pixels for one in images]), threads)
        predictions = self.decoder.predictions([one.name for one in images], maps, [one.placement for one in images])
        return [
            (replace(result, rescaled=one.rescaled, unfamiliar=flag, **_place_of(one.source)), vector)
            for one, result, vector, flag in zip(images, predictions.results(threshold), features, flags, strict=True)
        ]


def _place_of(source: ImageSource | None) -> dict[str, Any]:
    """The fields of a result that say where in its file an image is."""
    if isinstance(source, Frame):
        return {"frame": source.number, "time": source.time}
    return {"page": source.number} if isinstance(source, Page) else {}


def _room_for(named: tuple[str, ImageSource]) -> int:
    _, source = named
    return 1 + _BATCH_PIXELS // (1 + (source.width * source.height if isinstance(source, Frame) else 0))


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
