"""The checks of how good a result is: beside the baseline, class by class, and for the length of its run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from convolva.data.records import counted, some_of
from convolva.report.check import Check
from convolva.report.evidence import Evidence
from convolva.report.metrics import metric
from convolva.tasks.evaluation import GROUPS, Evaluation
from convolva.tasks.scorer import proportion_interval

SPLITS = {"train": "training image", "val": "validation image", "test": "test image", "all": "image"}

GAIN = 1 / 3  # the share of the baseline's error that a useful model removes
HALF = 0.5  # under it, a share is wrong more often than right
NEARLY_PERFECT = 0.9  # a share above which a longer run has little to add
SHORT_BY = 0.05  # of the recall that was asked for, by which too few cases may be expected to miss it


def summary(evidence: Evidence) -> str:
    evaluation, name = evidence.evaluation, evidence.headline
    measure, value = metric(name), evaluation.metrics[name]
    images = counted(evaluation.images, SPLITS[evaluation.split])
    if evaluation.answers == "out-of-fold":
        images = f"all {counted(evaluation.images, 'image')}, each answered out of fold"
    if math.isnan(value):
        return f"Its {measure.title} cannot be measured on these {images}."
    low, high = evaluation.intervals.get(name, (value, value))
    text = f"On {images}, its {measure.title} is {measure.show(value)}"
    text += f". On more like them, expect {measure.show(low)} to {measure.show(high)}." if low < high else "."
    guess = evaluation.guess_metrics.get(name, math.nan)
    return text + ("" if math.isnan(guess) else f" The baseline scores {measure.show(guess)}.")


def beats_baseline(evidence: Evidence, evaluation: Evaluation, by: float = 0, surely: bool = True) -> bool:
    """By this share of the baseline's error, and `surely` with the whole of an interval."""

    def beats(name: str) -> bool:
        value, guess = evaluation.metrics.get(name, math.nan), evaluation.guess_metrics.get(name, math.nan)
        ours, theirs = (1 - x if evidence.sign > 0 else x for x in (value, guess))
        worst = min(evidence.sign * end for end in (evaluation.intervals.get(name, ()) if surely else ()) or [value])
        return worst > evidence.sign * guess and ours <= (1 - by) * theirs

    return any(map(beats, evidence.yardstick.judged))


def quality(evidence: Evidence) -> Check:
    evaluation = evidence.evaluation
    if faults := " ".join(_faults(evidence, evaluation)):
        return _at_threshold(evidence, Check("warning", faults, "Do not rely on this model yet."))
    metrics, guesses = evaluation.metrics, evaluation.guess_metrics
    if worse := [name for name in evidence.yardstick.errors if metrics[name] > max(guesses[name], HALF)]:
        text = f"Its {metric(evidence.yardstick.judged[0]).title} is clearly better than the baseline's"
        return Check("note", f"{text}, but its {_stated(evaluation, worse[0])} for a constant guess.")
    return Check("good", f"It is clearly better than the baseline, which is {evaluation.guess}.")


def _at_threshold(evidence: Evidence, fault: Check) -> Check:
    """The user's threshold may be the whole cause."""
    if evidence.own_thresholds:
        return fault
    return Check(
        fault.level, f"{fault.text} That is at the --threshold that you gave.", "Try the model's own threshold."
    )


def _stated(evaluation: Evaluation, name: str) -> str:
    shown, guesses = metric(name), evaluation.guess_metrics
    against = f", against {shown.show(guesses[name])}" if name in guesses else ""
    return f"{shown.title} is {shown.show(evaluation.metrics[name])}{against}"


