"""Whether a model is approved. The outcome decides that, and the debugging checklist then explains it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from convolva import tasks
from convolva.report import credibility, outcome
from convolva.report.check import Check
from convolva.report.checklist import CHECKLIST
from convolva.report.evidence import Evidence
from convolva.tasks.evaluation import Evaluation, Ruling

# What decides the verdict. Where a run was too short, that is the first thing to mend.
_DECIDING: dict[str, Callable[[Evidence], Check | None]] = {
    "Result": outcome.quality,
    "Length of the run": outcome.length,
    "Classes": outcome.classes,
    "Recall": outcome.wanted_recall,
    "Images used": credibility.images_used,
    "Source of the labels": credibility.labels_by_people,
    "Leaks": credibility.leaks,
    "Similar images": credibility.similar_images,
}


@dataclass(frozen=True)
class Verdict:
    summary: str
    outcome: Mapping[str, Check]  # by topic
    checklist: Mapping[str, Check]

    @property
    def checks(self) -> dict[str, Check]:
        return {**self.outcome, **self.checklist}

    @property
    def problems(self) -> list[str]:
        return [check.text for check in self.checks.values() if check.level == "warning"]

    @property
    def approved(self) -> bool:
        return not self.problems

    @property
    def advice(self) -> list[str]:
        """What to try next, the answers to warnings first."""
        checks = sorted(self.checks.values(), key=lambda check: check.level != "warning")
        return list(dict.fromkeys(check.advice for check in checks if check.advice))


def verdict_on(evidence: Evidence) -> Verdict:
    def run(table: Mapping[str, Callable[[Evidence], Check | None]]) -> dict[str, Check]:
        return {topic: check for topic, examine in table.items() if (check := examine(evidence))}

    topics = {"Classes": "Keypoints"} if tasks.named(evidence.config.task).labels == "points" else {}
    deciding, checklist = {topics.get(topic, topic): check for topic, check in run(_DECIDING).items()}, run(CHECKLIST)
    if all(check.level != "warning" for check in deciding.values()):  # so there is no fault for it to explain
        checklist |= {
            topic: replace(check, level="note") for topic, check in checklist.items() if check.level != "good"
        }
    return Verdict(outcome.summary(evidence), deciding, checklist)


def judged(evidence: Evidence) -> Evaluation:
    verdict = verdict_on(evidence)
    notes = [check.text for check in verdict.outcome.values() if check.level == "note"]
    return replace(evidence.evaluation, verdict=Ruling(verdict.approved, verdict.problems, notes))
