"""`predict --sort`."""

from dataclasses import replace
from pathlib import PurePosixPath, PureWindowsPath

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from made_up_answers import answers_for, model_for, write_photos

from convolva import Failure, InputError
from convolva.data.images import read_values
from convolva.model.inputs import listed_inputs
from convolva.model.sorting import folder_names, sorted_copies

HOSTILE = [
    "..",
    ".",
    "",
    "/etc",
    "../x",
    "a/b",
    "a_b",
    "a\\b",
    "C:x",
    "nul",
    "COM1.txt",
    "_unsure",
    "x.",
    "é" * 300,
    "\0",
]


@given(st.lists(st.text(), unique=True))
@example(HOSTILE)
def test_each_class_has_one_visible_folder_of_its_own_on_any_system(classes):
    names = list(folder_names(classes).values())
    assert len({*names, "_unsure", "_unfamiliar"}) == len(classes) + 2
    for name in names:
        assert PurePosixPath(name).parts == PureWindowsPath(name).parts == (name,) and not PureWindowsPath(name).drive
        assert name[0] != "." and name[-1] not in ". " and len(name.encode()) < 255 and "\0" not in name


def test_a_plain_name_is_kept_and_a_devices_is_not():
    assert folder_names(["a/b", "a_b", "猫 1.5", "nul"]) == {
        "a/b": "a_b-2",
        "a_b": "a_b",
        "猫 1.5": "猫 1.5",
        "nul": "_nul",
    }


@pytest.mark.parametrize("case", ["classify", "multi-label", "detect", "semantic"])
def test_each_image_goes_to_each_of_its_classes_once_and_replaces_nothing(case, tmp_path):
    model, folder = model_for(case), tmp_path / "sorted"
    answers = list(answers_for(case, listed_inputs(write_photos(tmp_path / "photos")), 0))
    answers[1] = replace(answers[1][0], unfamiliar=True), answers[1][1]
    theirs = folder / "_unfamiliar" / "a.png"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("mine")
    for _ in range(2):
        with sorted_copies(folder, model.decoder).open([*answers, (Failure("gone.png", ""), "gone.png")]) as passed:
            list(passed)
    assert theirs.read_text() == "mine"
    theirs.unlink()
    names = folder_names(model.decoder.classes)
    places = [[names[name] for name, n in result.counts().items() if n and name in names] for result, _ in answers]
    places[:2] = ["_unsure"], ["_unfamiliar"]
    wanted = [(name, read_values(one[1]).tobytes()) for one, some in zip(answers, places, strict=True) for name in some]
    assert sorted((file.parent.name, read_values(file).tobytes()) for file in folder.glob("*/*")) == sorted(wanted)
    assert {path.name for path in tmp_path.iterdir()} == {"photos", "clip.mp4", "sorted"}


def test_keypoints_are_no_classes(tmp_path):
    with pytest.raises(InputError, match="needs classes"):
        sorted_copies(tmp_path, model_for("landmarks").decoder)
