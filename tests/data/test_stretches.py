import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from convolva.data.records import Moment, Sample
from convolva.data.splits import assign_splits
from convolva.data.stretches import moment_of

PIXELS = np.zeros((2, 2, 3), np.uint8)


@pytest.mark.parametrize(
    ("name", "frame"),
    {
        "a/frame_000123.PNG": 123,
        "cage2-Frame45.jpg": 45,
        "clip_mp4-0012_jpg.rf.0a1b.jpg": 12,
        "clip.mp4#t=4.jpg": 4,
        "IMG_1234.jpg": None,
        "airframe_3.jpg": None,
        "frames/12.jpg": None,
    }.items(),
)
def test_the_names_that_tools_give_frames(name, frame):
    moment = moment_of(Sample(name, PIXELS))
    assert (moment and moment.frame) == frame


@given(st.integers(100, 300), st.integers(1, 3), st.integers(0, 99))
def test_few_validation_frames_have_a_neighbour_in_training(count, videos, seed):
    order = np.random.default_rng(seed).permutation(count).tolist()
    samples = [Sample(str(i), PIXELS, ("a",), moment=Moment(str(i * videos // count), i)) for i in order]
    drawn = np.isin(np.arange(count), np.array(order)[assign_splits(samples, np.arange(count), 0.2, seed=seed).val])
    assert 0.15 < drawn.mean() < 0.25 and np.count_nonzero(np.diff(drawn)) <= 10


def test_a_scene_that_recurs_does_not_tie_a_video_into_one_group():
    samples = [Sample(f"frame{index}.png", PIXELS, ("a",)) for index in range(100)]
    duplicates = np.where(np.arange(100) % 4, np.arange(100), 0)
    val = assign_splits(samples, duplicates, 0.2).val
    assert 10 < len(val) < 35 and np.count_nonzero(val % 4 == 0) in (0, 25)
