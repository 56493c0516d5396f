"""The checks of whether a result can be believed: what it leaves out, and what it has seen before."""

from __future__ import annotations

import math

import numpy as np

from convolva.data.checks import left_out
from convolva.data.records import counted
from convolva.inference.scoring import NEGLIGIBLE
from convolva.report.check import Check
from convolva.report.evidence import Evidence
from convolva.report.metrics import metric
from convolva.tasks.evaluation import WITHOUT_SIMILAR

LOST = 0.1  # the share of the images that may be unusable before the rest may not stand for them

_GROUP = "If images share a patient, a video or a specimen, train with --group to keep each on one side."


def images_used(evidence: Evidence) -> Check | None:
    if not (lost := left_out(evidence.findings)):
        return None
    evaluation, total = evidence.evaluation, lost + evidence.readable
    text = f"{lost:,} of the {total:,} images are left out, because they or their labels are unreadable."
    unscored = sum(sample.split == evaluation.split for sample in evidence.scored.store.left_out)
    if thinned := unscored > LOST * (unscored + evaluation.images):
        text += f" {unscored:,} of them belong in this score."
    return Check(
        "warning" if thinned or lost > LOST * total else "note", text, "Mend the files that the data checks name."
    )


def labels_by_people(evidence: Evidence) -> Check | None:
    if not (found := evidence.found("predicted")):
        return None
    text = f"Labels in {counted(len(found[0].files), 'file')} are a model's answers, which nobody has corrected."
    return Check("warning", f"{text} The score shows only how well it agrees with those.", "Correct them in an editor.")


def _learned(evidence: Evidence, learned: np.ndarray) -> Check:
    text = f"It learned from {learned.sum():,} of the {len(learned):,} images that it is scored on, or from copies."
    if learned.mean() <= NEGLIGIBLE:
        return Check("note", f"{text} That is too few to change the figures much.")
    text += " That is a leak, so the figures say nothing of new images."
    rest, shown = evidence.evaluation.details.get(WITHOUT_SIMILAR), metric(evidence.headline)
    if rest and rest["metrics"]:
        text += (
            f" On the other {rest['images']:,}, its {shown.title} is {shown.show(rest['metrics'][evidence.headline])}."
        )
    if evidence.run and not evidence.run.validation:
        return Check("warning", text, "Score it on images that it has never seen, or train without --val 0.")
    return Check("warning", text, "Score it on images that it has never seen. The data checks name the others.")


def leaks(evidence: Evidence) -> Check | None:
    evaluation, run, learned = evidence.evaluation, evidence.run, evidence.learned
    if learned is not None and learned.any():
        return _learned(evidence, learned)
    if found := evidence.found("leak"):
        text = f"The splits leak: in {counted(len(found), 'place')}, one image or one group is on both sides."
        advice = "Remove the overlap between the splits. The data checks name the files."
        return Check("warning" if len(found) > NEGLIGIBLE * evaluation.images else "note", text, advice)
    shown = metric(name := evidence.yardstick.floors[0])
    value = evaluation.metrics[name]
    dropped = run and max(evaluation.intervals.get(name, (1,))) < min(run.intervals.get(name, (0,)))
    if run and dropped and evidence.own_thresholds:  # at another threshold, the two figures are not comparable
        return Check(
            "note",
            f"Its {shown.title} was {shown.show(run.validation[name])} in validation but is {shown.show(value)} here. "
            "Either the validation images were too like the training ones, or these are of another kind.",
            f"{_GROUP} Otherwise add images like these to the training data.",
        )
    if learned is None:
        return None
    text = "No scored image was found to be a copy of one that its answer was learned from."
    if not evidence.finds_copies:
        text = "No scored image has the very pixels of one that it learned from. This model cannot tell other copies."
    if evaluation.split == "val" and evaluation.answers != "out-of-fold":
        text += " Validation images do steer training, so only a test split gives an unbiased figure."
    if evidence.sign > 0 and value >= 0.99 and run and not run.options.group:
        return Check("note", f"{text} But so high a score can come from near neighbours, such as video frames.", _GROUP)
    return Check("good" if evidence.finds_copies else "note", text)


def similar_images(evidence: Evidence) -> Check | None:
    evaluation, name = evidence.evaluation, evidence.headline
    if not (rest := evaluation.details.get(WITHOUT_SIMILAR)) or np.any(evidence.learned):
        return None
    shown, value, lower = metric(name), evaluation.metrics[name], rest["metrics"].get(name, math.nan)
    text = f"Of the scored images, {evaluation.images - rest['images']:,} look much like one that was learned from"
    advice = "Move each set of similar images into one split. The data checks name the files."
    if math.isnan(lower):
        advice += " If they are of different things that look the same, as parts off a line do, the score stands."
        return Check("warning", f"{text}, and that leaves too few to score it without them.", advice)
    text += f". Without them its {shown.title} is {shown.show(lower)}, against {shown.show(value)} with them."
    worst = min(evidence.sign * end for end in evaluation.intervals.get(name, (value, value)))
    return Check("warning", text, advice) if evidence.sign * lower < worst else Check("note", text)
