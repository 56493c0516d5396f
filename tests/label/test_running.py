import socket
import threading

import numpy as np
import pytest
from command_line import run
from drawn_classes import SHAPES, write_classes, write_splits
from PIL import Image
from small_models import FORMULA, SCRIPT
from starlette.testclient import TestClient

import convolva
from convolva.data.formats import read_dataset
from convolva.errors import InputError
from convolva.label import features, pile, running
from convolva.label.actions import Assign, Confirm, Rename
from convolva.label.app import application
from convolva.label.features import Extractor
from convolva.label.pile import Pile
from convolva.label.running import opened


@pytest.fixture
def out(tmp_path):
    return tmp_path / "labels.csv"


@pytest.fixture
def client(photos, out, model):
    Image.new("RGB", (8, 8)).save(out.with_name("private.png"))
    Image.fromarray(np.linspace(0, 4095, 900 * 300).astype("u2").reshape(300, 900)).save(photos / "deep.tif")
    with opened(photos, out, model=model) as work:
        yield TestClient(application(work.pile, work.labeller, work.extractor, out), "http://127.0.0.1:8000")


def test_a_trained_model_brings_its_classes_and_its_answers(photos, out, model):
    with opened(photos, out, model=model) as work:
        view = work.labeller.view
    assert [name for name, _ in view.classes] == [SCRIPT, FORMULA, "stripes"] and view.labelled == 0
    answers = convolva.load(model).predict([out.parent / tile.image for tile in view.tiles])
    assert [tile.suggestion for tile in view.tiles] == [answer.label for answer in answers]


def test_class_folders_open_on_the_wrong_label_unless_the_classes_are_others(tmp_path, out, model):
    data = write_classes(tmp_path / "data", each=40)
    (data / "bars" / "07.png").rename(data / "stripes" / "misfiled.png")
    with opened(data, out, SHAPES, model) as work:
        view = work.labeller.view
    assert (view.kind, view.labelled) == ("review", 120)
    first = view.tiles[0]
    assert (first.image, first.label, first.suggestion) == ("data/stripes/misfiled.png", "stripes", "bars")
    with opened(data, out.with_name("sizes.csv"), ["large", "small"], model) as work:
        assert (work.labeller.view.kind, work.labeller.view.labelled) == ("spread", 0)


def test_classes_of_the_command_do_not_come_back_after_they_are_renamed(photos, out, model):
    with opened(photos, out, ["one", "two"], model) as work:
        work.labeller.act(Rename("one", "first"), work.labeller.view.revision)
    with opened(photos, out, ["one", "two"], model) as work:
        assert [name for name, _ in work.labeller.view.classes] == ["first", "two"]


def test_a_table_in_the_folder_gives_its_labels_and_its_columns(photos, out, model):
    (photos / "old.csv").write_text("file,class,patient\n00.png,bars,Ann\n01.png,disc,Bob\n")
    with opened(photos, out, model=model):
        lines = out.read_text("utf-8-sig").splitlines()
    assert lines[:3] == ["image,label,suggestion,patient", "photos/00.png,bars,,Ann", "photos/01.png,disc,,Bob"]


def test_a_test_split_stays_one_wherever_the_file_is(tmp_path, model):
    with opened(write_splits(tmp_path / "data"), out := tmp_path / "elsewhere" / "labels.csv", model=model):
        assert [sample.split for sample in read_dataset(out).samples] == ["test"] * 30 + ["train"] * 90


def test_features_are_computed_once_and_again_for_a_changed_file(photos, model, monkeypatch, capsys):
    (photos / "broken.png").write_bytes(b"no image")
    loaded, asked = convolva.load(model), []
    answers = loaded.answers
    monkeypatch.setattr(loaded, "answers", lambda inputs, **more: answers([*map(noted, inputs)], **more))

    def noted(named):
        asked.append(named[0])
        return named

    (first,) = Extractor(Pile.of(photos, photos), [loaded], set)
    assert len(asked) == 61 and len(first.images) == 60 and "broken.png is left out" in capsys.readouterr().err
    Image.new("RGB", (30, 30)).save(photos / "05.png")
    (second,) = Extractor(Pile.of(photos, photos), [loaded], set)
    assert sorted(asked[61:]) == ["05.png", "broken.png"]
    changed = first.scores["stripes"] != second.scores["stripes"]
    assert np.array(first.images)[changed].tolist() == ["05.png"]


