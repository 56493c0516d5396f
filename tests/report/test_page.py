import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from browser import chromium, visit
from command_line import run
from drawn_classes import QUICK, TINY_NETWORK, draw, write_classes
from small_models import FORMULA, SCRIPT, small_model

import convolva
from convolva import tasks
from convolva.data.records import Finding, Sample
from convolva.data.resize import Resize
from convolva.data.store import decode
from convolva.inference.backend import Backend
from convolva.inference.scoring import Scored
from convolva.model import Model
from convolva.report.charts import BOTTOM, LEFT, RIGHT, TOP, Chart
from convolva.report.evidence import Evidence
from convolva.report.findings import MOST_LINES
from convolva.report.markup import _flags
from convolva.report.page import write_report
from convolva.report.tables import MOST_CLASSES, Confusion
from convolva.tasks.classify import recipes
from convolva.tasks.config import Config
from convolva.tasks.decoder import Predictions

EVERY_TASK = ["Overfitting", "Loss by epoch", "Where it looks", "First-layer filters", "Feature maps", "Layers"]
OWN = {
    "classify": "Confusion matrix",
    "localize": "Share of objects with at least this IoU",
    "landmarks": "Share of points within this distance",
    "detect": "Precision at IoU 0.5",
    "pose": "Precision at OKS 0.5",
    "semantic": "Pixel accuracy",
    "segment": "Threat score",
}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.mark.parametrize("task", tasks.TASKS)
def test_train_writes_a_report_that_opens_offline_and_fits_a_phone(task, browser, tmp_path_factory):
    small = small_model(task, tmp_path_factory)
    with visit(browser, (small.folder / "report.html").as_uri(), width=360) as page:
        text = page.inner_text("body")
        assert [part for part in [*EVERY_TASK, OWN[task], SCRIPT, FORMULA] if part not in text] == []
        assert page.locator("script").count() == 0 and not re.search("</?[a-z]+>|&[a-z]+;|`", text.replace(SCRIPT, ""))
        assert page.locator(".advice code").count() > 0
        assert ("Thresholds" in text) == (task != "landmarks") and "Top-5" not in text
        assert "duplicates, leaks and class balance found" in text
        assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
        assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
        assert (page.locator("#answers .label, #answers .outlines").count() > 0) == (task != "classify")
    assert str(small.data) not in (small.folder / "report.html").read_text()


def test_eval_reports_the_figures_that_it_prints(tmp_path_factory, tmp_path):
    small, report = small_model("classify", tmp_path_factory), tmp_path / "new" / "report.html"
    outcome = run("eval", small.folder, small.data, "--split", "train", "--json", "--report", report)
    accuracy, text = json.loads(outcome.out)["metrics"]["accuracy"], report.read_text()
    assert f"On 150 training images, its accuracy is {accuracy:.1%}" in text
    assert "That is a leak" in text and "Loss by epoch" in text
    assert "files, labels and duplicates found" in text and "Class balance was not checked" in text


@pytest.mark.parametrize("record", [None, "{}"])
def test_a_model_without_its_record_has_a_report_without_curves(record, tmp_path_factory, tmp_path):
    small = small_model("classify", tmp_path_factory)
    for name in ("config.json", "weights.safetensors"):
        shutil.copy(small.folder / name, tmp_path)
    if record:
        (tmp_path / "training.json").write_text(record)
    outcome = run("eval", tmp_path, small.data, "--report", tmp_path / "r.html")
    text = (tmp_path / "r.html").read_text()
    assert "Confusion matrix" in text and "by epoch" not in text
    assert ("training.json is damaged" in outcome.err) == bool(record)


def test_a_report_replaces_no_file_of_another_kind(tmp_path_factory):
    small = small_model("classify", tmp_path_factory)
    labels = small.data / "test" / "labels.csv"
    before = labels.read_bytes()
    for target in (labels, small.data, labels / "report.html"):
        outcome = run("eval", small.folder, small.data, "--report", target)
        assert outcome.status == 2 and str(target) in outcome.err
    assert labels.read_bytes() == before


