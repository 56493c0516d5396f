"""Small objects in large images, from training on crops to every file that `predict` writes."""

import csv
import json
import shutil
import signal
import subprocess
import sys
from functools import cache, partial

import numpy as np
import onnxruntime
import pytest
from command_line import run
from drawn_files import deep_png, save, tiff, write
from interruptions import train_until
from mask_cases import cells, same_masks
from PIL import Image
from pycocotools import mask as rle
from scipy import ndimage
from servers import serving
from small_models import small_model

import convolva
from convolva import tasks
from convolva.data.regions import LabelImage
from convolva.tasks.detect import tiling

pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")  # pycocotools' own use of NumPy

NETWORK = "conv 8 3x3 stride=2 pad=1, batchnorm, relu, residual 16 stride=2, residual 16 stride=2"
OPTIONS = {"model": NETWORK, "batch": 4, "lr": 0.01, "quiet": True}
OWN = {"segment": {"size": 96, "epochs": 5}, "semantic": {"size": 96, "epochs": 2}, "detect": {"epochs": 7}}
YELLOW = (250, 220, 10)


def slide(seed, shape=(200, 300), count=40):
    """Cells that are brightest in their middles, and their label image."""
    rng = np.random.default_rng(seed)
    numbers = cells(rng, shape, count, radius=6)
    inside = (numbers > 0) & (ndimage.grey_erosion(numbers, 3) == ndimage.grey_dilation(numbers, 3))
    pixels = 40 + 60 * (numbers > 0) + 25 * ndimage.distance_transform_edt(inside) + rng.normal(0, 5, shape)
    return pixels.clip(0, 255).astype(np.uint8), numbers


def write_slides(folder, task, seeds):
    for seed in seeds:
        pixels, numbers = slide(seed)
        save(folder / f"images/{seed}.png", pixels)
        coloured = np.uint8([(0, 0, 0), YELLOW])[numbers.clip(0, 1)]
        save(folder / f"masks/{seed}.png", coloured if task == "semantic" else numbers.astype(np.uint16))
    return folder


@cache
def _trained(task, home):
    with pytest.MonkeyPatch.context() as patch:  # so that such small images count as large
        for name, value in {"TILE": 96, "LARGEST_TILE": 96, "LARGEST": 96, "LOST": 0.1}.items():
            patch.setattr(tiling, name, value)
        convolva.train(write_slides(home / "data", task, range(10)), home / "run", task=task, **OPTIONS, **OWN[task])
    return home / "run"


@pytest.fixture
def trained(tmp_path_factory):
    return lambda task: _trained(task, tmp_path_factory.getbasetemp() / f"tiled-{task}")


