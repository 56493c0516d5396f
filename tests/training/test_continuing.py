"""`train --from`: what it keeps of a model, and that its report allows for what that model has learned."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import spatial_cases
import torch
from command_line import run
from drawn_classes import QUICK, SHAPES, TINY_NETWORK, weights_of, write_classes
from PIL import Image

import convolva
from convolva import tasks
from convolva.errors import InputError
from convolva.inference.devices import choose_backend
from convolva.model import Model, folder
from convolva.tasks.spatial import shapes as drawn
from convolva.training import features, loop
from convolva.training.grafting import grafted
from convolva.training.trainer import Trainer

FORMAT_1 = Path(__file__).parents[1] / "model" / "format1"
FAST = {"quiet": True, "device": "torch-cpu", "precision": "float32"}  # nothing to compile


def train(data, out, **options):
    return convolva.train(data, out, **FAST | options)


def history(model):
    """Its record, what it has seen and its validation split."""
    return folder.read_history(model.path)


def findings(model, kind):
    return [finding for finding in history(model)[0].findings if finding.kind == kind]


def only(data, target, names, each=None):
    for name in names:
        (target / name).mkdir(parents=True, exist_ok=True)
        for image in sorted((data / name).iterdir())[:each]:
            shutil.copy(image, target / name)
    return target


@pytest.fixture(scope="module")
def scratch(shapes, tmp_path_factory):
    """Trained from scratch, without the first class, so that the others' rows have to move."""
    home = tmp_path_factory.mktemp("scratch")
    return train(only(shapes, home / "data", SHAPES[1:]), home / "scratch", **QUICK, flip=False)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    home = tmp_path_factory.mktemp("backbone")
    model = train(write_classes(home / "data", seed=5), home / "run", **QUICK | {"epochs": 8})
    return {"model": TINY_NETWORK, "weights": model.path / folder.WEIGHTS, "size": 24}


@pytest.fixture(scope="module")
def probe(scratch, backbone):
    return train(scratch.path.parent / "data", scratch.path.parent / "probe", **backbone, transfer="head")


@pytest.mark.parametrize(
    ("task", "settings", "layouts"),
    [  # for each raw map: the rows that all names share, and those of each name
        ("detect", {}, [(0, 1), (4, 0)] * 2),
        ("detect", {"factorised": True}, [(None, 0)] * 2 + [(0, 1)] * 2),
        ("localize", {}, [(1, 1), (12, 0)]),
        ("localize", {"loss": "squared"}, [(5, 1)]),
        ("landmarks", {}, [(0, 1), (0, 2)]),
        ("landmarks", {"loss": "squared"}, [(0, 3)]),
    ],
)
def test_known_names_get_the_same_outputs_in_any_order(task, settings, layouts):
    config = spatial_cases.config(task, ("a", "b", "c"), **settings)
    network = tasks.named(task).learner.build(config).eval()
    for parameter in network.head.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    old = Model(config, lambda: network, "", choose_backend("torch-cpu", "float32"))
    new, x = grafted(old, replace(config, names=("c", "new", "a", "newer"))).eval(), torch.randn(2, *config.shape)
    before, after = ([maps] if torch.is_tensor(maps) else maps for maps in (network(x), new(x)))
    for theirs, ours, (shared, each) in zip(before, after, layouts, strict=True):
        torch.testing.assert_close(ours[:, :shared], theirs[:, :shared])
        if each:
            theirs, ours = (one[:, shared:].unflatten(1, (-1, each)) for one in (theirs, ours))
            torch.testing.assert_close(ours[:, [0, 2]], theirs[:, [2, 0]])
            assert not any(torch.allclose(ours[:, 1], one) for one in theirs.unbind(1))