def test_a_later_backbone_takes_over_early_and_has_the_labelled_images(photos, model, monkeypatch):
    for name, value in {"_FIRST_WAIT": -1, "_TO_BEGIN": 58, "_TO_TAKE_OVER": 10}.items():
        monkeypatch.setattr(features, name, value)
    quick, slow = convolva.load(model), convolva.load(model)
    slow.identity = "another"
    embeddings = list(Extractor(Pile.of(photos, photos), [quick, slow], lambda: {"07.png", "41.png"}))
    assert [len(one.images) for one in embeddings[:6]] == [58, 59, 60, 60, 12, 13]
    assert {"07.png", "41.png"} < set(embeddings[4].images) and len(embeddings[-1].images) == 60
    assert len(list(Extractor(Pile.of(photos, photos), [quick, slow], set))) == 1  # the slow one, from the cache


def test_labelling_begins_while_the_network_is_still_being_prepared(photos, out, model, monkeypatch):
    compiled, embeddings = threading.Event(), Extractor.__iter__
    monkeypatch.setattr(running, "PATIENCE", 0)
    monkeypatch.setattr(Extractor, "__iter__", lambda self: compiled.wait(60) and embeddings(self))
    with opened(photos, out, model=model) as work:
        labeller = work.labeller
        labels = {tile.image: SHAPES[int(tile.image[-6:-4]) % 3] for tile in labeller.view.tiles}
        labeller.act(Assign(labels), labeller.view.revision)
        blind = labeller.act(Confirm(), labeller.view.revision)
        assert blind.labelled == 12 and [tile.suggestion for tile in blind.tiles] == [""] * 12
        seen, see = threading.Event(), labeller.see
        monkeypatch.setattr(labeller, "see", lambda embedding: (see(embedding), seen.set()))
        compiled.set()
        assert seen.wait(60) and labeller.view.tiles == blind.tiles
        assert all(tile.suggestion for tile in labeller.act(Confirm(), blind.revision).tiles)


def test_a_second_process_is_refused(photos, out, model):
    with opened(photos, out, model=model):
        outcome = run("label", photos, "--out", out, "--model", model, "--port", 0)
    assert outcome.status == 2 and "Another `convolva label` is writing" in outcome.err


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.png", "pixels", "--out is a CSV file"),
        ("a.csv", "image,label,score\n00.png,cat,0.9\n", "leaves it as it is"),
    ],
)
def test_no_other_file_is_replaced(photos, tmp_path, model, name, content, words):
    (tmp_path / name).write_text(content)
    outcome = run("label", photos, "--out", tmp_path / name, "--model", model, "--port", 0)
    assert outcome.status == 2 and words in outcome.err and (tmp_path / name).read_text() == content


def test_a_taken_port_too_many_images_and_none_to_read_are_refused(photos, out, model, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Try another --port" in run("label", photos, "--out", out, "--port", taken.getsockname()[1]).err
    for file in photos.iterdir():
        file.write_bytes(b"")
    assert "None of the images" in run("label", photos, "--out", out, "--model", model, "--port", 0).err
    monkeypatch.setattr(pile, "MOST_IMAGES", 59)
    with pytest.raises(InputError, match="60 images, and the limit is 59"):
        Pile.of(photos, photos)
    assert not out.exists()


def test_only_the_folders_images_are_served(client, out, tmp_path):
    (tmp_path / "tile.jpg").write_bytes(client.get("/image/tile", params={"name": "photos/deep.tif"}).content)
    with Image.open(tmp_path / "tile.jpg") as tile:
        assert tile.size == (360, 120) and np.ptp(np.asarray(tile)) > 240
    for name in ("private.png", "photos/../private.png", str(out.with_name("private.png")), "labels.csv", ""):
        assert client.get("/image/zoom", params={"name": name}).status_code == 404


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://elsewhere.test"},
        {"Origin": "http://127.0.0.1:8001"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "elsewhere.test:8000", "Origin": "http://elsewhere.test:8000"},
    ],
)
def test_other_origins_are_refused(client, headers):
    order = {"revision": client.get("/view").json()["view"]["revision"], "do": {"action": "confirm"}}
    answers = [client.get(path, headers=headers) for path in ("/view", "/image/tile?name=photos/00.png")]
    assert {answer.status_code for answer in (*answers, client.post("/act", json=order, headers=headers))} <= {400, 403}
    assert client.post("/act", json=order, headers={"Origin": "http://127.0.0.1:8000"}).json()["view"]["labelled"] == 12


def test_a_malformed_action_changes_nothing(client):
    view = client.get("/view").json()["view"]
    stranger, long = {"action": "assign", "labels": {"private.png": "cat"}}, {"action": "add", "name": "x" * 101}
    for action in (stranger, long, {"action": "add", "name": " "}, {"action": "undo"}, {"action": "erase"}, None):
        answer = client.post("/act", json={"revision": view["revision"], "do": action})
        assert answer.status_code == 422 and answer.json()["error"] and answer.json()["view"] == view
