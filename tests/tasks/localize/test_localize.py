import numpy as np
import pytest
import torch
from spatial_cases import SIZE, config, dataset, sample, scorer

from convolva.report.tables import ClassTable
from convolva.tasks.localize.decoder import LocalizeDecoder
from convolva.tasks.localize.loss import squared_loss
from convolva.tasks.localize.scorer import LocalizeScorer

CONFIG = config("localize")


def test_the_textbook_loss():
    """The box is `[x, y, h, w] = [0.5, 0.25, 0.5, 0.25]` of the image. Without an object only `p` counts."""
    vectors = torch.tensor([[0.9, 0.5, 0.35, 0.5, 0.45, 0.3, 1.0], [0.2, 9, 9, 9, 9, 9, 9]])
    targets = {
        "box": torch.tensor([[36.0, 0, 60, 32], [0, 0, 0, 0]]),
        "label": torch.tensor([1, -1]),
        "counted": torch.tensor([True, True]),
    }
    assert squared_loss([vectors], targets, SIZE) == pytest.approx((0.1**2 + 0.1**2 + 0.2**2 + 0.3**2 + 0.2**2) / 2)


def test_of_two_objects_the_box_is_on_one():
    class_map, box_map = np.full((1, 3, 8, 12), -20, np.float32), np.zeros((1, 12, 8, 12), np.float32)
    class_map[0, 0, 4, [2, 9]] = 5, 4.9
    box = LocalizeDecoder(CONFIG).decode(np, [class_map, box_map])["box"][0]
    assert box[0] < 20 < box[2] < 48  # on the left one, whose cell lies at x = 20


def test_the_largest_box_is_used_and_the_user_is_told():
    several = sample("two", [("a", 0, 0, 9, 9), ("b", 0, 0, 20, 20), ("a", 0, 0, 60, 60, True)])
    prepared = LocalizeScorer.prepare(dataset([several, sample("one", [("a", 0, 0, 9, 9)]), sample()]))
    assert [one.classes for one in prepared.samples] == [("b",), ("a",), ()]
    (finding,) = prepared.findings
    assert finding.files == ("two",)
    assert "1 image of 3" in finding.message


def test_metrics():
    box = 0, 0, 40, 40
    samples = [
        sample("half", [("a", *box)]),
        sample("other class", [("b", *box)]),
        sample("missed", [("a", *box)]),
        sample("empty"),
        sample("crowd", [("a", *box, True)]),
    ]
    arrays = {"presence": [0.9, 0.9, 0.3, 0.1, 0.9], "box": [(0, 0, 40, 20), *[box] * 4], "classes": [[1, 0]] * 5}
    scored = scorer(CONFIG, samples, **arrays)
    evaluation = scored.evaluate()
    assert evaluation.metrics == pytest.approx({"iou": 0.5, "presence_accuracy": 0.75, "class_accuracy": 1 / 3})
    assert evaluation.guess_metrics == pytest.approx({"iou": 1, "presence_accuracy": 0.75, "class_accuracy": 2 / 3})
    assert [one.image for one in evaluation.worst] == ["missed", "other class", "half"]
    assert evaluation.per_name["a"]["iou"] == pytest.approx(0.25)
    assert 0.1 < scored.threshold() <= 0.3


def test_the_baseline_is_not_told_the_box_of_the_image_that_it_answers():
    def baseline(*samples):
        arrays = {"presence": [0.9], "box": [(0, 0, 9, 9)], "classes": [[1, 0]]}
        scored = scorer(CONFIG, samples, **{name: one * len(samples) for name, one in arrays.items()})
        return scored.evaluate().guess_metrics["iou"]

    left, right = sample(boxes=[("a", 0, 0, 48, 64)]), sample(boxes=[("a", 48, 0, 144, 128)], size=(128, 192))
    assert baseline(left, right) == pytest.approx(1 / 3)  # each half of its image, a quarter apart
    assert baseline(left) == pytest.approx(1 / 2)  # the whole image


@pytest.mark.parametrize(
    ("names", "second", "presence", "shown"),
    [
        ("a", [("a", 0, 0, 9, 9)], 0.9, {"iou"}),
        ("a", [("a", 0, 0, 9, 9)], 0.1, {"iou", "presence_accuracy", "class_accuracy"}),
        ("a", [], 0.1, {"iou", "presence_accuracy"}),
        ("ab", [("a", 0, 0, 9, 9)], 0.9, {"iou", "class_accuracy"}),
    ],
    ids=["one class, always there", "a miss", "an empty image", "two classes"],
)
def test_a_perfect_figure_is_not_shown_where_no_answer_was_wrong_to_give(names, second, presence, shown):
    samples = [sample(boxes=[("a", 0, 0, 9, 9)]), sample(boxes=second)]
    arrays = {"presence": [0.9, presence], "box": [(0, 0, 9, 9)] * 2, "classes": [[1, 0][: len(names)]] * 2}
    scored = scorer(config("localize", names), samples, **arrays)
    evaluation = scored.evaluate()
    assert {name for name in evaluation.metrics if name in str(evaluation)} == shown
    assert set(ClassTable.of(evaluation, scored.yardstick()).columns) == {"images", *shown}
    assert list(evaluation.json()["metrics"]) == ["iou", "presence_accuracy", "class_accuracy"]
