"""The files of `predict` together, from the command line and from Python, and the feature vectors."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from command_line import run
from films import film, pictures
from small_models import small_model

import convolva
from convolva import InputError
from convolva.data.tiles import Scene


def test_embeddings_are_what_pytorch_gives_the_last_layer(run_folder, data):
    model, images = convolva.load(run_folder, precision="float32"), sorted(data.glob("test/*/0[01].png"))
    pixels = (
        np.stack([model.config.resize.load(image)[0] for image in images]) * model.config.scale + model.config.shift
    )
    taken = []
    model.module.head.dense.register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0]))
    with torch.no_grad():
        model.module(torch.from_numpy(pixels).permute(0, 3, 1, 2))
    np.testing.assert_allclose(model.embed(images), taken[0].numpy(), atol=1e-4, strict=True)
    assert model.embed([]).shape == (0, taken[0].shape[1])
    with pytest.raises(InputError, match=r"gone\.png: there is no such file"):
        model.embed([images[0], "gone.png"])


def test_the_file_has_a_row_for_each_image_or_frame_that_can_be_read(run_folder, data, tmp_path):
    inputs, file = [str(data / "test/disc/00.png"), str(film(tmp_path / "a.mp4", pictures(3)))], tmp_path / "new/e.npz"
    for _ in range(2):
        assert run("predict", run_folder, "gone.png", *inputs, "--every", 2, "--embeddings", file).status == 2
    with np.load(file) as saved:
        assert (saved["images"].tolist(), saved["frames"].tolist()) == ([*inputs, inputs[1]], [-1, 0, 2])
        np.testing.assert_allclose(saved["embeddings"], convolva.load(run_folder).embed(inputs, every=2), atol=1e-2)
    np.savez(file, images=[1], embeddings=[[2.0]])
    assert "would overwrite" in run("predict", run_folder, inputs[0], "--embeddings", file).err


def test_keywords_write_what_the_flags_do_without_pytorch(run_folder, data, tmp_path):
    files = {"sort": "sorted", "labels": "labels", "csv": "a.csv", "embeddings": "e.npz", "draw": "drawn"}
    flags = [part for name, file in files.items() for part in (f"--{name}", tmp_path / "flags" / file)]
    assert run("predict", run_folder, data / "test", *flags, "--format", "csv").status == 0
    keywords = {name: str(tmp_path / "keywords" / file) for name, file in files.items()}
    script = (
        f"import convolva, sys; model = convolva.load({str(run_folder)!r}); images = {str(data / 'test')!r}\n"
        f"assert len(model.predict(images, format='csv', **{keywords})) == len(model.embed(images)) == 30\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    first, second = ({one.relative_to(root) for one in root.rglob("*")} for root in tmp_path.iterdir())
    assert first == second and len(first) > 90
    checked = run("check", tmp_path / "flags/labels")
    assert "30 images" in checked.out and "a model's answers, which nobody has corrected" in checked.out


@pytest.mark.parametrize("flags", [("--sort", "out"), ("--labels", "out", "--format", "labelme")])
def test_a_second_run_knows_its_copies_among_its_inputs(flags, run_folder, data, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(data / "test/disc", tmp_path / "photos"))
    assert run("predict", run_folder, ".", *flags).status == 0
    first = set(tmp_path.rglob("*"))
    assert run("predict", run_folder, ".", *flags).status == 0 and set(tmp_path.rglob("*")) == first


def test_in_tiles_an_image_has_the_mean_of_their_vectors(tmp_path_factory):
    small = small_model("detect", tmp_path_factory)
    model = convolva.load(small.folder, precision="float32", tile=128)
    scene = Scene.of(model.config.resize, small.images[-1])
    tiles = model.features(scene.cut(scene.layout.corners))
    assert len(tiles) > 4
    np.testing.assert_allclose(model.embed(small.images[-1]), tiles.mean(0, keepdims=True), atol=1e-5, strict=True)


def test_keywords_need_paths_and_their_right_names(run_folder, tmp_path):
    model = convolva.load(run_folder)
    with pytest.raises(InputError, match="#0 is not"):
        model.predict(np.zeros((9, 9, 3), "u1"), sort=tmp_path)
    with pytest.raises(InputError, match="no keyword sorted"):
        model.predict("a.png", sorted=tmp_path)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("--csv", "out/day/aDLC_Convolva.csv"), ("--labels", "out", "--format", "deeplabcut")),
        (("--counts", "out/day"), ("--labels", "out", "--format", "deeplabcut")),
        (("--csv", "out/labels/b/frame_000001.txt"), ("--labels", "out", "--format", "yolo")),
        (("--draw", "out"), ("--explain", "elsewhere/../out")),
        (("--csv", "out/_unsure/a.csv"), ("--sort", "out")),
        (("--counts", "out"), ("--embeddings", "out/e.npz")),
    ],
)
def test_outputs_that_clash_are_refused_before_anything_is_made(first, second, tmp_path_factory, tmp_path, monkeypatch):
    folder = small_model("pose", tmp_path_factory).folder
    monkeypatch.chdir(tmp_path)
    (tmp_path / "day").mkdir()
    outcome = run("predict", folder, film("day/a.mp4", pictures(2)), film("b.mp4", pictures(2)), *first, *second)
    assert (outcome.status, outcome.out) == (
        2,
        "",
    ) and f"{first[0]} and {second[0]} would write the same" in outcome.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b.mp4", "day"]


def test_a_score_on_uncorrected_answers_is_not_approved(run_folder, data, tmp_path):
    model = convolva.load(run_folder)
    model.predict(data / "test", labels=tmp_path, format="labelme")
    verdict = model.evaluate(tmp_path).json()["verdict"]
    assert not verdict["approved"] and "nobody has corrected" in " ".join(verdict["problems"])
