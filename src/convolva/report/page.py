"""The report as one HTML file, which has no script and fetches nothing."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from convolva.data.files import split_named
from convolva.errors import InputError
from convolva.host.atomic import write_together
from convolva.inference.backend import Backend, Forward
from convolva.inference.explain import Explainer, NoHeatmap
from convolva.nets.summary import summary
from convolva.report import charts, inside
from convolva.report.evidence import Evidence
from convolva.report.findings import DataChecks
from convolva.report.gallery import Gallery
from convolva.report.markup import render
from convolva.report.metrics import metric
from convolva.report.outcome import SPLITS
from convolva.report.tables import ClassTable, Confusion
from convolva.report.tradeoffs import Tradeoffs
from convolva.report.verdict import verdict_on
from convolva.tasks import TASKS

if TYPE_CHECKING:
    from torch import nn

    from convolva.tasks.network import TaskNetwork

# For a dozen images, compiling kernels would take longer than it saves.
_PYTORCH = Backend("torch-cpu", "float32")
_SHORT_NAME = 20  # letters, beyond which a phone has no room for figures beside a name


def write_report(path: Path, evidence: Evidence, network: TaskNetwork, from_training: bool = False) -> None:
    """`network` is in eval mode. The findings of training come from more checks than those of `eval`."""
    write_together({path: _page(evidence, network, from_training)})


def _page(evidence: Evidence, network: TaskNetwork, from_training: bool) -> bytes:
    config, evaluation, scored = evidence.config, evidence.evaluation, evidence.scored
    gallery, explained, layers = Gallery(evidence), [], []
    with suppress(InputError):  # a network that cannot be traced has a report without the table of its layers
        layers = summary(network, config.shape).rows()

    def prepare(part: nn.Module) -> Forward:
        return _PYTORCH.forward(lambda: part, config)

    if not config.resize.tiled:  # whose heatmaps would each cost a whole prediction, on PyTorch's slower kernels
        with suppress(NoHeatmap):
            explainer = Explainer(scored.batches[0].decoder, prepare(network), lambda: network, prepare)
            explained = gallery.explained(explainer)
    example = gallery.typical[0]
    inputs = _PYTORCH.normalise(scored.store.take([scored.indices[example]]), config)
    confused = evaluation.details.get("confusion")
    confusion = Confusion.of(confused, config.names) if confused else None
    classes = ClassTable.of(evaluation, evidence.yardstick)
    return render(
        "report/page.html",
        evidence=evidence,
        title=evidence.title,
        data=_name_of(evidence.source),
        config=config,
        evaluation=evaluation,
        run=evidence.run,
        kind=TASKS[config.task].labels,
        scored="image" if evaluation.answers == "out-of-fold" else SPLITS[evaluation.split],
        verdict=verdict_on(evidence),
        wordy=max(map(len, [*config.names, *classes.rows])) > _SHORT_NAME,
        metric=metric,
        plot=charts,
        charts=list(charts.charts(evidence)),
        confusion=confusion,
        classes=classes,
        tradeoffs=Tradeoffs.of(evidence, list(classes.rows), confusion),
        gallery=gallery,
        explained=explained,
        example=gallery.plain(example),
        filters=inside.filters(network),
        stages=inside.feature_maps(network, inputs),
        layers=layers,
        checks=DataChecks.of(evidence, from_training),
        short=_without_folder([sample.name for sample in scored.store.samples], evidence.source),
    )


def _name_of(source: Path) -> str:
    """With its folder's, where it is one that any dataset might have, such as `train` or `labels.csv`."""
    source = source.resolve()
    return f"{source.parent.name}/{source.name}" if source.is_file() or split_named(source.name) else source.name


def _without_folder(images: Sequence[str], source: Path) -> Callable[[str], str]:
    """A report gets passed on, and its reader has no use for where the data lay."""
    first, last = (PurePath(path).parent.parts for path in (min(images), max(images)))
    shared = PurePath(*(part for part, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))))
    # Label files, and the images of other splits, may lie beside the images' folder.
    folders = [re.escape(f"{one}{os.sep}") for one in (shared, source, source.parent) if one.name]
    pattern = re.compile(rf"(?<![\w./\\-])({'|'.join(folders)})")
    return lambda text: pattern.sub("", text)
