import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from command_line import run
from PIL import Image

import convolva
from convolva.errors import InputError
from convolva.model import Failure


def scores_of(result):
    return {one.label: one.score for one in result.top}


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("fast", 1e-2)])
def test_scores_are_the_softmax_of_the_plain_module(run_folder, data, precision, tolerance):
    model = convolva.load(run_folder, precision=precision)
    path = data / "test" / "disc" / "00.png"
    pixels = (np.asarray(Image.open(path)) / 255 - model.config.mean) / model.config.std
    expected = model.module.double()(torch.from_numpy(pixels).permute(2, 0, 1)[None]).softmax(1)[0].tolist()
    assert scores_of(model.predict(path)[0]) == pytest.approx(
        dict(zip(model.config.names, expected, strict=True)), abs=tolerance
    )


def test_every_kind_of_source_gets_the_same_answer(run_folder, data):
    path = data / "test" / "bars" / "01.png"
    pixels = np.asarray(Image.open(path))
    model = convolva.load(run_folder)
    results = model.predict([path, str(path), Image.open(path), pixels, path.read_bytes()])
    results += model.predict(pixels) + model.predict(np.stack([pixels, pixels]))
    assert [result.image for result in results[:3]] == [str(path), str(path), "#2"]
    assert len(results) == 8
    assert all(scores_of(result) == pytest.approx(scores_of(results[0]), abs=1e-5) for result in results)


def test_results_keep_their_order_around_failures_in_many_batches(run_folder, data, tmp_path):
    model = convolva.load(run_folder)
    images = sorted((data / "test").rglob("*.png"))
    alone = {str(path): model.predict(path)[0].label for path in images}
    asked = [str(tmp_path / "missing.png") if index % 97 == 0 else str(images[index % 30]) for index in range(700)]
    results = model.predict(iter(asked))
    assert [result.image for result in results] == asked
    assert all(one.label == alone[one.image] if one.image in alone else isinstance(one, Failure) for one in results)


def test_threads_may_share_a_model(run_folder, data):
    model, images = convolva.load(run_folder), sorted((data / "test").rglob("*.png"))
    with ThreadPoolExecutor(4) as pool:
        together = [results[0] for results in pool.map(model.predict, images)]
    assert together == [model.predict(path)[0] for path in images]


def test_a_threshold_withholds_an_unsure_label(run_folder, data):
    (result,) = convolva.load(run_folder).predict(data / "test" / "disc" / "00.png", threshold=1.0)
    assert result.label is None
    assert result.top[0].score == result.score


def test_with_a_warm_cache_predict_and_eval_import_no_slow_library(run_folder, data):
    script = f"""
import sys
from convolva.cli.application import application
application()(["predict", {str(run_folder)!r}, {str(data / "test")!r}, "--json"], standalone_mode=False)
application()(["eval", {str(run_folder)!r}, {str(data)!r}], standalone_mode=False)
slow = {{"torch", "timm", "torchvision", "sklearn", "scipy", "matplotlib", "tifffile", "imagecodecs"}}
print(sorted(sys.modules.keys() & slow))
"""
    lines = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert json.loads(lines[0])["label"] in ("bars", "disc", "stripes")
    assert lines[-1] == "[]"


def test_a_plain_call_needs_no_typer_and_answers_alike(run_folder, data):
    words = ["predict", str(run_folder), "--json", str(data / "test")]
    parsed = run(*words, "--device", "cpu").out
    script = f"import sys, convolva.cli; convolva.cli.main({words}); assert 'typer' not in sys.modules"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == parsed != ""