def test_several_labels_and_no_validation(tmp_path):
    rng, rows = np.random.default_rng(0), ["image,labels"]
    for index in range(24):
        shapes = [["bars"], ["disc"], ["bars", "disc"]][index % 3]
        draw(shapes, rng).save(tmp_path / f"{index}.png")
        rows.append(f"{index}.png,{';'.join(shapes)}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    model = convolva.train(tmp_path / "labels.csv", tmp_path / "run", **QUICK | {"epochs": 1, "val": 0})
    text = (tmp_path / "run" / "report.html").read_text()
    assert "its mAP is" in text and "Not approved" in text and "so the figures flatter" in text
    assert model.config.calibration == (1, 0)


def test_a_thousand_classes_stay_small(tmp_path):
    """Noise, which is what JPEG compresses worst."""
    rng, names = np.random.default_rng(0), tuple(f"species number {index}" for index in range(1000))
    config = Config(
        "classify", TINY_NETWORK, names, Resize(128, 128), (0.5,) * 3, (0.25,) * 3, 0, {"multi_label": False}
    )
    network = tasks.named("classify").learner.build(config)
    model = Model(config, lambda: network, "untrained", Backend("torch-cpu", "float32"))
    noise = rng.integers(256, size=(128, 128, 3), dtype=np.uint8)
    store = decode([Sample(f"\udcff{name}.png", noise, (name,)) for name in names], config.resize)
    scored = model.score(store, np.arange(1000), "test")
    write_report(tmp_path / "report.html", Evidence(model.title, tmp_path, scored, (), 1000), model.build())
    text = (tmp_path / "report.html").read_text()
    assert all(f">{name}<" in text for name in names)
    assert "not clearly better than the baseline" in text
    assert "The other 960 are in" in text and len(text) < 2e6


def test_a_large_confusion_matrix_keeps_the_classes_that_are_confused():
    names = [str(index) for index in range(100)]
    rows = [{"label": name, "predicted": name, "images": 50} for name in names]
    confusion = Confusion.of([*rows, {"label": "90", "predicted": "70", "images": 3}], names)
    assert confusion.pairs == [("90", "70")] and confusion.names[-2:] == ["70", "90"]
    assert (confusion.left_out, confusion.totals["90"]) == (100 - MOST_CLASSES, 53)


@pytest.mark.parametrize(
    "ys", [[0.31, 0.2], [0, 0], [1, 1], [1e-9, 3e-9], [np.nan, 5], [np.nan, np.inf], [-3e11, 1e12]]
)
def test_any_curve_lies_inside_its_chart(ys):
    chart = Chart.of("", "", ("", ""), {"line": list(enumerate(ys))}, finest=(1, 0))
    assert 2 <= len(chart.y.ticks) <= 8 and chart.x.ticks == [round(tick) for tick in chart.x.ticks]
    assert len(chart.lines["line"]) == np.isfinite(ys).sum()
    assert all(chart.y.ticks[0] <= y <= chart.y.ticks[-1] * (1 + 1e-6) for y in ys if np.isfinite(y))
    assert all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y in chart.lines["line"])


def test_a_learning_rate_that_was_worked_out_is_shown_without_its_rounding_error(tmp_path, monkeypatch):
    revise = recipes.revise
    monkeypatch.setattr(recipes, "revise", lambda *inputs: revise(*inputs).but("", lr=7e-5 * 20))
    convolva.train(write_classes(tmp_path / "data", each=6), tmp_path / "run", **QUICK | {"epochs": 1, "lr": None})
    assert "<td>0.0014\n" in (tmp_path / "run" / "report.html").read_text()


def test_options_in_advice_are_code_and_the_rest_stays_text():
    assert _flags("<b> needs --lr 0.01.") == "&lt;b&gt; needs <code>--lr 0.01</code>."
    assert _flags("`predict` on `<b>` or a--b") == "<code>predict</code> on `&lt;b&gt;` or a--b"


def report_on(path, names, truth, answers, findings=(), whose="saved", threshold=None):
    """Of a classifier that gives each image's answer 0.7, and its label 0.2 more."""
    config = Config("classify", TINY_NETWORK, names, Resize(24, 24), (0.5,) * 3, (0.25,) * 3, 0, {"multi_label": False})
    config, task = config.at(threshold), tasks.named("classify")
    samples = [Sample(f"{row}.png", np.zeros((24, 24, 3), np.uint8), (names[i],)) for row, i in enumerate(truth)]
    store, one_hot = decode(samples, config.resize), np.eye(len(names))
    scores = 0.7 * one_hot[answers] + 0.2 * one_hot[truth] + 0.1 / len(names)
    batch = Predictions(task.decoder(config), [one.name for one in samples], {"scores": scores}, store.placements)
    scored = Scored.of(config, store, np.arange(len(samples)), [batch], "val").by(whose)
    evidence = Evidence("model", Path("birds/train"), scored, findings, len(samples))
    write_report(path / "report.html", evidence, task.learner.build(config).eval())
    return (path / "report.html").as_uri()


# Names whose text is not all inside their cell, or whose cell is not all inside the window.
CUT = """cells => cells.filter(cell => {
    const range = document.createRange();
    range.selectNodeContents(cell);
    const [text, box] = [range.getBoundingClientRect(), cell.getBoundingClientRect()];
    return text.right > box.right + 1 || text.bottom > box.bottom + 1 || box.right > innerWidth;
}).map(cell => cell.textContent)"""


@pytest.mark.parametrize("width", [360, 1200])
def test_150_long_names_are_shown_whole_and_the_worst_first(width, browser, tmp_path):
    names = tuple(f"Insecta_Lepidoptera_Nymphalidae_{index:03}_adult_female_dorsal_view" for index in range(150))
    truth = np.repeat(np.arange(150), 5)
    answers = truth.copy()
    answers[[*range(450, 455), 700, 701, 50]] = 0  # all five of class 90, two of 140 and one of 10
    with visit(browser, report_on(tmp_path, names, truth, answers), width) as page:
        worst = [names[90], names[140], names[10]]
        rows = page.locator(".named tbody th").all_inner_texts()
        assert rows[:3] == worst == page.locator("#thresholds summary b").all_inner_texts()[:3]
        assert sorted(rows) == list(names)
        assert page.locator(".named tbody th, .matrix th span, .key li, .pairs td, summary b").evaluate_all(CUT) == []
        assert all(name in page.inner_text("#names .stack > :first-child") for name in worst)
        recall = page.locator(".named td").first.bounding_box()
        assert recall["width"] > 30 and recall["x"] + recall["width"] <= width
        assert page.locator(".checks").first.locator("div").first.get_attribute("class") == "warning"
        assert "Top-5 accuracy" in page.inner_text("#scores")