def test_a_model_from_scratch_learns_a_new_class_in_every_layer(shapes, scratch, tmp_path):
    model = train(shapes, tmp_path, **{"from": scratch})
    (record, seen, stored), (_, seen_before, stored_before) = history(model), history(scratch)
    assert model.config.names == SHAPES and record.validation["accuracy"] > 0.8
    assert (model.config.mean, model.config.resize) == (scratch.config.mean, scratch.config.resize)
    assert not torch.equal(next(model.module.parameters()), next(scratch.module.parameters()))
    assert record.recipe.lr >= 1e-3 and not record.recipe.augmentation.mirror
    assert len(record.epochs) == record.recipe.usual_epochs == history(scratch)[0].recipe.usual_epochs / 3
    assert not any("too short" in problem for problem in record.evaluations[0].verdict.problems)
    assert set(stored_before.digests) < set(stored.digests) and not set(stored.digests) & set(seen.digests)
    assert set(seen_before.digests) < set(seen.digests)


def test_at_another_size_it_still_knows_the_images_that_were_learned(scratch, tmp_path):
    old = shutil.copytree(scratch.path, tmp_path / "old")
    (old / folder.LIKENESS).unlink()
    model = train(scratch.path.parent / "data", tmp_path / "run", from_=old, size=32, epochs=1)
    assert model.config.shape == (3, 32, 32)
    assert len(history(model)[2].digests) == len(history(scratch)[2].digests)


def test_learned_images_in_a_given_split_are_named_and_scored_apart(shapes, scratch, tmp_path):
    write_classes(tmp_path / "data" / "train", each=10, seed=2, shapes=("bars", "disc"))
    write_classes(tmp_path / "data" / "test", each=5, seed=3, shapes=("bars",))
    only(shapes, tmp_path / "data" / "test", ["disc"])
    model = train(tmp_path / "data", tmp_path / "run", from_=scratch.path, epochs=1)
    record, seen, _ = history(model)
    (learned,), (dropped,), test = findings(model, "seen"), findings(model, "dropped-names"), record.evaluations[-1]
    assert len(learned.files) == history(scratch)[0].counts["disc"] and "stripes" in dropped.message
    assert test.details["without_similar"]["images"] == 35 - len(learned.files)
    assert not test.intervals and any("leak" in problem for problem in test.verdict.problems)
    assert set(history(scratch)[1].digests) < set(seen.digests)


def test_a_probe_computes_only_new_features_and_is_the_one_that_starting_again_gives(
    shapes, probe, backbone, tmp_path, monkeypatch
):
    again, computed, original = train(shapes, tmp_path / "again", **backbone, transfer="head"), [], features._computed
    monkeypatch.setattr(features, "_computed", lambda *given: computed.extend(given[3]) or original(*given))
    model = train(shapes, tmp_path / "run", from_=probe)
    assert len(computed) == 30
    evaluation = history(model)[0].evaluations[0]
    assert (evaluation.answers, evaluation.images) == ("out-of-fold", 90)
    torch.testing.assert_close(model.module.head.dense.weight, again.module.head.dense.weight, rtol=0.05, atol=0.05)


def test_features_of_other_weights_are_not_used_and_go_with_their_model(shapes, probe, tmp_path):
    assert folder.read_features(probe.path, probe.identity) and not folder.read_features(probe.path, "other")
    old = shutil.copytree(probe.path, tmp_path / "old")
    train(shapes, old, from_=old, overwrite=True, transfer="full", epochs=1)
    assert not (old / folder.FEATURES).exists()


def test_with_few_old_images_a_probe_keeps_its_rows_and_claims_no_score_on_them(shapes, probe, backbone, tmp_path):
    data = only(shapes, only(shapes, tmp_path / "data", SHAPES[:1]), SHAPES[1:], each=1)
    model, again = train(data, tmp_path / "run", from_=probe), train(data, tmp_path / "2", **backbone, transfer="head")

    def direction(one):
        """What tells the two old classes apart."""
        return one.module.head.dense.weight[-1] - one.module.head.dense.weight[-2]

    kept, lost = ((direction(one) - direction(probe)).norm() / direction(probe).norm() for one in (model, again))
    assert kept < 0.2 < 0.5 < lost
    assert not history(model)[0].validation and "no validation split" in findings(model, "split")[0].message
    with pytest.raises(InputError, match="--folds needs"):
        train(data, tmp_path / "folds", from_=probe, folds=2)


