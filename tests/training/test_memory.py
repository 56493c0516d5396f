"""Under a pretended limit, which these runs would pass by little enough to do no harm if they began."""

import json

import pytest
from command_line import run
from drawn_classes import QUICK

import convolva
from convolva import tasks
from convolva.errors import InputError
from convolva.tasks.classify import recipes
from convolva.training import preparing

WIDE = "conv 256 3x3 same, bn, relu, conv 8 1x1, gap"


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
@pytest.mark.parametrize(
    "options",
    [{"size": 256}, {"size": 200, "batch": 10**6}, {"model": "dense 20000, relu, dense 20, relu", "size": 32}],
)
def test_a_run_that_cannot_fit_is_refused_before_any_image_is_decoded(
    shapes, tmp_path, spare_memory, monkeypatch, device, options
):
    monkeypatch.delattr(preparing, "prepare")
    spare_memory(500e6)
    with pytest.raises(InputError, match=r"needs at least .*B of memory, and the cgroup allows .* --size or --batch"):
        convolva.train(shapes, tmp_path / "run", device=device, **QUICK | {"model": WIDE} | options)
    assert not (tmp_path / "run").exists()


def test_a_batch_larger_than_the_data_is_no_reason_to_refuse(shapes, tmp_path, spare_memory):
    spare_memory(500e6)
    assert convolva.train(shapes, tmp_path, **QUICK | {"batch": 10**9, "epochs": 1}).config.names


def test_a_linear_probe_runs_where_fine_tuning_could_not(shapes, tmp_path, spare_memory, monkeypatch, capsys):
    convolva.train(shapes, tmp_path / "first", **QUICK | {"model": WIDE, "epochs": 1})
    options = {"model": WIDE, "weights": tmp_path / "first" / "weights.safetensors", "size": 96, "batch": 128}
    spare_memory(400e6)
    with pytest.raises(InputError, match="needs at least"):
        convolva.train(shapes, tmp_path / "full", transfer="full", quiet=True, **options)
    monkeypatch.setattr(recipes, "NEARLY_PERFECT", 0)
    assert convolva.train(shapes, tmp_path / "head", **options).config.names
    assert "can finish only if a linear probe proves enough" in capsys.readouterr().err


def test_a_detector_is_refused_too(tmp_path, spare_memory):
    (tmp_path / "data").mkdir()
    data = tasks.named("detect").write_demo(tmp_path / "data").data
    spare_memory(300e6)
    outcome = run("train", data, "--out", tmp_path / "run", "--model", WIDE, "--size", 640)
    assert outcome.status == 2 and "640x640 pixels needs at least" in outcome.err


def test_a_model_from_a_larger_computer_is_summarised_and_cannot_be_run(shapes, tmp_path, spare_memory):
    convolva.train(shapes, tmp_path, **QUICK | {"model": WIDE, "epochs": 1})
    config = json.loads((tmp_path / "config.json").read_text())
    config["resize"] |= {"height": 1200, "width": 1200}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spare_memory(300e6)
    assert run("summary", tmp_path).status == 0
    predict = "predict", tmp_path, shapes / "disc" / "00.png"
    on_torch = *predict, "--device", "torch-cpu"
    for command in (predict, on_torch, ("export", tmp_path, "--out", tmp_path / "a.onnx")):
        outcome = run(*command)
        assert outcome.status == 2 and "needs at least" in outcome.err
