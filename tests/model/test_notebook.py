"""Models, evaluations and answers as a notebook shows them."""

import copy

import pytest
from browser import chromium, visit
from made_up_answers import CASES, answers_for, write_photos
from small_models import SCRIPT, small_model

import convolva
from convolva.model.inputs import listed_inputs
from convolva.tasks.evaluation import cell


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


def shown(browser, folder, *things):
    """The text, and whether each picture could be decoded, at a phone's width."""
    (folder / "cell.html").write_text("<meta charset=utf-8>" + "".join(one._repr_html_() for one in things), "utf-8")
    with visit(browser, (folder / "cell.html").as_uri(), width=360) as page:
        assert page.locator("script").count() == 0
        return page.inner_text("body"), page.evaluate("[...document.images].map(one => one.naturalWidth > 0)")


def test_a_model_its_scores_and_its_answers_keep_names_as_text(browser, tmp_path_factory, tmp_path):
    small = small_model("pose", tmp_path_factory)
    model = convolva.load(small.folder)
    assert SCRIPT in shown(browser, tmp_path, model)[0]
    evaluation = model.evaluate(small.data)
    text, _ = shown(browser, tmp_path, evaluation)
    assert all(part in text for part in (SCRIPT, "Verdict", *map(cell, evaluation.shown.values())))
    results = model.predict([f"{SCRIPT}.png", convolva.read_image(small.images[0]), *small.images * 2])
    text, pictures = shown(browser, tmp_path, results)
    assert pictures == [True] * 11 and all(part in text for part in ("16 answers", f"{SCRIPT}.png", "no such file"))
    assert type(copy.deepcopy(results)) is list and copy.deepcopy(results) == results


def test_an_answer_of_any_task_finds_its_file_page_or_frame(browser, tmp_path):
    named = listed_inputs(write_photos(tmp_path / "photos"))
    results = [result for index, case in enumerate(CASES) for result, _ in list(answers_for(case, named, 0))[index::8]]
    text, pictures = shown(browser, tmp_path, *results)
    assert pictures == [True] * len(results) and all(result.describe() in text for result in results)
    assert "page 1" in text and "frame 2" in text
