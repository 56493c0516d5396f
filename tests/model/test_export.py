"""ONNX Runtime, given nothing but the file, against `predict`."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from command_line import run
from mask_cases import same_masks
from PIL import Image
from small_models import SCRIPT, small_model

import convolva
from convolva import tasks


def resized(path, resize):
    """The metadata's steps. Also gives the way back to the original's pixels."""
    image, size = Image.open(path), np.array([resize["width"], resize["height"]])
    original = np.array(image.size)
    inner = size if resize["fit"] == "stretch" else (original * (size / original).min() + 0.5).astype(int)
    corner, canvas = (size - inner) // 2, Image.new("RGB", tuple(size), (resize["padding"],) * 3)
    _, box = image.draft(None, tuple(2 * inner)) or (None, None)
    canvas.paste(image.resize(tuple(inner), Image.Resampling.BILINEAR, box), tuple(corner))

    def back(coordinates):
        return ((coordinates.reshape(-1, 2) - corner) * original / inner).clip(0, original).ravel()

    return np.asarray(canvas), back


def same_classify(answer, out, names, threshold, back):
    assert {one["label"]: one["score"] for one in answer["top"]} == near(dict(zip(names, out["scores"], strict=True)))


def same_localize(answer, out, names, threshold, back):
    assert (answer["present"], answer["score"]) == (out["presence"] >= threshold, near(out["presence"]))
    if answer["present"]:
        assert (answer["label"], answer["box"]) == (names[out["classes"].argmax()], near(back(out["box"]), 0.02))


def same_landmarks(answer, out, names, threshold, back):
    assert np.ravel([answer["points"][name] for name in names]) == near(back(out["points"]), 0.02)
    assert [answer["scores"][name] for name in names] == near(out["scores"])


def same_detect(answer, out, names, threshold, back):
    kept, objects = out["scores"] >= threshold, answer["objects"]
    assert [one["label"] for one in objects] == [names[index] for index in out["classes"][kept]]
    assert [one["score"] for one in objects] == near(out["scores"][kept])
    assert np.ravel([one["box"] for one in objects]) == near(back(out["boxes"][kept]), 0.02)


def same_pose(answer, out, names, threshold, back):
    same_detect(answer, out, names, threshold, back)
    for one, points, scores in zip(answer["objects"], out["points"], out["point_scores"], strict=False):
        rows = [out["keypoints"].index(name) for name in one["points"]]
        assert np.ravel(list(one["points"].values())) == near(back(points[rows]), 0.02)
        assert list(one["scores"].values()) == near(scores[rows])


def near(expected, tolerance=1e-4):
    return pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("task", tasks.TASKS)
def test_the_file_alone_matches_predict(task, tmp_path_factory, tmp_path):
    small, path = small_model(task, tmp_path_factory), tmp_path / "model.onnx"
    outcome = run("export", small.folder, "--out", path)
    assert (outcome.status, outcome.err) == (0, "") and list(tmp_path.iterdir()) == [path]
    onnx.checker.check_model(path)
    assert str(Path(convolva.__file__).parent).encode() not in path.read_bytes()

    session = onnxruntime.InferenceSession(path.read_bytes())
    about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert about["task"] == task and SCRIPT in about["names"]
    assert [output.name for output in session.get_outputs()] == list(about["outputs"])
    images = [*small.images, *sorted((small.data / "test").glob("*.png"))]  # in the first seven it may find little
    printed = run("predict", small.folder, *images, "--json", "--precision", "float32").out
    answers = [json.loads(line) for line in printed.splitlines()]
    if task in ("semantic", "segment"):
        return same_masks(session, small.folder, images)
    assert printed.count("score") >= 7  # there is something to compare
    for batch in (1, len(images)):
        pixels, ways_back = zip(*(resized(one, about["resize"]) for one in images[:batch]), strict=True)
        outputs = session.run(None, {"images": np.stack(pixels)})
        for row, back in enumerate(ways_back):
            out = {name: output[row] for name, output in zip(about["outputs"], outputs, strict=True)} | about[
                "settings"
            ]
            globals()[f"same_{task}"](answers[row], out, about["names"], about["threshold"], back)


def test_a_file_that_fails_its_check_is_not_written(tmp_path_factory, tmp_path, monkeypatch):
    model = convolva.load(small_model("classify", tmp_path_factory).folder)
    decode = model.decoder.decode
    monkeypatch.setattr(model.decoder, "decode", lambda xp, maps: decode(xp, [maps[0] if xp is np else -maps[0]]))
    with pytest.raises(RuntimeError, match="nothing was exported"):
        model.export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_it_replaces_no_file_of_another_kind(tmp_path_factory):
    folder = small_model("classify", tmp_path_factory).folder
    outcome = run("export", folder, "--out", folder / "weights.safetensors")
    assert outcome.status == 2 and "not a .onnx file" in outcome.err
