"""Against what was encoded, and against PyAV's own plain decoding."""

import socket

import av
import numpy as np
import pytest
from films import decoded, film, pictures
from hypothesis import given
from hypothesis import strategies as st

from convolva.data.images import read_image, read_values
from convolva.data.sources import UnreadableImage, Video
from convolva.data.video import frames_at, frames_of, length_of

KINDS = {
    "a.mp4": {"g": "10", "muxing": {"movflags": "faststart"}},
    "open-gop.mkv": {"x264-params": "keyint=10:open-gop=1:scenecut=0:b-adapt=0"},
    "intra-refresh.mp4": {"x264-params": "keyint=10:intra-refresh=1:scenecut=0"},
    "a.webm": {"codec": "libvpx-vp9", "g": "10", "cpu-used": "8"},
    "a.avi": {"codec": "mjpeg", "layout": "yuvj420p"},
    "b-frames.avi": {"g": "10"},
    "a.ts": {"g": "10"},
    "a.h264": {"g": "10"},
    "sound.mkv": {"sound": 4},
}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    return {name: film(folder / name, pictures(50), **options) for name, options in KINDS.items()}


def frames(path, every=1):
    return list(frames_of(Video(str(path)), every))


def reason(frame):
    with pytest.raises(UnreadableImage) as raised:
        read_image(frame)
    return raised.value.reason


@pytest.mark.parametrize("name", KINDS)
def test_every_frame_comes_in_order_with_its_time(videos, name):
    found = frames(videos[name])
    assert [one.number for one in found] == list(range(50))
    assert [one.time for one in found] == pytest.approx(np.arange(50) / 25, abs=1e-3)
    np.testing.assert_array_equal([read_image(one) for one in found], [pixels for _, pixels in decoded(videos[name])])
    assert [one.number for one in frames(videos[name], every=20)] == [0, 20, 40]


def test_the_length_is_known_without_decoding(videos):
    assert [length_of(Video(str(videos[name]))) for name in ("a.mp4", "a.webm", "a.avi")] == [50] * 3


@pytest.mark.parametrize("name", KINDS)
@given(numbers=st.sets(st.integers(0, 55), min_size=1, max_size=8))
def test_any_frames_are_those_of_reading_from_the_start(videos, name, numbers):
    everything = decoded(videos[name])
    found = {one.number: read_image(one) for one in frames_at(Video(str(videos[name])), numbers)}
    assert sorted(found) == sorted(number for number in numbers if number < 50)
    assert all(np.array_equal(pixels, everything[number][1]) for number, pixels in found.items())


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_variable_rate_keeps_its_times_from_the_first_frame(tmp_path, suffix):
    times = [2, 2.04, 2.05, 2.5, 2.533, 5]
    found = frames(film(tmp_path / f"a.{suffix}", pictures(6), times=times))
    assert [one.time for one in found] == pytest.approx(np.subtract(times, 2), abs=1e-3)


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_frame_is_upright_as_a_player_shows_it(tmp_path, degrees, flip):
    (pixels,) = pictures(1, (63, 47))
    (frame,) = frames(film(tmp_path / "a.mov", [pixels], "png", "rgb24", turn=(degrees, flip)))
    expected = np.rot90(pixels, degrees // 90)[:, :: -1 if flip else 1]
    np.testing.assert_array_equal(read_image(frame), expected)
    assert (frame.height, frame.width) == expected.shape[:2]


def test_sixteen_bit_grey_keeps_its_values(tmp_path):
    values = np.random.default_rng(0).integers(4096, size=(48, 64), dtype=np.uint16)
    (frame,) = frames(film(tmp_path / "a.mkv", [values], "ffv1", "gray16le"))
    np.testing.assert_array_equal(read_values(frame)[..., 0], values)


@pytest.mark.parametrize("share", [0.6, 0.63, 0.66, 0.85])
@pytest.mark.parametrize("name", ["a.mp4", "open-gop.mkv", "a.webm", "a.avi", "b-frames.avi"])
def test_a_file_that_is_cut_off_gives_its_whole_frames_and_then_says_so(videos, tmp_path, name, share):
    content, whole = videos[name].read_bytes(), decoded(videos[name])
    (tmp_path / name).write_bytes(content[: int(share * len(content))])
    *found, last = frames(tmp_path / name)
    assert 10 < len(found) < 50 and "ends in the middle" in reason(last)
    assert all(np.array_equal(read_image(one), whole[one.number][1]) for one in found)


def test_frames_after_a_damaged_one_keep_their_numbers(videos, tmp_path):
    content = bytearray(videos["a.avi"].read_bytes())
    starts = [place for place in range(len(content)) if content[place : place + 3] == b"\xff\xd8\xff"]
    content[starts[7] : starts[8] - 12] = bytes(starts[8] - 12 - starts[7])
    (tmp_path / "a.avi").write_bytes(content)
    found = frames(tmp_path / "a.avi")
    assert len(found) == 50 and "damaged" in reason(found[7])
    np.testing.assert_array_equal(read_image(found[8]), decoded(videos["a.avi"])[8][1])


@pytest.mark.parametrize("start", [0, 0.5])
@pytest.mark.parametrize("place", [10, 11, 12, 13, 18, 49])
@pytest.mark.parametrize("name", ["a.mp4", "open-gop.mkv"])
def test_what_is_built_on_damage_is_not_passed_on(videos, tmp_path, name, place, start):
    content, whole = videos[name].read_bytes(), decoded(videos[name])
    with av.open(videos[name]) as container:
        packet = [bytes(one) for one in container.demux(video=0)][place]
    kept = int(start * len(packet))
    (tmp_path / name).write_bytes(content.replace(packet, packet[:kept] + bytes(len(packet) - kept)))
    found = frames(tmp_path / name)
    sound = [one for one in found if one.time is not None]
    assert len(found) == 50 and 25 < len(sound) < 50
    assert [one.time for one in sound] == pytest.approx([one.number / 25 for one in sound], abs=1e-3)
    for one in (*sound, *frames_at(Video(str(tmp_path / name)), range(50))):
        np.testing.assert_array_equal(read_image(one), whole[one.number][1])


def test_time_runs_on_through_recordings_that_were_joined(videos, tmp_path):
    (tmp_path / "a.mts").write_bytes(2 * videos["a.ts"].read_bytes())
    assert [one.time for one in frames(tmp_path / "a.mts")] == pytest.approx(np.arange(100) / 25, abs=1e-3)


def test_what_is_no_video_says_so(tmp_path):
    whole = film(tmp_path / "late-index.mp4", pictures(5)).read_bytes()
    for content in (b"", b"words" * 100, whole[: len(whole) // 2]):
        (tmp_path / "a.mp4").write_bytes(content)
        (frame,) = frames(tmp_path / "a.mp4")
        assert frame.number is None and "not a video" in reason(frame)
    assert "no such file" in reason(*frames(tmp_path / "absent.mp4"))


def test_no_playlist_or_address_is_followed(videos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.ts").write_bytes(videos["a.ts"].read_bytes())
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        lists = [f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{one}\n#EXT-X-ENDLIST\n" for one in ("a.ts", address)]
        for text in [*lists, "ffconcat version 1.0\nfile a.ts\n"]:
            (tmp_path / "list.mp4").write_text(text)
            assert "not a video" in reason(*frames("list.mp4"))
        assert reason(*frames(address)) and reason(*frames("concat:a.ts|a.ts"))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