def table(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize("task", OWN)
def test_a_larger_image_is_answered_as_well_and_alike_in_any_tiles(task, trained, tmp_path):
    model, (pixels, numbers) = convolva.load(trained(task)), slide(99, (470, 610), 200)
    assert model.config.resize.tiled and model.config.resize.shape == (96, 96, 1)
    results = [one.predict(pixels)[0] for one in (model, model.in_tiles(64), model.in_tiles(640))]
    assert [result.unfamiliar for result in results] == [False] * 3 and model.predict(pixels * 0)[0].unfamiliar
    if task == "semantic":
        assert all(
            np.count_nonzero(result.mask != (numbers > 0)) < 0.15 * np.count_nonzero(numbers) for result in results
        )
        return
    truth = np.array([region.box for region in LabelImage.of(numbers).regions().values()][1:])
    for result in results:
        errors = abs(np.array([one.box for one in result.objects])[:, None] - truth).max(2)
        assert (errors.min(0) <= 3).mean() > 0.85 and abs(len(result.objects) - 200) <= 12


@pytest.mark.parametrize("task", OWN)
def test_eval_and_explain_see_tiles_too(task, trained, tmp_path):
    folder, stored = trained(task), json.loads((trained(task) / "training.json").read_text())
    evaluation = json.loads(run("eval", folder, folder.parent / "data", "--split", "val", "--json").out)
    assert evaluation["metrics"] == stored["evaluations"][0]["metrics"] and evaluation["metrics"]["recall"] > 0.8
    pixels, numbers = slide(50)
    heat = np.asarray(convolva.load(folder).explain(np.full_like(pixels, 40) + (pixels - 40) * (numbers > 0)))[..., 0]
    assert heat[ndimage.binary_erosion(numbers, iterations=2)].mean() > 2 * heat[numbers == 0].mean()


def test_the_json_the_masks_and_the_tables_agree(trained, tmp_path):
    pixels, _ = slide(51)
    images = [save(tmp_path / "in/a.png", pixels), write(tmp_path / "in/b.png", deep_png(pixels * np.uint16(257)))]
    images += [save(tmp_path / "in/empty.jpg", np.full((50, 70), 40, np.uint8)), write(tmp_path / "in/z.png", b"no")]
    files = {"--csv": "all.csv", "--counts": "counts.csv", "--masks": "masks", "--draw": "drawn"}
    flags = [word for flag, name in files.items() for word in (flag, tmp_path / name)]
    for _ in range(2):  # it replaces its own files
        outcome = run("predict", trained("segment"), tmp_path / "in", "--json", "--pixel-size", "0.5um", *flags)
    answers, rows = list(map(json.loads, outcome.out.splitlines())), table(tmp_path / "all.csv")
    objects, mask = answers[0]["objects"], np.asarray(Image.open(tmp_path / "masks/a.png"))
    assert outcome.status == 2 and mask.dtype == np.uint16 and mask.max() == len(objects) > 30
    for number, (one, row, deep) in enumerate(zip(objects, rows, rows[len(objects) :], strict=False), 1):
        np.testing.assert_array_equal(rle.decode(one["mask"]), mask == number)
        assert list(one) == ["label", "score", "box", "area", "mask"] and one["area"] == (mask == number).sum()
        assert (float(row["area"]), row["unit"], row["mean_red"]) == (one["area"] / 4, "um", "")
        means = float(row["mean_intensity"]), float(deep["mean_intensity"]) / 257
        assert means == pytest.approx([pixels[mask == number].mean()] * 2, rel=1e-5)
    counts = [str(len(objects))] * 2 + ["0", ""]
    assert table(tmp_path / "counts.csv") == [
        {"image": str(image), "object": count, "total": count} for image, count in zip(images, counts, strict=True)
    ]
    assert Image.open(tmp_path / "masks/empty.png").size == (70, 50)
    changed = (np.asarray(Image.open(tmp_path / "drawn/a.png")) != pixels[..., None]).any(2)[20:]  # below the legend
    assert not changed[mask[20:] == 0].any() and 0.1 < changed[mask[20:] > 0].mean() < 0.5


def test_semantic_masks_have_the_training_masks_colours_and_a_row_for_each_region(trained, tmp_path):
    stack = write(tmp_path / "stack.tif", tiff(slide(52)[0], slide(53)[0]))
    outcome = run(
        "predict", trained("semantic"), stack, "--json", "--masks", tmp_path / "m", "--csv", tmp_path / "a.csv"
    )
    areas, mask = (
        json.loads(outcome.out.splitlines()[1])["areas"],
        np.asarray(Image.open(tmp_path / "m/stack.page0001.png")),
    )
    found, rows = (mask == YELLOW).all(2), [row for row in table(tmp_path / "a.csv") if row["page"] == "1"]
    assert (
        areas == {"background": (mask == 0).all(2).sum(), "foreground": found.sum()} and sum(areas.values()) == 60_000
    )
    numbers, _ = ndimage.label(found, np.ones((3, 3)))
    assert sorted(int(row["area"]) for row in rows) == sorted(np.bincount(numbers.ravel())[1:])


@pytest.mark.parametrize("task", tasks.TASKS)
def test_every_task_counts(task, tmp_path_factory, tmp_path):
    small = small_model(task, tmp_path_factory)
    assert run("predict", small.folder, *small.images, "--counts", tmp_path / "counts.csv").status == 0
    model, (header, *rows) = (
        convolva.load(small.folder),
        csv.reader((tmp_path / "counts.csv").open(encoding="utf-8-sig")),
    )
    assert [name.lstrip("'") for name in header] == ["image", *model.config.names, "total"] and "'=1+1" in header
    for (_, *counts, total), result in zip(rows, model.predict(small.images), strict=True):
        assert list(map(int, counts)) == [result.counts().get(name, 0) for name in model.config.names]
        assert int(total) == sum(map(int, counts))


def test_flags_that_do_not_apply_and_files_that_would_be_lost_are_refused(trained, tmp_path_factory, tmp_path):
    folder, other = trained("segment"), small_model("classify", tmp_path_factory).folder
    images, labels = folder.parent / "data/images", write(tmp_path / "labels.csv", "image,label\n")
    twins = save(tmp_path / "a.png"), save(tmp_path / "a.jpg")
    for arguments, words in [
        ((folder, images, "--masks", folder.parent / "data/masks"), "would overwrite"),
        ((folder, images, "--counts", labels), "would overwrite"),
        ((folder, *twins, "--masks", tmp_path / "m"), "would both be written"),
        ((folder, images, "--masks", tmp_path / "m", "--draw", tmp_path / "m"), "the same files"),
        ((folder, images, "--pixel-size", "1mm"), "--csv"),
        ((folder, images, "--tile", "8"), "32 pixels or more"),
        ((folder, images, "--tile", "99999"), "Give less"),
        ((other, images, "--tile", "256"), "does not apply"),
        ((other, images, "--masks", tmp_path / "m"), "needs masks"),
    ]:
        outcome = run("predict", *arguments)
        assert (outcome.status, outcome.out) == (2, "") and words in outcome.err


@pytest.mark.parametrize("task", ["semantic", "segment"])
def test_onnx_runtime_gives_the_same_masks_from_tiles(task, trained, tmp_path):
    convolva.load(trained(task)).export(tmp_path / "model.onnx")
    images = [
        save(tmp_path / f"{seed}.png", slide(seed, shape)[0]) for seed, shape in enumerate([(70, 90), (230, 170)])
    ]
    same_masks(onnxruntime.InferenceSession(tmp_path / "model.onnx"), trained(task), images)


def test_a_prediction_in_tiles_imports_no_torch_and_is_served(trained, tmp_path):
    image, folder = save(tmp_path / "a.png", slide(54)[0]), trained("segment")
    printed = json.loads(run("predict", folder, image, "--json").out)
    script = "import sys; from convolva.cli import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    flags = "--json", "--csv", tmp_path / "a.csv", "--masks", tmp_path / "m", "--draw", tmp_path / "d"
    assert (
        json.loads(subprocess.check_output([sys.executable, "-c", script, "predict", folder, image, *flags])) == printed
    )
    with serving(folder) as client:
        assert client.post("/predict", files={"image": image.read_bytes()}).json()["objects"] == printed["objects"]
        page = client.post("/draw", files={"image": image.read_bytes()}).text
    assert 'class="outlines"' in page and f"object: {len(printed['objects'])}" in page


def test_a_run_on_crops_resumes_exactly_but_not_with_other_masks(trained, tmp_path):
    data = shutil.copytree(trained("semantic").parent / "data", tmp_path / "data")
    with pytest.raises(KeyboardInterrupt):
        train_until(
            3, partial(signal.raise_signal, signal.SIGINT), data, tmp_path / "run", **OPTIONS, **OWN["semantic"]
        )
    content, mask = (data / "masks/0.png").read_bytes(), np.array(Image.open(data / "masks/0.png"))
    mask[100, 150] = np.subtract(YELLOW, mask[100, 150])
    save(data / "masks/0.png", mask)
    with pytest.raises(convolva.InputError, match="other images, labels"):
        convolva.train(data, tmp_path / "run", resume=True, quiet=True)
    write(data / "masks/0.png", content)
    assert (
        convolva.train(data, tmp_path / "run", resume=True, quiet=True).identity
        == convolva.load(trained("semantic")).identity
    )


@pytest.mark.parametrize("task", ["segment", "detect"])
def test_going_on_keeps_the_tiles_and_what_was_learned(task, trained, tmp_path):
    old, data = convolva.load(trained(task)), write_slides(tmp_path / "data", task, range(20, 24))
    new = convolva.train(data, tmp_path / "run", from_=old, epochs=1, lr=1e-5, quiet=True)
    assert new.config.resize == old.config.resize and new.evaluate(data).metrics["mAP50"] > 0.8


def test_folds_keep_answers_of_any_length_for_eval_to_repeat(tmp_path):
    data = write_slides(tmp_path / "data", "semantic", range(4))
    model = convolva.train(data, tmp_path / "run", folds=2, size=96, epochs=1, **OPTIONS)
    stored = json.loads((tmp_path / "run/training.json").read_text())["evaluations"][0]
    assert stored["answers"] == "out-of-fold" and model.evaluate(data, "val").json()["metrics"] == stored["metrics"]


@pytest.mark.parametrize("task", ["semantic", "segment"])
def test_good_parts_alone_are_scored_by_their_false_alarms(task, trained, tmp_path):
    for seed in (60, 61):
        save(tmp_path / f"images/{seed}.png", slide(seed, count=3)[0])
        save(tmp_path / f"masks/{seed}.png", np.zeros((200, 300), np.uint8))
    outcome = run("eval", trained(task), tmp_path, "--json", "--report", tmp_path / "a.html")
    assert outcome.status == 0 and json.loads(outcome.out)["metrics"]["precision"] == 0


def test_measuring_takes_only_the_image_that_was_predicted(trained):
    (result,) = convolva.load(trained("segment")).predict(pixels := slide(62)[0])
    with pytest.raises(convolva.InputError, match="with its unit"):
        result.measure(pixel_size=0.5)
    with pytest.raises(convolva.InputError, match="that image has 600 x 200"):
        result.measure(np.tile(pixels, 2))
