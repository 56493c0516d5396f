"""One set of poses, as each tool saves it. SLEAP's files are written by sleap-io."""

import json
import sys

import numpy as np
import pytest
import sleap_io
from films import decoded, film, pictures
from PIL import Image

from convolva import tasks
from convolva.data.formats import read_dataset
from convolva.data.images import read_image
from convolva.data.instances import keypoint_table
from convolva.errors import InputError

NAMES, FRAMES = ["head", "port", "starboard"], [3, 4, 17]
POINTS = np.random.default_rng(0).uniform(5, 45, (3, 2, 3, 2)).round(1)  # frames, animals, keypoints
POINTS[1, 1, 2] = np.nan


def images(folder):
    folder.mkdir(parents=True)
    for number, pixels in zip(FRAMES, pictures(3), strict=True):
        Image.fromarray(pixels).save(folder / f"img{number:03}.png")
    return sorted(folder.iterdir())


def coco(root):
    listed = [{"id": index, "file_name": path.name} for index, path in enumerate(images(root / "images"))]
    triples = np.nan_to_num(np.concatenate([POINTS, 2 + 0 * POINTS[..., :1]], -1))
    annotations = [
        {"image_id": frame, "category_id": 1, "keypoints": triples[frame, animal].ravel().tolist()}
        for frame, animal in np.ndindex(3, 2)
    ] + [{"image_id": 0, "category_id": 2, "bbox": [1, 1, 9, 9]}]
    categories = [{"id": 1, "name": "animal", "keypoints": NAMES}, {"id": 2, "name": "bowl"}]
    (root / "labels.json").write_text(
        json.dumps({"images": listed, "annotations": annotations, "categories": categories})
    )


def yolo(root):
    (root / "labels").mkdir()
    for path, frame in zip(images(root / "images"), POINTS / (64, 48), strict=True):
        rows = (np.nan_to_num(np.c_[one, 2 + 0 * one[:, 0]]).ravel() for one in frame)
        text = (f"0 0.5 0.5 0.9 {0.9 + place / 20} {' '.join(map(str, row))}" for place, row in enumerate(rows))
        (root / "labels" / f"{path.stem}.txt").write_text("\n".join(text))
    (root / "data.yaml").write_text(f"train: images\nnames: [animal]\nkpt_shape: [3, 3]\nkpt_names: {{0: {NAMES}}}\n")


