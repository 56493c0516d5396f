"""One drawn data set reads back the same from every format, and no label file is lost in silence."""

import shutil

import pytest
from drawn_files import corners, lay_out, marks, write
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from label_writers import HEIGHT, WIDTH, boxes_as, classes_as, points_as

from convolva.data.formats import read_dataset
from convolva.data.formats.catalogue import FORMATS
from convolva.errors import InputError

# In two folders, which would pass for classes.
IMAGES = [f"day{1 + i // 3}/shot{i}.jpg" for i in range(6)]
NAMES = ["zebra", "big café", "007", "R&D <1>"]

xs, ys = (st.integers(2, side // 2 - 2).map(lambda half: half + 0.25) for side in (WIDTH, HEIGHT))
boxes = st.builds(lambda name, x, y, w, h: (name, x, y, x + w, y + h), st.sampled_from(NAMES), xs, ys, xs, ys)


def for_each_image(labels):
    return st.fixed_dictionaries(dict.fromkeys(IMAGES, labels))


KINDS = {
    "labels": (
        for_each_image(st.sampled_from(NAMES)).filter(lambda images: len(set(images.values())) > 1),
        classes_as,
        lambda sample: "+".join(sample.labels),
    ),
    "boxes": (
        for_each_image(st.lists(boxes, max_size=3, unique=True)).filter(lambda images: any(images.values())),
        boxes_as,
        corners,
    ),
    "points": (
        for_each_image(st.dictionaries(st.sampled_from(NAMES), st.tuples(xs, ys), min_size=1)),
        points_as,
        marks,
    ),
}
BREAKS = {
    "cut short": lambda content: content[: len(content) // 2] + bytes(64),
    "noise": lambda content: bytes(range(256)),
    "other text": lambda content: b"404: Not Found\n",
    "UTF-16": lambda content: content.decode().encode("utf-16"),
    "in HTML": lambda content: b"<!DOCTYPE html><pre>\n" + content + b"\n</pre>",
}
RENAMES = ["{name}.bak", "{name}.txt", "{stem}", "{stem} (1){suffix}", "Copy of {name}", "x{suffix}", "{upper}"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    images = lay_out(tmp_path_factory.mktemp("images"), *IMAGES)

    def written(files):
        root = shutil.copytree(images, tmp_path_factory.mktemp("set"), dirs_exist_ok=True)
        for name, content in files.items():
            write(root / name, content)
        return root

    return written


def labels_of(dataset, kind):
    labels = {sample.image.relative_to(dataset.source).as_posix(): KINDS[kind][2](sample) for sample in dataset.samples}
    return labels if dataset.kind == kind else None


def test_every_format_has_a_writer():
    sets = classes_as({"a.jpg": "x"}), boxes_as({"a.jpg": [("x", 1, 1, 2, 2)]}), points_as({"a.jpg": {"x": (1, 1)}})
    covered = {name.partition(",")[0] for formats in sets for name in formats}
    assert {form.name for form in FORMATS} - covered == {"IDX", "SLEAP"}  # which may hold their own images


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=10)
@given(data=st.data())
def test_all_formats_read_back_the_same(written, kind, data):
    images = data.draw(KINDS[kind][0])
    for name, files in KINDS[kind][1](images).items():
        dataset = read_dataset(written(files))
        assert (dataset.format, labels_of(dataset, kind)) == (name.partition(",")[0], images)
        assert (dataset.files.images, len(dataset.files.labels), dataset.files.unused) == (6, len(files), ())


@pytest.mark.parametrize("mishap", [*BREAKS, *RENAMES])
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=2, phases=[Phase.generate])
@given(data=st.data())
def test_a_broken_or_renamed_file_changes_nothing_or_is_named(written, kind, mishap, data):
    images = data.draw(KINDS[kind][0])
    for name, files in KINDS[kind][1](images).items():
        file = (root := written(files)) / data.draw(st.sampled_from(sorted(files)))
        if mishap in BREAKS:
            write(file, BREAKS[mishap](file.read_bytes()))
        else:
            parts = {"name": file.name, "stem": file.stem, "suffix": file.suffix, "upper": file.name.upper()}
            file = file.rename(file.with_name(mishap.format(**parts)))
        try:
            dataset = read_dataset(root)
        except InputError as error:
            assert str(file) in str(error), name
            continue
        if labels_of(dataset, kind) != images:
            assert any(str(file) in finding.message for finding in dataset.findings), name
            # A file that still names the images keeps the folders from being trained on as classes.
            lost = mishap in ("noise", "other text", "cut short")
            assert dataset.format != "class folders" or dataset.doubts or lost, name
