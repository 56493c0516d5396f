"""Whether an image is unlike the training images: in answers, the table, the folder and an export."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from command_line import run
from drawn_classes import QUICK, write_classes
from PIL import Image
from scipy.spatial.distance import mahalanobis
from sklearn.decomposition import PCA

import convolva
from convolva.inference.familiarity import appearance, directions
from convolva.training.familiarity import FALSE_ALARMS, choose_cutoff, fit_bounds, fit_gaussian

FILE = "familiarity.safetensors"
BLANK = np.full((24, 24, 3), 45, np.uint8)
NOISE = np.random.default_rng(0).integers(0, 2, (10, 24, 24, 3), np.uint8) * 255


def test_distances_are_scipys_under_the_covariance_of_scikit_learns_components():
    rng = np.random.default_rng(0)
    features = (5 + rng.normal(size=(400, 10)) * [3, 2, 1, *[0.2] * 7]).astype(np.float32)
    points = directions(np, features).astype(float)
    pca = PCA(3).fit(points)
    narrow = pca.noise_variance_ + 0.1 * points.var(0, ddof=1).mean()
    covariance = pca.components_.T * pca.explained_variance_ @ pca.components_ + narrow * np.eye(10)
    expected = [mahalanobis(one, pca.mean_, narrow * np.linalg.inv(covariance)) for one in points[:20]]
    assert fit_gaussian(features, 3).distances(np, features[:20]) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("drawn_together", "most"), [(1, FALSE_ALARMS), (0.5, 0.05)])
def test_the_cutoff_holds_for_new_images_even_where_the_learned_ones_are_nearer(drawn_together, most):
    """Twenty validation images tell only roughly by how much."""
    rng = np.random.default_rng(0)
    cutoffs = [choose_cutoff(drawn_together * rng.uniform(1, 2, 200), rng.uniform(1, 2, 20)) for _ in range(200)]
    assert 0.002 < np.clip(2 - np.array(cutoffs), 0, 1).mean() < most


def test_a_blank_frame_is_out_of_bounds_even_in_a_letterbox():
    def padded(images):
        return np.pad(images, ((0, 0), (5, 5), (0, 0), (0, 0)), constant_values=114)

    lowest, _ = fit_bounds([padded(BLANK + NOISE // 255)])
    assert (appearance(np, padded(BLANK[None])) < lowest).any()


def test_features_that_tell_nothing_still_leave_colour_and_contrast(run_folder, data):
    familiarity = replace(convolva.load(run_folder).familiarity, cutoff=np.inf)
    own = np.stack([*map(Image.open, sorted(data.glob("test/*/*.png")))])

    def flagged(images):
        features = np.ones((len(images), len(familiarity.gaussian.mean)), np.float32)
        return familiarity.outputs(np, images, features)["unfamiliar"]

    grey, faint, red = own[..., [1, 1, 1]], own // 4 + 40, own | np.uint8([224, 0, 0])
    assert not flagged(own).any() and not flagged(own // 10 * 9).any()
    assert all(flagged(images).all() for images in (grey, faint, red))


def test_it_flags_strange_images_and_few_of_its_own_kind(run_folder, data):
    model = convolva.load(run_folder)
    assert sum(one.json()["unfamiliar"] for one in model.predict(data / "test")) <= 3
    assert all(one.unfamiliar and "unfamiliar:" in one.line() for one in model.predict([BLANK, *NOISE]))


def test_a_dozen_grey_images_with_copies_are_enough(tmp_path):
    for path in sorted(write_classes(tmp_path / "data", each=4).rglob("*.png")):
        Image.open(path).convert("L").save(path)
        for copy in range(3):
            shutil.copy(path, path.with_stem(f"{path.stem}-{copy}"))
    model = convolva.train(tmp_path / "data", tmp_path / "run", **QUICK | {"epochs": 10})
    assert np.mean([one.unfamiliar for one in model.predict(write_classes(tmp_path / "new", seed=1))]) < 0.25
    assert all(one.unfamiliar for one in model.predict([BLANK, *NOISE]))


def test_the_table_ends_with_it_and_eval_counts_it(run_folder, data, tmp_path):
    images, table = shutil.copytree(data / "test", tmp_path / "images"), tmp_path / "answers.csv"
    Image.fromarray(BLANK).save(images / "bars/00.png")
    run("predict", run_folder, images, "--csv", table)
    header, *rows = csv.reader(table.read_text("utf-8-sig").splitlines())
    flags = [row[-1] for row in rows]
    assert (header[-1], flags[0], set(flags)) == ("unfamiliar", "true", {"true", "false"})
    assert f"unlike the training images: {flags.count('true')}." in run("eval", run_folder, images).out


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: x[:-200] + bytes(8) + x[-192:]])
def test_a_damaged_file_is_refused_and_the_model_works_without_it(run_folder, tmp_path, damage):
    folder = shutil.copytree(run_folder, tmp_path / "run")
    (folder / FILE).write_bytes(damage((folder / FILE).read_bytes()))
    with pytest.raises(convolva.InputError, match=f"{FILE} is damaged"):
        convolva.load(folder)
    (folder / FILE).unlink()
    assert "unfamiliar" not in convolva.load(folder).predict(BLANK)[0].json()


def test_an_old_folder_cannot_tell(run_folder, tmp_path):
    old = shutil.copytree(Path(__file__).parent / "format1/classify", tmp_path / "old")
    outcome = run("export", old, "--out", tmp_path / "model.onnx", "--unfamiliar")
    assert outcome.status == 2 and "leave out --unfamiliar" in outcome.err
    shutil.copy(run_folder / FILE, old)
    outcome = run("predict", old, old / "picture.png", "--json")
    assert outcome.status == 0 and '"unfamiliar"' not in outcome.out and "other weights" in outcome.err


def test_onnx_runtime_flags_the_same_images(run_folder, data, tmp_path):
    assert run("export", run_folder, "--out", tmp_path / "model.onnx", "--unfamiliar").status == 0
    images = np.stack([*map(Image.open, sorted(data.glob("test/*/*.png"))), BLANK, *NOISE])
    (flags,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["unfamiliar"], {"images": images})
    assert flags.tolist() == [one.unfamiliar for one in convolva.load(run_folder, precision="float32").predict(images)]


def test_the_export_check_finds_a_fault_that_shows_only_at_batch_1(run_folder, tmp_path, monkeypatch):
    model = convolva.load(run_folder)
    decode = model.decoder.decode
    monkeypatch.setattr(
        model.decoder, "decode", lambda xp, maps: decode(xp, maps if xp is torch or len(maps[0]) > 1 else [-maps[0]])
    )
    with pytest.raises(RuntimeError, match="nothing was exported"):
        model.export(tmp_path / "model.onnx")