def _faults(evidence: Evidence, evaluation: Evaluation) -> Iterator[str]:
    yardstick, metrics, guesses = evidence.yardstick, evaluation.metrics, evaluation.guess_metrics
    stated = partial(_stated, evaluation)
    first, said = yardstick.judged[0], set[str]()
    if math.isnan(metrics[first]):
        yield f"Its {metric(first).title} cannot be measured without labelled objects."
    elif not beats_baseline(evidence, evaluation, GAIN, surely=False):
        how = "only a little" if beats_baseline(evidence, evaluation) else "not clearly"
        said.add(first)
        yield f"It is {how} better than the baseline ({evaluation.guess}): its {stated(first)}."
    elif not beats_baseline(evidence, evaluation, GAIN):
        groups = evaluation.details.get(GROUPS)
        few = counted(evaluation.images, "image") + (f" in {counted(groups, 'group')}" if groups else "")
        yield f"With only {few} to score it on, it cannot be shown to beat the baseline: its {stated(first)}."
    for name in dict.fromkeys((*yardstick.floors, *yardstick.decisions)):
        easy = name not in yardstick.decisions or guesses[name] > NEARLY_PERFECT
        if name not in said and (
            metrics[name] < HALF or not (easy or 1 - metrics[name] <= (1 - GAIN) * (1 - guesses[name]))
        ):
            yield f"Its {stated(name).replace(' is ', ' is only ')}{' for a guess' * (name in guesses)}."
    for name in yardstick.errors:
        # Where nearly every image has the same count, a guess is hard to beat, and a small error is no fault.
        if min(evaluation.intervals.get(name, (metrics[name],))) > guesses[name] and metrics[name] > HALF:
            yield f"Its {stated(name)} for a constant guess."


def _tallies(evidence: Evidence, evaluation: Evaluation) -> dict[str, tuple[float, float]]:
    """The share of each labelled class that is right, and of how many. The worst come first."""
    by_name, support = evidence.yardstick.by_name, evidence.yardstick.support
    tallies = {name: (one[by_name], one[support]) for name, one in evaluation.per_name.items() if one[support]}
    return dict(sorted(tallies.items(), key=lambda item: (item[1][0], -item[1][1])))


def _failing(tallies: Mapping[str, tuple[float, float]]) -> list[str]:
    return [name for name, (share, count) in tallies.items() if proportion_interval(share * count, count)[1] < HALF]


def classes(evidence: Evidence) -> Check | None:
    """What these images cannot say of a class, its validation images may."""
    shown, here = metric(evidence.yardstick.by_name), _tallies(evidence, evidence.evaluation)
    absent = [name for name in evidence.config.names if name not in here]
    tallies = {name: one for name, one in _tallies(evidence, evidence.validation).items() if name in absent} | here

    def listed(names: list[str]) -> str:
        def about(name: str) -> str:
            share, count = tallies[name]
            where = " in validation" if name in absent else "" if name in evidence.config.names else ", not trained on"
            return f"{name} ({shown.show(share) if share else 'none'} of {count:,}{where})"

        return some_of(list(map(about, names)), 5)

    more = "Check the labels of {}, and add examples.".format
    if failing := _failing(tallies):
        never = [name for name in failing if not tallies[name][0]]
        parts = {"It never finds": never, f"It fails, by {shown.title}, on": [n for n in failing if n not in never]}
        text = " ".join(f"{words} {listed(names)}." for words, names in parts.items() if names)
        return _at_threshold(evidence, Check("warning", text, more(failing[0])))
    silent = f"The score says nothing of {some_of(absent, 5)}, which no image here has." if absent else ""
    if absent and not beats_baseline(evidence, evidence.validation, GAIN, surely=False):
        text = f"{silent} In validation it was little or no better than the baseline."
        return Check("warning", text, "Score it on images of every class.")
    if weak := [name for name, (share, _) in tallies.items() if share < HALF]:
        text = f"Its {shown.title} is under a half for {listed(weak)}, though chance may explain that. {silent}"
        return Check("note", text.strip(), more(weak[0]))
    if absent:
        return Check("note", silent, "Score it on images of every class.")
    lowest = next(iter(here))
    text = f"None fails. The lowest {shown.title} is that of {listed([lowest])}."
    return (
        Check("good", text if here[lowest][0] < 1 else f"Each has a {shown.title} of 100%.") if len(here) > 1 else None
    )