def test_images_that_only_the_last_layer_learned_stay_validation(shapes, backbone, tmp_path):
    old = train(shapes, tmp_path / "old", **backbone, transfer="full", epochs=3, lr=1e-3)
    assert history(old)[0].best.number and history(old)[2].answers == "before-refit"
    model = train(shapes, tmp_path / "run", from_=old, epochs=1)
    assert set(history(model)[2].digests) == set(history(old)[2].digests)
    assert history(model)[2].answers == "before-refit" and not findings(model, "seen")


def test_the_relatives_of_a_learned_image_are_not_drawn_for_validation(scratch, tmp_path):
    data = shutil.copytree(scratch.path.parent / "data", tmp_path / "data")
    for path in write_classes(tmp_path / "more", seed=7, shapes=SHAPES[1:]).glob("*/*.png"):
        shutil.copy(path, data / path.parent.name / f"{path.stem}-second.png")
    model = train(data, tmp_path / "run", from_=scratch, epochs=1, group=r"(\w+/\d+)")
    now, before = (history(one)[2].digests for one in (model, scratch))
    assert set(before) < set(now) and len(now) == 2 * len(before)


@pytest.mark.parametrize("task", ["classify", "detect", "localize", "landmarks"])
def test_a_folder_of_format_1_goes_on_with_a_name_changed(task, shapes, tmp_path, monkeypatch):
    old, data = convolva.load(FORMAT_1 / task), shapes
    if task != "classify":
        monkeypatch.setattr(drawn, "IMAGES", {"train": 16, "val": 6})
        monkeypatch.setattr(drawn, "_SHOWN", 0)
        data = tasks.named(task).write_demo(tmp_path / "data").data
        for labels in data.rglob("labels.*"):
            labels.write_text(labels.read_text().replace("square", "box").replace("notch", "tail"))
    model = train(data, tmp_path / "run", from_=old, epochs=1, lr=1e-9)
    assert set(model.config.names) - set(old.config.names) and model.config.task == task
    assert (model.config.resize, model.config.std) == (old.config.resize, old.config.std)
    assert model.config.settings.get("width") == old.config.settings.get("width")
    assert model.config.settings.get("overlap_across", 0) < 1
    torch.testing.assert_close(list(model.module.stages.parameters()), list(old.module.stages.parameters()))
    assert bool(findings(model, "unrecorded")) == (not (old.path / folder.SEEN).exists())


@pytest.mark.parametrize("transfer", [None, "head"])
def test_an_epoch_repeats_the_images_of_a_new_class(transfer, tmp_path, monkeypatch):
    monkeypatch.setattr(drawn, "IMAGES", {"train": 24})
    drawn.write_shapes(tmp_path / "data", lambda rng: 1, radii=(9, 20))
    labels = json.loads((file := tmp_path / "data" / "train" / "labels.json").read_text())
    labels["categories"].append({"id": 9, "name": "star"})
    for box in labels["annotations"][:2]:
        box["category_id"] = 9
    file.write_text(json.dumps(labels))
    shown, original = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *given: shown.extend(given[1].targets["classes"]) or original(*given))
    options = {"from_": FORMAT_1 / "detect", "transfer": transfer, "epochs": 2, "val": 0, "augment": False}
    model = train(tmp_path / "data", tmp_path / "run", **options)
    assert len(shown) == 2 * 28 and sum(model.config.names.index("star") in one for one in shown) == 2 * 6
    assert history(model)[0].training_images == history(model)[0].evaluations[0].images == 24


def test_it_resumes_from_elsewhere_without_the_old_folder(shapes, scratch, tmp_path, monkeypatch):
    unbroken = train(shapes, tmp_path / "unbroken", from_=scratch, epochs=3)
    shutil.copytree(scratch.path, tmp_path / "scratch")
    monkeypatch.chdir(tmp_path)
    stopped_after_an_epoch(shapes, "run", from_="scratch", epochs=3)
    shutil.rmtree("scratch")
    monkeypatch.chdir("unbroken")
    resumed = train(shapes, "../run", from_="../scratch", resume=True)
    assert weights_of(resumed.path) == weights_of(unbroken.path)
    assert history(resumed)[1].to_bytes() == history(unbroken)[1].to_bytes()