def test_replaced_weights_never_meet_the_old_plan(run_folder, data, tmp_path):
    from safetensors.torch import load_file, save_file

    copy, image = shutil.copytree(run_folder, tmp_path / "copy"), data / "test" / "disc" / "00.png"
    before = convolva.load(copy)
    tensors = {name: tensor.clone() for name, tensor in load_file(copy / "weights.safetensors").items()}
    tensors["head.dense.bias"][2] += 1000
    save_file(tensors, copy / "weights.safetensors")
    assert convolva.load(copy).predict(image)[0].label == "stripes"
    assert before.predict(image)[0].label == "disc"


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("config.json", lambda content: content[:50], "config.json is damaged"),
        ("config.json", lambda content: b"[]", "config.json is damaged"),
        ("config.json", lambda content: content.replace(b'"format": 2', b'"format": 99'), "later release"),
        ("config.json", lambda content: content.replace(b'"bars",', b""), "does not belong"),
        ("weights.safetensors", lambda content: content[:-9], "weights.safetensors is damaged"),
        ("weights.safetensors", lambda content: content[:-8] + bytes([content[-8] ^ 1]) + content[-7:], "checksum"),
    ],
)
def test_a_damaged_folder_gets_a_message(run_folder, data, tmp_path, name, damage, words):
    copy = shutil.copytree(run_folder, tmp_path / "copy")
    (copy / name).write_bytes(damage((copy / name).read_bytes()))
    with pytest.raises(InputError, match=words):
        convolva.load(copy).predict(data / "test")


@pytest.mark.parametrize(
    "edit",
    [
        {"mean": []},
        {"std": [0, 0, 0]},
        {"network": 5},
        {"names": "ab"},
        {"threshold": "high"},
        {"threshold": 50},
        {"mean": [0.5, 0.5, float("nan")]},
        {"calibration": [1]},
        {"calibration": [float("inf"), 0]},
        {"resize": {"height": 32, "width": 32, "levels": [5, 5]}},
        {"resize": {"height": 32, "width": 0}},
        {"resize": {"height": 32, "width": 32, "fit": "crop"}},
        {"settings": {}},
        {"settings": {"multi_label": "no"}},
    ],
    ids=str,
)
def test_a_wrong_value_in_the_configuration_is_named(run_folder, data, tmp_path, edit):
    config = shutil.copytree(run_folder, tmp_path / "copy") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | edit))
    with pytest.raises(InputError, match=f"(?=.*config.json).*{next(iter(edit))}"):
        convolva.load(config.parent).predict(data / "test")


def test_a_folder_in_format_1_opens(tmp_path):
    """Written out by hand, so that no later release can drift from it unnoticed."""
    from safetensors.numpy import save_file

    config = {
        "format": 1,
        "task": "classify",
        "network": "conv 1 1x1, gap",
        "names": ["dark", "light"],
        "resize": {"height": 4, "width": 4, "fit": "stretch", "channels": 1, "levels": None},
        "mean": [0.5],
        "std": [0.25],
        "threshold": 0.0,
        "settings": {"multi_label": False},
        "pretrained": None,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = {"stages.0.conv1.weight": [[[[1]]]], "stages.0.conv1.bias": [0], "head.dense.weight": [[0], [1]]}
    tensors["head.dense.bias"] = [0, 0]
    save_file({name: np.float32(value) for name, value in tensors.items()}, tmp_path / "weights.safetensors")
    (result,) = convolva.load(tmp_path, precision="float32").predict(np.full((9, 9, 3), 255, np.uint8))
    assert (result.label, result.score) == ("light", pytest.approx(1 / (1 + np.exp(-2))))


def test_evaluation_takes_the_test_split_and_agrees_with_predictions(run_folder, data):
    model = convolva.load(run_folder)
    evaluation = model.evaluate(data)
    right = [result.label == result.image.split("/")[-2] for result in model.predict(data / "test")]
    assert (evaluation.split, evaluation.images) == ("test", 30)
    assert evaluation.metrics["accuracy"] == pytest.approx(np.mean(right))
    assert evaluation.metrics["accuracy"] >= 0.9


def test_classes_are_matched_by_name(run_folder, data, tmp_path):
    for shape in ("disc", "stripes"):
        shutil.copytree(data / "test" / shape, tmp_path / shape)
    model = convolva.load(run_folder)
    part, whole = model.evaluate(tmp_path), model.evaluate(data)
    assert part.per_name["stripes"]["recall"] == whole.per_name["stripes"]["recall"] > 0.5


def test_a_score_on_images_that_were_learned_from_says_so(run_folder, data):
    model = convolva.load(run_folder)
    trained = 90 - json.loads((run_folder / "training.json").read_text())["evaluations"][0]["images"]
    assert f"learned from {trained} of these" in model.evaluate(data / "train").notes[0]
    assert model.evaluate(data / "test").notes == []