def wanted_recall(evidence: Evidence) -> Check | None:
    wanted = evidence.run.options.recall if evidence.run and evidence.own_thresholds else None
    checks = [_recall_of(evidence, name, recall) for name, recall in (wanted or {}).items()]
    if not checks:
        return None
    worst = max(checks, key=lambda check: ("good", "note", "warning").index(check.level))
    return replace(worst, text=" ".join(check.text for check in checks))


def _recall_of(evidence: Evidence, name: str, wanted: float) -> Check:
    evaluation, more = evidence.evaluation, f"Add examples of {name}, or train with --folds 5 to use them all."
    _, cases = _tallies(evidence, evidence.validation).get(name, (0, 0))
    share, count = _tallies(evidence, evaluation).get(name, (0, 0))
    tested, supported = count and evaluation.split != "val", cases / (cases + 1)
    if not tested and supported < wanted - SHORT_BY:
        text = f"Validation had {counted(int(cases), 'case')} of {name}: too few to set a recall of {wanted:.1%}."
        return Check("warning", text, more)
    if not count:
        return Check("note", f"No image here has {name}, so its recall is not tested.")
    threshold, precision = evidence.config.thresholds.get(name), evaluation.per_name[name].get("precision", 0)
    text = f"At a threshold of {threshold:g} it" if threshold is not None else "It"
    text += f" finds {share:.1%} of {name}, where {wanted:.1%} was asked for"
    text += f", and {precision:.1%} of what it calls so is right." if precision > 0 else "."
    # On new images, chance alone may leave it a little short.
    if (proportion_interval(share * count, count)[1] if tested else share) < wanted:
        return Check("warning", text, more)
    if not tested and supported < wanted:
        text += f" From {counted(int(cases), 'case')}, expect {supported:.1%} on new images."
    return Check("good" if tested and share >= wanted else "note", text)


def is_improving(evidence: Evidence) -> bool:
    """Whether the last third of the run still gained much, without learning the training images by heart."""
    if not evidence.run or len(epochs := evidence.run.validated_epochs) < 3:
        return False
    name, earlier, last = evidence.headline, epochs[len(epochs) * 2 // 3 - 1], epochs[-1]
    gain = evidence.sign * (last.val[name] - earlier.val[name])
    rising = last.val["loss"] < 0.85 * earlier.val["loss"] or gain > 0.1 * abs(earlier.val[name])
    return rising and last.val["loss"] < 1.1 * last.train["loss"]


def is_short(evidence: Evidence) -> bool:
    """Whether it had under half of the epochs that the task would choose, and no linear probe to start from."""
    if not (run := evidence.run) or not run.epochs or not run.history[0].number:
        return False
    name = evidence.headline
    memorised = run.best.train.get(name, 0) - run.best.val.get(name, 1) > 0.2 and evidence.sign > 0
    return 2 * len(run.epochs) < (run.recipe.usual_epochs or 6) and not memorised


def length(evidence: Evidence) -> Check | None:
    if not (run := evidence.run) or not run.epochs:
        return None
    epochs = counted(len(run.epochs), "epoch")
    if run.diverged:
        return Check("warning", f"The loss diverged, so training stopped after {epochs}.")
    short, improving = is_short(evidence), is_improving(evidence)
    if not short and not improving:
        return None
    text = f"It stopped after {epochs}" + (", while it was still improving" if improving else "")
    text += f"; {run.recipe.usual_epochs} are usual for such data." if short and run.recipe.usual_epochs else "."
    advice = f"Train for longer: --epochs {max(run.recipe.usual_epochs or 0, 2 * len(run.epochs))}."
    # By the run's own validation: other images, or the user's threshold, are no fault of its length.
    own = evidence.validation
    unsure = beats_baseline(evidence, own, GAIN, surely=False) and not beats_baseline(evidence, own, GAIN)
    poor = (not unsure and any(_faults(evidence, own))) or _failing(_tallies(evidence, own))
    room = own.metrics[evidence.yardstick.floors[0]] < NEARLY_PERFECT
    if poor or (short and room and (improving or len(run.validated_epochs) < 3)):
        return Check("warning", f"The run was too short. {text}", advice)
    return Check("note", text, advice if room else "")
