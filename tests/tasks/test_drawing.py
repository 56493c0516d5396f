from itertools import combinations

import numpy as np
import pytest
from PIL import Image

from convolva.tasks import fonts
from convolva.tasks.drawing import Palette, Pen


def inked(draw, size=(200, 150)):
    image = Image.new("RGB", size)
    draw(Pen(image))
    return np.asarray(image).any(-1)


def test_a_box_is_an_outline_with_its_name_above():
    ink = inked(lambda pen: pen.box((40, 50, 160, 120), "cat", 0.9))
    assert ink[[50, 120], 40:161].all()
    assert ink[50:121, [40, 160]].all()
    assert not ink[52:119, 42:159].any()
    assert ink[42:50, 40:60].any()


def test_a_name_stays_in_the_image():
    assert inked(lambda pen: pen.box((190, 0, 200, 9), "a long name", 0.9))[:8, 150:189].any()


def test_an_unsure_point_is_hollow():
    ink = inked(lambda pen: pen.points({"sure": (30.5, 100.5), "not": (60.5, 100.5)}, {"sure": 0.9, "not": 0.1}))
    assert ink[100, 30]
    assert not ink[100, 60]
    assert ink[97:104, 57:64].any()


@pytest.mark.parametrize("text", ["two\nlines", "猫", "=1+1", "\udc80"])
def test_any_text_fits_any_image(text):
    assert inked(lambda pen: pen.caption(text), size=(3, 2)).any()


@pytest.mark.parametrize("system_fonts", [fonts._SYSTEM_FONTS, ()], ids=["with fonts", "without"])
@pytest.mark.parametrize("names", ["猫犬", "ねいこ", "жд", "éè"])
def test_names_in_any_script_look_different(names, system_fonts, monkeypatch):
    monkeypatch.setattr(fonts, "_SYSTEM_FONTS", system_fonts)
    images = [Image.new("RGB", (200, 150)) for _ in names]
    for image, name in zip(images, names, strict=True):
        Pen(image).caption(name)
    assert len({image.tobytes() for image in images}) == len(names)


def test_a_system_font_is_used_where_it_has_the_letters():
    if not fonts._system_font("NotoSansCJK-Regular.ttc", 12):
        pytest.skip("Noto Sans CJK is not installed")
    text, font = fonts.legible("连衣裙 ぼうし 0.90", 12)
    assert text == "连衣裙 ぼうし 0.90" and "CJK" in font.getname()[0]


@pytest.mark.parametrize("known", [True, False])
def test_ten_classes_have_colours_that_are_far_apart(known):
    names = ["cat", "dog", "bird", "fish", "horse", "sheep", "cow", "car", "bus", "person"]
    palette = Palette(names if known else ())
    assert min(np.linalg.norm(np.subtract(palette[a], palette[b])) for a, b in combinations(names, 2)) > 55


def test_a_class_has_its_colour_whatever_else_is_in_the_image():
    names = [f"class {index}" for index in range(40)]
    forwards, backwards = Palette(names), Palette(names)
    colours = {name: forwards[name] for name in names}
    assert colours == {name: backwards[name] for name in reversed(names)} and len(set(colours.values())) == 40