def stopped_after_an_epoch(*arguments, **options):
    original, steps = Trainer.step, iter(range(4))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "CHECKPOINT_COST", 1e9)
        patch.setattr(Trainer, "step", lambda *given: original(*given) if next(steps, None) is not None else 1 / 0)
        train(*arguments, **options)


def test_in_place_it_needs_overwrite_and_keeps_the_old_model_until_the_end(shapes, scratch, tmp_path):
    old = shutil.copytree(scratch.path, tmp_path / "old")
    with pytest.raises(InputError, match="--overwrite"):
        train(shapes, old, from_=old)
    loaded, before = convolva.load(old), {path: path.read_bytes() for path in old.iterdir()}
    stopped_after_an_epoch(shapes, old, from_=old, overwrite=True, epochs=2)
    assert before == {path: path.read_bytes() for path in before}
    assert train(shapes, old, resume=True).config.names == SHAPES
    with pytest.raises(InputError, match="has been replaced"):
        train(shapes, tmp_path / "run", from_=loaded)


@pytest.mark.parametrize("option", ["--model lenet", "--weights w.pt", "--transfer none", "--task detect"])
def test_options_that_need_another_model_are_refused(option, shapes, scratch, tmp_path):
    outcome = run("train", shapes, "--out", tmp_path / "run", "--from", scratch.path, *option.split())
    assert outcome.status == 2 and f"cannot take {option}." in outcome.err and not (tmp_path / "run").exists()


def test_a_dense_layer_on_a_map_takes_no_other_size(shapes, tmp_path):
    old = train(shapes, tmp_path / "old", model="conv 4 3x3, relu, maxpool 4, flatten, dense 3", epochs=1)
    with pytest.raises(InputError, match="only its own input of 24x24"):
        train(shapes, tmp_path / "run", from_=old, size=48)


@pytest.mark.parametrize("task", ["detect", "landmarks"])
def test_weights_of_another_task_point_to_from(task, shapes, tmp_path):
    with pytest.raises(InputError, match=f"--from .*{task}"):
        train(shapes, tmp_path, weights=FORMAT_1 / task / folder.WEIGHTS)


def test_format_1_weights_away_from_their_folder_say_which_normalisation_they_get(shapes, tmp_path, capsys):
    alone, config = shutil.copy(FORMAT_1 / "classify" / folder.WEIGHTS, tmp_path), folder.read(FORMAT_1 / "classify")[0]
    train(shapes, tmp_path / "run", model=config.network, weights=alone, size=24, transfer="head", quiet=False)
    assert "ImageNet's normalisation" in capsys.readouterr().err


def test_a_gap_in_the_record_is_passed_on_to_every_later_model(scratch, tmp_path):
    data, old = scratch.path.parent / "data", shutil.copytree(scratch.path, tmp_path / "old")
    (old / folder.SEEN).unlink()
    second = train(data, tmp_path / "2", from_=old, epochs=1)
    third = train(data, tmp_path / "3", from_=second, epochs=1)
    assert findings(third, "unrecorded")
    for evaluation in (history(third)[0].evaluations[0], third.evaluate(data, split="val")):
        assert "may have learned from these" in evaluation.headline()
        assert "No scored image" not in str(evaluation.verdict)


def test_what_the_old_input_loses_of_new_images_is_named(tmp_path):
    colour = write_classes(tmp_path / "colour")
    deep = shutil.copytree(colour, tmp_path / "deep")
    for path in colour.rglob("*.png"):
        image = Image.open(path).convert("RGB")
        image.save(path)
        Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 16).save(deep / path.relative_to(colour))
    for data, expected in ((colour, [True, False]), (deep, [False, True])):
        model = train(data, tmp_path / f"{data.name}-run", from_=FORMAT_1 / "classify", epochs=1)
        assert [bool(findings(model, kind)) for kind in ("channels", "rescaled")] == expected