def deeplabcut(root):
    columns = [(who, name, axis) for who in ("a", "b") for name in NAMES for axis in "xy"]
    headers = zip(
        ("individuals", "bodyparts", "coords"),
        *columns,
        ("single", "corner", "x"),
        ("single", "corner", "y"),
        strict=True,
    )
    rows = [["scorer", *["me"] * 14], *headers]
    for path, frame in zip(images(root / "labeled-data/cage"), POINTS, strict=True):
        rows.append([path.relative_to(root), *("" if np.isnan(x) else x for x in frame.ravel()), 1, 1])
    (root / "labeled-data/cage/CollectedData_me.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))


def sleap(root, written=None, frames=FRAMES, name="labels.v001.slp", **options):
    if not (root / "clip.mp4").exists():
        film(root / "clip.mp4", pictures(20), g="6")
    skeleton = sleap_io.Skeleton(list(NAMES), symmetries=[("port", "starboard")])
    video = sleap_io.Video(written or str(root / "clip.mp4"), open_backend=not isinstance(written, str))
    labelled = [
        sleap_io.LabeledFrame(video, number, [sleap_io.Instance.from_numpy(one - 0.5, skeleton) for one in frame])
        for number, frame in zip(frames, POINTS, strict=True)
    ]
    guessed = sleap_io.PredictedInstance.from_numpy(POINTS[0, 0], skeleton, point_scores=np.ones(3), score=1)
    labels = sleap_io.Labels([*labelled, sleap_io.LabeledFrame(video, 9, [guessed])])
    sleap_io.save_slp(labels, str(root / name), verbose=False, **options)


def sleap_moved(root):
    sleap(root, "C:\\Users\\someone\\videos\\clip.mp4")


def sleap_package(root):
    sleap(root, name="labels.pkg.slp", embed="user")
    (root / "clip.mp4").unlink()


def sleap_images(root):
    sleap(root, list(map(str, images(root / "images"))), frames=range(3))


def said(dataset):
    return " ".join(finding.message for finding in dataset.findings)


@pytest.mark.parametrize("write", [coco, yolo, deeplabcut, sleap, sleap_moved, sleap_package, sleap_images])
def test_several_animals_choose_pose_and_keep_every_point(write, tmp_path):
    write(tmp_path)
    dataset = read_dataset(tmp_path)
    assert (tasks.choose(dataset).name, dataset.names, list(dataset.keypoints)) == ("pose", ("animal",), NAMES)
    for one, expected in zip(dataset.samples, POINTS, strict=True):
        found = keypoint_table(one.objects, NAMES)[..., :2]
        np.testing.assert_allclose(found[found[:, 0, 0].argsort()], expected[expected[:, 0, 0].argsort()], atol=1e-4)
    assert tasks.choose(read_dataset(tmp_path, "points"), "landmarks").name == "landmarks"
    assert {coco: "bowl", deeplabcut: "corner belong to no animal", yolo: "poses"}.get(write, "predictions") in said(
        dataset
    )


@pytest.mark.parametrize("write", [coco, yolo, sleap, deeplabcut])
def test_an_image_that_is_known_to_be_empty_is_a_negative_example(write, tmp_path):
    write(tmp_path)
    if write is sleap:
        labels = sleap_io.load_slp(tmp_path / "labels.v001.slp")
        labels.append(sleap_io.LabeledFrame(labels.video, 12, is_negative=True))
        sleap_io.save_slp(labels, str(tmp_path / "labels.v002.slp"), verbose=False)
    else:
        first = next(tmp_path.rglob("*.png"))
        Image.new("RGB", (64, 48)).save(first.with_name("empty.png"))
    if write is coco:
        labels = json.loads((tmp_path / "labels.json").read_text())
        labels["images"].append({"id": 9, "file_name": "empty.png"})
        (tmp_path / "labels.json").write_text(json.dumps(labels))
    if write is yolo:
        (tmp_path / "labels/empty.txt").touch()
    if write is deeplabcut:  # which has an empty row for each frame that is still to be labelled
        with next(tmp_path.rglob("*.csv")).open("a") as file:
            file.write("\nlabeled-data/cage/empty.png" + "," * 14)
    for kind in (None, "poses", "boxes", "points"):
        empty = sum(not one.instances for one in read_dataset(tmp_path, kind).samples)
        assert empty == (write is not deeplabcut and kind != "points")


def test_sleap_gives_the_frames_that_were_labelled_and_its_symmetries(tmp_path):
    sleap(tmp_path, frames=[0, 1, 2])
    sleap(tmp_path, name="labels.v002.slp")
    dataset, frames = read_dataset(tmp_path), decoded(tmp_path / "clip.mp4")
    assert dataset.mirror == (0, 2, 1) and [one.moment.frame for one in dataset.samples] == FRAMES
    np.testing.assert_array_equal([read_image(one.image) for one in dataset.samples], [frames[n][1] for n in FRAMES])
    assert dataset.samples[0].name == f"{tmp_path / 'clip.mp4'}, frame 3"


def test_sleap_names_what_it_lacks(tmp_path, monkeypatch):
    sleap(tmp_path, frames=[3, 4, 25])
    assert len(read_dataset(tmp_path).samples) == 2 and "frame 25 of" in said(read_dataset(tmp_path))
    sleap(tmp_path, "elsewhere/other.mp4")
    with pytest.raises(InputError, match=r"other\.mp4: .* names this video, which is not here"):
        read_dataset(tmp_path)
    (tmp_path / "labels.v001.slp").write_bytes(b"words")
    with pytest.raises(InputError, match="not a whole SLEAP file"):
        read_dataset(tmp_path)
    monkeypatch.setitem(sys.modules, "sleap_io", None)
    with pytest.raises(InputError, match=r"convolva\[sleap\]"):
        read_dataset(tmp_path)