def test_japanese_headers_run_down_the_page_and_are_not_turned(browser, tmp_path):
    names = tuple(f"スクラッチ傷{index}" for index in range(9))
    place = """(span, index) => {
        const range = document.createRange();
        range.setStart(span.firstChild, index);
        range.setEnd(span.firstChild, index + 1);
        return range.getBoundingClientRect().top;
    }"""
    with visit(browser, report_on(tmp_path, names, np.arange(9), np.arange(9))) as page:
        header = page.locator(".matrix thead span").first
        assert header.evaluate(place, 0) < header.evaluate(place, 5)


def test_the_operating_point_in_use_is_marked_with_what_it_gives(browser, tmp_path):
    truth, answers = np.array([0, 0, 0, 0, 1, 1, 1, 1]), np.array([0, 0, 0, 1, 1, 1, 0, 0])
    with visit(
        browser, report_on(tmp_path, ("fine", "hair crack"), truth, answers, threshold={"hair crack": 0.15})
    ) as page:
        in_use = [row.locator("td").all_text_contents() for row in page.locator("[aria-current]").all()]
        assert in_use == [["likeliest", "100.0%", "75.0%", "0"], ["0.15", "80.0%", "100.0%", "1"]]
        assert page.locator("#thresholds .guide:not([points=''])").count() == 2  # in both charts of the second
        assert "0.566.7%50.0%1" in page.locator(".tradeoff table").last.text_content().replace("\n", "")
        assert "--threshold fine=0.2" in page.inner_text(".uses")


@pytest.mark.parametrize("whose", ["saved", "out-of-fold"])
def test_answers_out_of_fold_are_called_so_and_do_not_caption_a_heatmap(whose, browser, tmp_path):
    with visit(browser, report_on(tmp_path, ("a", "b"), np.array([0, 1]), np.array([0, 0]), whose=whose)) as page:
        for section in ("body > header", "#scores", "#names", "#thresholds", "#worst"):
            assert ("out of fold" in page.inner_text(section)) == (whose != "saved")
        assert ("a 95%" in page.inner_text("#heatmaps")) == (whose == "saved")
        assert "of birds/train" in page.inner_text("body > header")


def test_a_finding_names_its_files_as_far_as_a_page_can_hold_them(tmp_path):
    files = tuple(f"birds/train/labels/{index}.txt" for index in range(MOST_LINES + 7))
    findings = [Finding("unlabelled", "no image has these labels", files)]
    findings += [Finding("unreadable", f"{index}.jpg is left out", (f"{index}.jpg",)) for index in range(40)]
    report_on(tmp_path, ("a", "b"), np.array([0, 1]), np.array([0, 1]), findings)
    text = (tmp_path / "report.html").read_text()
    assert all(f">labels/{index}.txt<" in text for index in range(MOST_LINES)) and "and 7 more" in text
    assert all(f">{index}.jpg is left out" in text for index in range(40))


def test_a_detectors_fitted_count_is_no_test_and_its_labels_show_their_class(browser, tmp_path_factory, tmp_path):
    small = small_model("detect", tmp_path_factory)
    convolva.load(small.folder).evaluate(small.data, "val", tmp_path / "val.html")
    with visit(browser, (tmp_path / "val.html").as_uri()) as page:
        assert page.locator(".metrics .card", has_text="Not a test").locator("h3").all_inner_texts() == ["Found"]
        assert "Found*" in page.inner_text(".named thead")
        boxes = page.locator("rect.label").evaluate_all(
            "all => all.map(box => [box.textContent, box.getAttribute('stroke')])"
        )
        assert (
            len({name for name, _ in boxes}) == len({colour for _, colour in boxes}) == len(set(map(tuple, boxes))) == 3
        )
        assert "labelled triangle" in page.locator(".sketch text").all_text_contents()
    assert "Not a test" not in (small.folder / "report.html").read_text()  # which is of the test split


def test_top_five_of_three_classes_is_kept_in_files_and_not_printed(tmp_path, capsys):
    data = write_classes(tmp_path / "data", each=6)
    model = convolva.train(data, tmp_path / "run", **QUICK | {"epochs": 1, "quiet": False})
    printed, evaluation = capsys.readouterr().out, model.evaluate(data)
    assert "val loss" in printed and "top5" not in printed + str(evaluation)
    assert evaluation.json()["metrics"]["top5"] == 1 and "val_top5" in (tmp_path / "run" / "metrics.csv").read_text()
