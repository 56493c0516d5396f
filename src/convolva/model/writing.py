"""Everything that `predict` writes beside its answers, planned and checked as a whole before the first of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from convolva.data.sources import Page, Video
from convolva.errors import InputError
from convolva.host.atomic import writable
from convolva.model.compiled import CompiledModel
from convolva.model.drawings import drawings, mask_images
from convolva.model.embeddings import Embeddings
from convolva.model.inputs import Listed
from convolva.model.outputs import Output, refuse_clashes
from convolva.tasks.decoder import Answer
from convolva.tasks.dense.measurements import PixelSize
from convolva.tasks.thresholds import Threshold


@dataclass(frozen=True)
class Files:
    """The fields are the flags of `convolva predict`."""

    csv: Path | None = None
    counts: Path | None = None
    draw: Path | None = None
    explain: Path | None = None
    masks: Path | None = None
    labels: Path | None = None
    report: Path | None = None
    sort: Path | None = None
    embeddings: Path | None = None
    format: str | None = None  # of `labels`
    pixel_size: str | None = None  # for `csv`

    def __post_init__(self) -> None:
        if bool(self.labels) != bool(self.format):
            raise InputError("--labels DIR and --format NAME go together, as in --labels to-correct/ --format coco.")

    @classmethod
    def of(cls, **keywords: Any) -> Files:
        """From Python, where a path may be text."""
        if unknown := keywords.keys() - vars(cls()).keys():
            raise InputError(f"predict has no keyword {min(unknown)}. It can write: {', '.join(vars(cls()))}.")
        for name in keywords.keys() - {"format", "pixel_size"}:
            keywords[name] = Path(keywords[name]).expanduser() if keywords[name] else None
        return cls(**keywords)


class Job:
    """One run of `predict` on files. Making it refuses what cannot be done."""

    def __init__(
        self, model: CompiledModel, named: Sequence[tuple[str, Listed]], files: Files, every: int, track: bool
    ) -> None:
        self._model, self._named, self._files, self._every = model, named, files, every
        self._inputs = [source for _, source in named]
        videos = any(isinstance(source, Video) for source in self._inputs)
        for flag, given in {"--track": track, "--every": every != 1, "--report": files.report}.items():
            if given and not videos:
                raise InputError(
                    f"{flag} is for videos, and none was given. Give one, such as clip.mp4, or leave it out."
                )
        self._labels = None
        if files.labels and files.format:
            from convolva.model.labels import label_format

            self._labels = label_format(files.format, files.labels, model)
        self._embeddings = files.embeddings and Embeddings(files.embeddings, model)
        needs_ids = files.report or (self._labels and self._labels.needs_ids)
        self.track = track or bool(videos and model.decoder.has_objects and needs_ids)
        self._outputs = dict(self._planned())
        refuse_clashes(self._outputs)

    @contextmanager
    def answers(self, threshold: Threshold) -> Iterator[Iterable[Answer]]:
        """They are written as they are taken, and the files are finished when the block is left."""
        on_features = self._embeddings.add if self._embeddings else None
        answers: Iterable[Answer] = self._model.answers(self._named, threshold, self._every, self.track, on_features)
        with ExitStack() as stack:
            for output in reversed(self._outputs.values()):  # tables last, since opening one empties it
                answers = stack.enter_context(output.open(answers))
            yield answers

    def _planned(self) -> Iterator[tuple[str, Output]]:
        """Each is imported when it is asked for, so that a plain prediction starts quickly."""
        model, files, inputs, size = self._model, self._files, self._inputs, self._pixel_size()
        kinds, names = set(map(type, inputs)), model.config.names
        places = ["page"] * (Page in kinds) + ["frame", "time"] * (Video in kinds)
        if files.csv:
            from convolva.model.tables import table, table_output

            rows = table(files.csv, model.decoder, places, model.familiarity is not None, size, ids=self.track)
            yield "--csv", table_output(files.csv, "--csv", rows)
        if files.counts:
            from convolva.model.tables import counts_table, table_output

            yield "--counts", table_output(files.counts, "--counts", counts_table(files.counts, names, places))
        if files.draw:
            yield "--draw", drawings(files.draw, inputs, names=names)
        if files.explain and model.explainer:  # a model without heatmaps is refused here
            yield "--explain", drawings(files.explain, inputs, partial(model.explain, threads=1), names)
        if files.masks:
            yield "--masks", mask_images(files.masks, inputs, model.config)
        if self._labels:
            yield "--labels", self._labels.output(inputs, self._every)
        if files.report:
            from convolva.report.video import video_report

            page = writable(files.report, ".html", ".htm")
            yield "--report", Output.by(video_report(page, model.title, model.decoder), [page])
        if files.sort:
            from convolva.model.sorting import sorted_copies

            yield "--sort", sorted_copies(files.sort, model.decoder)
        if self._embeddings:
            yield "--embeddings", self._embeddings.output

    def _pixel_size(self) -> PixelSize | None:
        files, task = self._files, self._model.config.task
        size = None if files.pixel_size is None else PixelSize.of(files.pixel_size)
        if (files.masks or size) and not self._model.decoder.has_masks:
            flag = "--masks" if files.masks else "--pixel-size"
            raise InputError(
                f"{flag} needs masks, and the task {task} has none. Train with --task segment or semantic."
            )
        if size and not files.csv:
            raise InputError(
                "--pixel-size applies to the measurements of --csv FILE. Add that: other answers are in pixels."
            )
        return size
