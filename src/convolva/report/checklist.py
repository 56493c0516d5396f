"""The debugging checklist, which explains a result."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import accumulate

from convolva.data.records import BACKGROUND, counted
from convolva.report.check import Check
from convolva.report.evidence import Evidence
from convolva.report.metrics import metric
from convolva.report.outcome import GAIN, beats_baseline, is_improving, is_short
from convolva.report.run_record import RunRecord
from convolva.tasks.calibration import UNCHANGED

REBOUND = 1.15  # of the validation loss, from its lowest
JUMP = 1.3  # of the training loss, from its lowest so far
FLAT = 0.95  # a loss that stays above this share of an earlier one has not moved
GAPS = (0.05, 0.2)  # between training and validation accuracy: worth a note, and a warning
FEW = 20  # examples of a class
WIDE = 0.05  # half of a confidence interval
MISCALIBRATED = 0.05
DOUBTED = 0.2  # the share of the labels, above which the suspects are more than the hard images


def overfitting(evidence: Evidence) -> Check | None:
    if not (run := evidence.run) or not run.validation or "loss" not in run.best.val:
        return None
    validated = run.validated_epochs or [run.best]
    lowest, last = min(validated, key=lambda epoch: epoch.val["loss"]), validated[-1]
    more = "Add training images: more variety is the surest cure for overfitting."
    if last.val["loss"] > REBOUND * lowest.val["loss"] + 0.01 and last.train["loss"] < lowest.train["loss"]:
        return Check(
            "warning",
            f"It began to memorise. After epoch {lowest.number} the validation loss rose from {lowest.val['loss']:.3g} "
            f"to {last.val['loss']:.3g}, while the training loss fell. Epoch {run.best.number} was kept.",
            f"{more} Or try a higher --weight-decay, or fewer --epochs.",
        )
    name, train, val = evidence.headline, run.best.train, {**run.best.val, **run.validation}
    if run.options.recall and name in run.best.val:  # its threshold costs accuracy, which is no overfitting
        val[name] = max(val[name], run.best.val[name])
    shown, gap = metric(name), train.get(name, math.nan) - val.get(name, math.nan)
    losses = f"The loss is {train['loss']:.3g} on training images and {val['loss']:.3g} on validation images."
    if gap > GAPS[0]:
        text = f"Its {shown.title} is {shown.show(train[name])} in training and {shown.show(val[name])} in validation."
        if gap > GAPS[1]:
            return Check("warning", f"{text} Much of what it learned holds only for the training images.", more)
        return Check("note", f"{text} Such a gap is usual, and more images would narrow it.", more)
    if math.isnan(gap) and last.val["loss"] > 1.5 * last.train["loss"] + 0.05:
        text = f"Its loss ended at {last.train['loss']:.3g} in training and {last.val['loss']:.3g} in validation"
        return Check("note", f"{text}: it fits the images that it knows much better than new ones.", more)
    if is_improving(evidence):
        return Check("good", f"None: it was still improving when it stopped. {losses}")
    return Check("good", f"No sign of it. {losses}")


def learning_rate(evidence: Evidence) -> Check | None:
    if not (run := evidence.run):
        return None
    lr, losses = run.recipe.lr, [epoch.train["loss"] for epoch in run.epochs]
    lower = f"Lower the learning rate: --lr {lr / 10:.2g}."
    if run.diverged:
        return Check("warning", f"At {lr:g} it was too high: the loss diverged, and training stopped early.", lower)
    if not losses:
        return Check(
            "good",
            "None was needed: the last layer is a linear probe, fitted exactly on frozen features.",
            "Fine-tune more of the network with --transfer partial. It takes longer and often gains a few points."
            if run.options.transfer == "head"
            else "",
        )
    for epoch, loss, lowest in zip(run.epochs[1:], losses[1:], accumulate(losses, min), strict=False):
        if loss > JUMP * lowest + 0.1 * losses[0]:
            text = f"At {lr:g} it looks too high: in epoch {epoch.number} the training loss jumped from {lowest:.3g}"
            return Check("warning", f"{text} to {loss:.3g}.", lower)
    return _progress(run, losses)


def _progress(run: RunRecord, losses: list[float]) -> Check:
    lr = run.recipe.lr
    if not run.best.number:
        return Check(
            "note",
            f"Fine-tuning at {lr:g} never beat the linear probe that it began from, so that was kept.",
            f"Try a gentler learning rate, --lr {lr / 3:.2g}, or save the time with --transfer head.",
        )
    if len(losses) < 3:
        return Check("note", f"{counted(len(losses), 'epoch')} at {lr:g} is too short a run to judge it by.")
    course = f"from {losses[0]:.3g} to {losses[-1]:.3g}"
    # A linear probe, or the model that it went on from, leaves the loss little to fall.
    if min(losses) > FLAT * losses[0] and run.history[0].number and not run.recipe.continues:
        return Check(
            "warning",
            f"At {lr:g} the training loss hardly moved, {course}. The rate is too low, or so high that units died.",
            f"Try --lr {lr * 10:.2g} and --lr {lr / 10:.2g}, and keep the one under which the loss falls.",
        )
    return Check("good", f"At {lr:g}, the training loss went {course} without a jump.")


def normalisation(evidence: Evidence) -> Check:
    mean, std = evidence.input_statistics()
    text = f"The network receives values with mean {mean:z.2f} and standard deviation {std:.2f}"
    faults = {"dark": mean < -1.5, "bright": mean > 1.8, "low in contrast": std < 0.25, "harsh": std > 2.5}
    if not any(faults.values()):
        return Check("good", f"{text}, near enough to the 0 and 1 that it is made for.")
    how = " and ".join(word for word, found in faults.items() if found)
    return Check(
        "warning",
        f"{text}, far from the 0 and 1 that it is made for: to it, these images are very {how}.",
        "Check the images' exposure and bit depth. If they are as they should be, train on images like them "
        "with --transfer full, so that every layer adapts.",
    )


def amount(evidence: Evidence) -> Check | None:
    evaluation, run, shown = evidence.evaluation, evidence.run, metric(evidence.headline)
    learned = f"It learned from {counted(run.training_images, 'image')}. " if run else ""
    if run and (
        rare := sorted((count, name) for name, count in run.counts.items() if count < FEW and name != BACKGROUND)
    ):
        names = ", ".join(f"{name} ({count})" for count, name in rare[:5])
        names += f" and {len(rare) - 5:,} more" if len(rare) > 5 else ""
        return Check(
            "warning",
            f"{learned}There are too few examples of {names}.",
            f"Label more examples of the rarest, such as {rare[0][1]}. Fifty of each is a fair start.",
        )
    if evidence.headline not in evaluation.intervals:
        return None
    low, high = evaluation.intervals[evidence.headline]
    margin = shown.show((high - low) / 2)
    if (high - low) / 2 > (WIDE if shown.share else 2 * WIDE * (high + low) / 2):
        return Check(
            "note",
            f"{learned}With {counted(evaluation.images, 'image')} to score it on, its {shown.title} is known "
            "only roughly, and a small difference between two models means nothing.",
            "Train with --folds 5, which scores it on every image."
            if evaluation.split == "val" and evaluation.answers != "out-of-fold"
            else "Score it on more images. Four times as many halve the uncertainty.",
        )
    return Check(
        "good", f"{learned}The {evaluation.images:,} that it is scored on give a figure to within {margin} either way."
    )


def labels(evidence: Evidence) -> Check | None:
    conflicts, suspects, run = evidence.found("conflict"), evidence.suspects, evidence.run
    look = "Check in the report's images that each label belongs to its image."
    here, before = (
        beats_baseline(evidence, one, GAIN, surely=False) for one in (evidence.evaluation, evidence.validation)
    )
    if not here and evidence.own_thresholds and (before or not is_short(evidence)):
        cause = "The labels may be wrong or shuffled, or the images may not show what tells the classes apart."
        if before:
            cause = "It did better in validation, so these labels may be wrong, or these images of another kind."
        return Check("warning", cause, look)
    if run and len(suspects) > DOUBTED * run.training_images:
        text = f"Judged by the other images, {len(suspects):,} labels of {run.training_images:,} may be wrong."
        return Check("warning", text, look)
    if conflicts:
        return Check(
            "warning",
            f"Duplicates of {counted(len(conflicts), 'image')} carry different labels.",
            "Settle the conflicting labels, which the data checks name.",
        )
    if suspects:
        return Check(
            "note",
            f"Judged by the other images, {counted(len(suspects), 'label')} may be wrong.",
            "Look through the likely wrong labels below, correct those that are, and train again.",
        )
    return None


def confidence(evidence: Evidence) -> Check | None:
    claims = evidence.claims
    if len(claims.scores) < 100 or evidence.headline not in evidence.evaluation.intervals:
        return None
    # What chance alone would leave of the error, were every score exactly right.
    scores, _, counts = claims.binned()
    chance = float((0.8 * (scores * (1 - scores) * counts).clip(0) ** 0.5).sum() / counts.sum())
    text = f"On average a score lies {claims.error:.3f} from the accuracy of predictions with that score"
    calibrated_here = evidence.evaluation.split == "val" and evidence.config.calibration != UNCHANGED
    if calibrated_here and claims.error <= max(MISCALIBRATED, 1.5 * chance):
        return Check("note", f"{text}. The scores were calibrated on these images, so that is no test of them.")
    if claims.error <= MISCALIBRATED:
        return Check("good", f"{text}, so scores can be read as probabilities.")
    if claims.error <= 1.5 * chance:
        return Check("good", f"{text}, about what chance would give with so few images.")
    lean = "surer" if claims.scores.mean() > claims.right.mean() else "less sure"
    return Check("note", f"{text}. It is {lean} than it should be, so do not read its scores as probabilities.")


CHECKLIST: dict[str, Callable[[Evidence], Check | None]] = {
    "Labels": labels,
    "Overfitting": overfitting,
    "Learning rate": learning_rate,
    "Input normalisation": normalisation,
    "Amount of data": amount,
    "Confidence": confidence,
}
