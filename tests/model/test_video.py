"""`predict` on videos, with everything that it writes."""

import csv
import json
import sys

import numpy as np
import pandas as pd
import pytest
from browser import chromium, visit
from command_line import run
from films import decoded, film, pictures
from PIL import Image
from small_models import SCRIPT, small_model

import convolva
from convolva import tasks


def drifting(small, path, count=12, size=(97, 95), **options):
    """A test image that moves by a pixel a frame, in odd sides and without loss."""
    model, images = convolva.load(small.folder), sorted((small.data / "test").glob("*.png"))
    image = Image.open(max(zip(model.predict(images), images, strict=True), key=lambda one: len(one[0].describe()))[1])
    frames = [np.roll(np.asarray(image.convert("RGB").resize(size)), now // 2, 1) for now in range(count)]
    return film(path, frames, "png", "rgb24", **options), frames


def lines(*arguments):
    outcome = run("predict", *arguments, "--json")
    assert outcome.status == 0, outcome.err
    return list(map(json.loads, outcome.out.splitlines()))


def table(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("task", tasks.TASKS)
def test_a_frame_gets_the_answer_of_its_png_and_every_output(task, tmp_path_factory, tmp_path):
    small, times = small_model(task, tmp_path_factory), [0, 0.1, 0.15, 0.5, 0.52, 1]
    video, frames = drifting(small, tmp_path / "a.mov", 6, times=times)
    for number, pixels in enumerate(frames[::2]):
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    outputs = {"--csv": "a.csv", "--counts": "n.csv", "--draw": "drawn", "--explain": "why"}
    found = lines(
        small.folder, video, "--every", 2, *(x for flag, name in outputs.items() for x in (flag, tmp_path / name))
    )
    assert [(one.pop("image"), one.pop("frame"), one.pop("time")) for one in found] == [
        (str(video), number, times[number]) for number in (0, 2, 4)
    ]
    stills = lines(small.folder, *sorted(tmp_path.glob("*.png")))
    assert found == [{key: value for key, value in one.items() if key != "image"} for one in stills]
    for name in ("a.csv", "n.csv"):
        assert {(row["frame"], row["time"]) for row in table(tmp_path / name)} == {
            ("0", "0.0"),
            ("2", "0.15"),
            ("4", "0.52"),
        }
    for folder in ("drawn", "why"):
        shown = decoded(tmp_path / folder / "a.mov.mp4")
        assert [time for time, _ in shown] == pytest.approx(times[::2]) and shown[0][1].shape == (96, 98, 3)


@pytest.mark.parametrize("task", ["detect", "segment", "pose"])
def test_tracked_objects_have_ids_in_every_output(task, tmp_path_factory, tmp_path):
    small = small_model(task, tmp_path_factory)
    video, _ = drifting(small, tmp_path / "a.mov")
    outcome = run(
        "predict", small.folder, video, "--track", "--json", "--csv", tmp_path / "a.csv", "--draw", tmp_path / "d"
    )
    found = [one["id"] for line in outcome.out.splitlines() for one in json.loads(line)["objects"]]
    assert len(found) > 4 * len(set(found)) and set(found) == set(range(1, max(found) + 1))
    assert [int(row["id"]) for row in table(tmp_path / "a.csv") if row["id"]] == found
    counts = outcome.err.split(": ", 1)[1].split(", ")
    assert sum(int(one.split()[0]) for one in counts) == max(found)
    assert [
        one.id for result in convolva.load(small.folder).stream(video, track=True) for one in result.objects
    ] == found


def test_masks_of_a_video_go_in_a_folder(tmp_path_factory, tmp_path):
    small = small_model("segment", tmp_path_factory)
    video, _ = drifting(small, tmp_path / "a.mov", 3)
    for _ in range(2):
        assert run("predict", small.folder, video, "--masks", tmp_path / "masks").status == 0
    for result in convolva.load(small.folder).predict(video):
        np.testing.assert_array_equal(Image.open(tmp_path / f"masks/a/frame{result.frame:06}.png"), result.mask)


@pytest.mark.parametrize(("task", "levels"), [("landmarks", 3), ("pose", 4)])
def test_the_table_for_deeplabcut_has_a_row_for_every_frame(task, levels, tmp_path_factory, tmp_path):
    """It is read as DeepLabCut's own `convertcsv2h5` reads one."""
    small = small_model(task, tmp_path_factory)
    video, _ = drifting(small, tmp_path / "clip.mov")
    for _ in range(2):
        found = lines(small.folder, video, "--every", 2, "--labels", tmp_path / "dlc", "--format", "deeplabcut")
    read = pd.read_csv(tmp_path / "dlc/clipDLC_Convolva.csv", header=list(range(levels)), index_col=0)["Convolva"]
    assert read.columns.names == ["individuals", "bodyparts", "coords"][4 - levels :]
    assert list(read.index) == list(range(12)) and read.iloc[1::2].isna().all(axis=None)
    subjects = [(line["frame"], one) for line in found for one in line.get("objects", [line])]
    for frame, one in subjects:
        row = read.loc[frame][f"individual{one['id']}"] if "id" in one else read.loc[frame]
        assert list(row["left_wing"]) == [*one["points"]["left_wing"], one["scores"]["left_wing"]]
    assert len(subjects) >= 6


def test_a_browser_plays_the_drawing_and_shows_the_page(tmp_path_factory, tmp_path):
    small = small_model("pose", tmp_path_factory)
    video, _ = drifting(small, tmp_path / "a&b.mov", 40)
    lines(small.folder, video, "--draw", tmp_path, "--report", tmp_path / "a.html")
    with chromium() as browser, visit(browser, (tmp_path / "a.html").as_uri(), width=360) as page:
        text = page.inner_text("body")
        assert all(part in text for part in ("a&b.mov", "40 frames", SCRIPT, "Trajectories", "Counts over time"))
        assert (page.locator("script").count(), page.locator("a[download]").count()) == (0, 8)
        assert page.locator(".paths polyline").count() > 0
        player = browser.new_page()
        player.goto((tmp_path / "a&b.mov.mp4").as_uri())
        player.wait_for_function("document.querySelector('video').readyState >= 2")
        assert player.evaluate("(v => [v.videoWidth, v.duration])(document.querySelector('video'))") == pytest.approx(
            [98, 1.6]
        )


def test_a_cut_file_gives_its_frames_an_error_line_and_a_drawing(tmp_path_factory, tmp_path):
    folder, video = small_model("classify", tmp_path_factory).folder, film(tmp_path / "a.mkv", pictures(50))
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    outcome = run("predict", folder, video, "--json", "--draw", tmp_path / "d", "--report", tmp_path / "a.html")
    *whole, last = map(json.loads, outcome.out.splitlines())
    assert outcome.status == 2 and "ends in the middle" in last["error"]
    assert len(decoded(tmp_path / "d/a.mkv.mp4")) == len(whole) > 5 and "cut off" in (tmp_path / "a.html").read_text()


def test_ctrl_c_leaves_the_page_and_the_table_of_the_frames_so_far(tmp_path_factory, tmp_path, monkeypatch):
    folder, video = small_model("classify", tmp_path_factory).folder, film(tmp_path / "a.mp4", pictures(20))
    arguments, printed = ("predict", folder, video, "--report", tmp_path / "a.html", "--csv", tmp_path / "a.csv"), []
    assert run(*arguments).status == 0 and "interrupted" not in (tmp_path / "a.html").read_text(encoding="utf-8")

    def until_the_sixth(line):
        printed.append(line)
        if len(printed) == 6:
            raise KeyboardInterrupt
        return line

    monkeypatch.setattr("convolva.cli.answers.printable", until_the_sixth)
    assert run(*arguments).status == 130
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "interrupted" in page and "Answers for 5 frames" in page and len(table(tmp_path / "a.csv")) == 5


@pytest.mark.parametrize("flag", ["--csv", "--counts"])
@pytest.mark.parametrize("name", ["dlc", "dlc/clipDLC_Convolva.csv"])
def test_a_table_in_the_place_of_deeplabcuts_is_refused_before_any_answer(flag, name, tmp_path_factory, tmp_path):
    folder, video = small_model("pose", tmp_path_factory).folder, film(tmp_path / "clip.mp4", pictures(2))
    arguments = ("predict", folder, video, "--labels", tmp_path / "dlc", "--format", "deeplabcut")
    outcome = run(*arguments, flag, tmp_path / name)
    assert (outcome.status, outcome.out) == (2, "") and f"{flag} and --labels would write the same" in outcome.err
    assert run(*arguments, flag, tmp_path / "dlc/all.csv", "--draw", tmp_path / "dlc").status == 0


def test_the_page_tells_namesakes_apart_and_names_what_is_unreadable(tmp_path_factory, tmp_path):
    folder, videos = small_model("classify", tmp_path_factory).folder, [tmp_path / name / "a.mp4" for name in "xyz"]
    for video in videos:
        video.parent.mkdir()
        film(video, pictures(2))
    assert run("predict", folder, *videos, "--report", tmp_path / "a.html").status == 0
    videos[2].write_text("words")
    assert run("predict", folder, *videos, "--report", tmp_path / "a.html").status == 2
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert all(f"<h2>{video}</h2>" in page for video in videos[:2]) and f"could be read from {videos[2]}" in page


def test_frames_are_decoded_only_a_little_ahead_of_their_answers(tmp_path_factory, tmp_path, monkeypatch):
    from convolva.data import video

    made, make = [], video._frame
    monkeypatch.setattr(video, "_frame", lambda *given: made.append(1) or make(*given))
    monkeypatch.setattr("convolva.model.compiled._BATCH_PIXELS", 0)
    monkeypatch.setattr("convolva.inference.batches.thread_count", lambda: 2)
    results = convolva.load(small_model("detect", tmp_path_factory).folder).stream(
        film(tmp_path / "a.mp4", pictures(80)), track=True
    )
    assert max(len(made) - result.frame for result in results) < 30 and len(made) == 80


def test_a_folder_gives_its_videos_only_if_it_has_no_images(tmp_path_factory, tmp_path):
    small = small_model("classify", tmp_path_factory)
    film(tmp_path / "a.MOV", pictures(2))
    assert [one["frame"] for one in lines(small.folder, tmp_path)] == [0, 1]
    Image.fromarray(*pictures(1)).save(tmp_path / "a.jpg")
    outcome = run("predict", small.folder, tmp_path)
    assert len(outcome.out.splitlines()) == 1 and "passes over 1 video" in outcome.err


def test_what_cannot_work_or_would_lose_a_file_is_refused(tmp_path_factory, tmp_path, monkeypatch):
    small, video = small_model("classify", tmp_path_factory), film(tmp_path / "a.mp4", pictures(2))
    (tmp_path / "other").mkdir()
    theirs = film(tmp_path / "other/a.mp4", pictures(3))
    (tmp_path / "report.html").write_text("<title>run: Convolva report</title>")
    refusals = {
        "not a page on videos": [video, "--report", tmp_path / "report.html"],
        "would overwrite the video": [video, "--draw", tmp_path],
        f"overwrite the video {theirs}": [video, "--draw", theirs.parent],
        "finds none": [video, "--track"],
        "1 or more": [video, "--every", 0],
        "is for videos": [small.images[0], "--every", 2],
        "needs keypoints": [video, "--labels", tmp_path, "--format", "deeplabcut"],
        "go together": [video, "--labels", tmp_path],
        "not a .html file": [video, "--report", theirs],
    }
    for words, arguments in refusals.items():
        outcome = run("predict", small.folder, *arguments)
        assert (outcome.status, outcome.out) == (2, "") and words in outcome.err
    monkeypatch.setitem(sys.modules, "av", None)
    assert "convolva[video]" in run("predict", small.folder, video).err
