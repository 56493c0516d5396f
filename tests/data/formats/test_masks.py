"""One drawn set gives the same masks however it was saved, and what cannot be read is named."""

import base64
import json

import numpy as np
import pytest
from command_line import run
from drawn_files import as_stored, encoded, said, save, scene, tiff, write
from label_writers import HEIGHT, WIDTH, coco, cvat, label_studio, labelme, labelme_shape, via, yolo
from PIL import Image
from pycocotools import mask as rle
from scipy import ndimage

from convolva.data.formats import read_dataset
from convolva.data.outlines import painted
from convolva.data.records import Legend
from convolva.errors import InputError

NAMES = ["background", "crack", "spot"]
COLOURS = np.array([(0, 0, 0), (200, 30, 30), (20, 90, 250)], np.uint8)
STEMS = [f"shot{i}" for i in range(1, 7)]


def outlines(index):
    """The class and the vertices of each L-shaped object. They do not touch, and their number varies."""
    corners = [(3 + 19 * (n % 4), 4 + 27 * (n // 4) + index) for n in range(2 + index)]
    shape = np.array([(0, 0), (15, 0), (15, 8), (8, 8), (8, 19), (0, 19)])
    return [(1 + (n + index) % 2, shape + corner) for n, corner in enumerate(corners)]


def bitmap(vertices):
    (x, y), pixels = vertices[0], np.zeros((HEIGHT, WIDTH), bool)
    pixels[y : y + 8, x : x + 15] = pixels[y : y + 19, x : x + 8] = True
    return pixels


OBJECTS = {stem: [(label, bitmap(one), one) for label, one in outlines(i)] for i, stem in enumerate(STEMS)}
CLASSES = {stem: sum(label * pixels for label, pixels, _ in some).astype(np.uint8) for stem, some in OBJECTS.items()}
NUMBERS = {stem: sum(n * one[1] for n, one in enumerate(some, 1)).astype(np.uint8) for stem, some in OBJECTS.items()}


def laid_out(root, files, photo="images/{}.jpg"):
    for index, stem in enumerate(STEMS):
        save(root / photo.format(stem), scene(index))
    for name, content in files.items():
        write(root / name, content)
    return root


def each(place, masks, change=lambda mask: mask, format="PNG", **options):
    return {place.format(stem): encoded(change(mask), format, **options) for stem, mask in masks.items()}


def in_palette(indices, colours=COLOURS):
    image = Image.fromarray(indices)
    image.putpalette(np.resize(colours, (256, 3)).tobytes())
    return image


def classes_of(dataset):
    def values(sample):
        return [0 if one.ignore else dataset.names.index(one.label) for one in sample.instances]

    return [painted(sample, values(sample), WIDTH, HEIGHT) for sample in dataset.samples]


def objects_of(dataset):
    return [
        sorted((one.label, one.mask.region(WIDTH, HEIGHT).rle(WIDTH, HEIGHT)["counts"]) for one in sample.objects)
        for sample in dataset.samples
    ]


def encode(pixels):
    return rle.encode(np.asfortranarray(pixels, np.uint8))["counts"].decode()


def drawn(name=None):
    return [sorted((name or NAMES[label], encode(pixels)) for label, pixels, _ in some) for some in OBJECTS.values()]


def lengths(pixels):
    """Of the runs along the rows, an unpainted one first."""
    return np.diff(np.flatnonzero(np.diff(pixels.ravel(), prepend=0, append=2)), prepend=0).tolist()


def brush(pixels):
    """Label Studio's, as runs of one value with lengths of 16 bits."""
    runs = (f"111{4 * length - 1:016b}{255 * (n % 2):08b}" for n, length in enumerate(lengths(pixels)) if length)
    bits = f"{4 * pixels.size:032b}00111{'1111' * 4}{''.join(runs)}"
    return [int(bits[at : at + 8].ljust(8, "0"), 2) for at in range(0, len(bits), 8)]


def written(form):
    return {f"images/{stem}.jpg": [form(*one) for one in some] for stem, some in OBJECTS.items()}


def cut(pixels, vertices):
    (left, top), (right, bottom) = vertices.min(0), vertices.max(0)
    return pixels[top:bottom, left:right]


def as_coco(segmentation):
    categories = [{"id": label, "name": NAMES[label]} for label in (1, 2)]
    return coco(written(lambda label, *shape: {"category_id": label, "segmentation": segmentation(*shape)}), categories)


def cvat_mask(label, pixels, vertices):
    runs, (left, top) = ", ".join(map(str, lengths(cut(pixels, vertices)))), vertices[0]
    return f'<mask label="{NAMES[label]}" rle="{runs}" left="{left}" top="{top}" width="15" height="19"/>'


def labelme_mask(label, pixels, vertices):
    corners, content = (vertices.min(0).tolist(), (vertices.max(0) - 1).tolist()), encoded(cut(pixels, vertices), "PNG")
    return labelme_shape(NAMES[label], "mask", *corners) | {"mask": base64.b64encode(content).decode()}


LABELMAP = "# label:color_rgb:parts:actions\n" + "".join(
    f"{name}:{r},{g},{b}::\n" for name, (r, g, b) in zip(NAMES, COLOURS, strict=True)
)
WITH_CLASSES = {
    "COCO polygons": as_coco(lambda _, vertices: [vertices.ravel().tolist()]),
    "COCO RLE": as_coco(lambda pixels, _: {"size": [HEIGHT, WIDTH], "counts": encode(pixels)}),
    "COCO uncompressed RLE": as_coco(lambda pixels, _: {"size": [HEIGHT, WIDTH], "counts": lengths(pixels.T)}),
    "YOLO": yolo(written(lambda label, _, at: (label - 1, *(at / (WIDTH, HEIGHT)).ravel())), {"names": NAMES[1:]}),
    "LabelMe polygons": labelme(written(lambda label, _, at: labelme_shape(NAMES[label], "polygon", *at.tolist()))),
    "LabelMe masks": labelme(written(labelme_mask)),
    "CVAT polygons": cvat(
        written(lambda c, _, at: f'<polygon label="{NAMES[c]}" points="{";".join(f"{x},{y}" for x, y in at)}"/>')
    ),
    "CVAT masks": cvat(written(cvat_mask)),
    "Label Studio brushes": label_studio(
        written(lambda c, pixels, _: {"rle": brush(pixels), "brushlabels": [NAMES[c]]})
    ),
    "VIA": via(
        written(
            lambda c, _, at: (
                {"name": "polygon", "all_points_x": at[:, 0].tolist(), "all_points_y": at[:, 1].tolist()},
                NAMES[c],
            )
        )
    ),
    "VOC, in palettes": each("SegmentationClass/{}.png", CLASSES, in_palette)
    | each("SegmentationObject/{}.png", NUMBERS, lambda mask: in_palette(mask, np.arange(768, dtype=np.uint8)))
    | {"class_names.txt": "_background_\ncrack\nspot\n"},
    "VOC, as CVAT exports it": each("SegmentationClass/{}.png", CLASSES, COLOURS.__getitem__)
    | each("SegmentationObject/{}.png", NUMBERS, lambda mask: np.dstack([mask * 30, mask * 9, mask]))
    | {"labelmap.txt": LABELMAP},
    "a file for each object": {
        f"masks/{stem}_{NAMES[label]}_{n}.png": encoded(pixels, "PNG")
        for stem, some in OBJECTS.items()
        for n, (label, pixels, _) in enumerate(some)
    },
    "a folder for each class": {
        name: content
        for label in (1, 2)
        for name, content in each(f"masks/{NAMES[label]}/{{}}.png", CLASSES, np.uint8(label).__eq__).items()
    },
    "indices": each("masks/{}.png", CLASSES) | {"classes.txt": "background\r\ncrack\r\nspot\r\n"},
    "indices, named from 1": each("labels/{}.png", CLASSES) | {"classes.txt": "crack\nspot"},
    "indices, by Roboflow": each("images/{}_mask.png", CLASSES)
    | {"images/_classes.csv": "Pixel Value, Class\n0, background\n1, crack\n2, spot"},
    "indices, with JSON": each("annotations/{}.tif", CLASSES, np.uint16, "TIFF")
    | {"id2label.json": json.dumps(dict(enumerate(NAMES)))},
    "grey levels": each("masks/{}.png", CLASSES, np.uint8([0, 128, 255]).__getitem__)
    | {"labels.csv": "value;name\n0;background\n128;crack\n255;spot"},
    "colours": each("masks/{}.bmp", CLASSES, COLOURS.__getitem__, "BMP")
    | {"class_dict.csv": "name,r,g,b\nbackground,0,0,0\ncrack,200,30,30\nspot,20,90,250"},
    "colours on a clear layer": each(
        "masks/{}.png", CLASSES, lambda m: np.dstack([COLOURS[m + (m == 0)], 255 * m.clip(0, 1)])
    )
    | {"label_colors.txt": "0 0 0\tbackground\n200 30 30\tcrack\n20 90 250\tspot"},
}


@pytest.mark.parametrize("form", WITH_CLASSES)
def test_every_format_gives_the_same_masks(tmp_path, form):
    root = laid_out(tmp_path, WITH_CLASSES[form])
    pixels, objects = read_dataset(root, "pixels"), read_dataset(root, "masks")
    assert (pixels.kind, pixels.names, objects.kind, objects.names) == ("pixels", (*NAMES,), "masks", (*NAMES[1:],))
    np.testing.assert_array_equal(classes_of(pixels), list(CLASSES.values()))
    assert objects_of(objects) == drawn()
    assert (objects.files.images, objects.files.unused) == (6, ()) and not said(objects, "reduced")


def softened(mask):
    return np.rint(ndimage.gaussian_filter(255.0 * (mask > 0), 0.5)).astype(np.uint8)


def own_palette(mask):
    """As a program that shrinks PNG files leaves it: white is index 0 in some."""
    order = np.uint8([255, 0] if mask.max() % 2 else [0, 255])
    return in_palette(((mask > 0) == bool(order[1])).astype(np.uint8), order.repeat(3).reshape(2, 3))


BINARY = {
    "0 and 1": each("masks/{}.png", NUMBERS, lambda mask: mask.clip(0, 1)),
    "0 and 255": each("labels/{}.png", NUMBERS, lambda mask: 255 * mask.clip(0, 1)),
    "1 in some and 255 in others": each("masks/{}.png", NUMBERS, lambda m: np.uint8([1, 255])[m.max() % 2] * (m > 0)),
    "one bit": each("annotations/{}.png", NUMBERS, lambda mask: mask > 0),
    "grey edges, beside the photo": each("images/{}.png", NUMBERS, softened),
    "RGB": each("images/{}_mask.png", NUMBERS, lambda mask: np.dstack([softened(mask)] * 3)),
    "JPEG": each("masks/{}.jpg", NUMBERS, lambda mask: np.dstack([255 * mask.clip(0, 1)] * 3), "JPEG", quality=80),
    "GIF": each("ground_truth/{}_manual1.gif", NUMBERS, lambda mask: 255 * mask.clip(0, 1), "GIF"),
    "a palette each": each("masks/mask_{}.png", NUMBERS, own_palette),
    "black on a clear layer": each("masks/{}.jpg.png", NUMBERS, lambda m: np.dstack([0 * m, 255 * m.clip(0, 1)])),
    "red, as JPEG": each("masks/{}.jpg", NUMBERS, lambda m: COLOURS[m.clip(0, 1)], "JPEG", quality=95, subsampling=0),
    "faint paint": each("masks/{}.png", NUMBERS, lambda m: np.dstack([0 * m, m.clip(0, 1) * np.uint8(30 * m.max())])),
    "floats": each("masks/{}.tif", NUMBERS, lambda mask: (mask > 0).astype(np.float32), "TIFF"),
}


@pytest.mark.parametrize("form", BINARY)
def test_black_and_white_masks_are_one_class(tmp_path, form):
    dataset = read_dataset(laid_out(tmp_path, BINARY[form]))
    assert (dataset.kind, dataset.names) == ("pixels", ("background", "foreground"))
    np.testing.assert_array_equal(classes_of(dataset), [mask > 0 for mask in NUMBERS.values()])
    pieces = read_dataset(tmp_path, "masks")
    assert objects_of(pieces) == drawn("foreground") and "touch count as one" in said(pieces, "masks")


NUMBERED = {
    "8 bits": ("images/{}.jpg", each("masks/{}.png", NUMBERS)),
    "16 bits, with gaps": ("images/{}.jpg", each("masks/{}.png", NUMBERS, lambda m: m * np.uint16(900 + int(m.max())))),
    "Cellpose": ("{}_img.tif", each("{}_masks.tif", NUMBERS, np.uint16, "TIFF")),
    "Cellpose's own answers": ("{}.png", each("{}_cp_masks.png", NUMBERS, np.uint16)),
    "32 bits": ("raw/{}.png", each("instances/{}_label.tif", NUMBERS, np.int32, "TIFF")),
    "a folder for each image": ("{}/image.png", each("{}/mask.png", NUMBERS)),
    "files that are only numbered": (
        "{0}/images/{0}.png",
        {f"{s}/masks/{n}.png": encoded(one[1], "PNG") for s in STEMS for n, one in enumerate(OBJECTS[s])},
    ),
    "a folder of masks for each image": (
        "images/{}.png",
        {f"masks/{s}/{n}.png": encoded(one[1], "PNG") for s in STEMS for n, one in enumerate(OBJECTS[s])},
    ),
}


@pytest.mark.parametrize("form", NUMBERED)
def test_values_that_number_objects_choose_segment(tmp_path, form):
    photo, files = NUMBERED[form]
    dataset = read_dataset(laid_out(tmp_path, files, photo))
    assert (dataset.kind, objects_of(dataset)) == ("masks", drawn("object"))
    boxes = read_dataset(tmp_path, "boxes")
    assert boxes.kind == "boxes" and [one.box for one in boxes.samples[0].objects] == [(3, 4, 18, 23), (22, 4, 37, 23)]


def test_check_says_whether_values_are_classes_or_objects(tmp_path):
    for masks, task, words in (
        (CLASSES, "semantic", "as classes: 0 (background), 1 and 2"),
        (NUMBERS, "segment", "as objects"),
    ):
        root = laid_out(tmp_path / task, each("masks/{}.png", masks))
        assert words in run("check", root).out and json.loads(run("check", root, "--json").out)["task"] == task
    assert "Each connected piece" in run("check", tmp_path / "semantic", "--task", "segment").out


def test_white_is_the_background_of_masks_that_are_nearly_all_white(tmp_path):
    dataset = read_dataset(laid_out(tmp_path, each("masks/{}.png", NUMBERS, lambda mask: mask != 1)))
    np.testing.assert_array_equal(classes_of(dataset), [mask == 1 for mask in NUMBERS.values()])
    assert dataset.legend.values == {"background": 255, "foreground": 0}


@pytest.mark.parametrize("values", [[0, 1, 2, 3], [(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)]], ids=str)
def test_classes_of_lines_one_pixel_wide_are_not_taken_for_soft_edges(tmp_path, values):
    lines = np.zeros((HEIGHT, WIDTH), int)
    lines[5::20], lines[10::20], lines[15::20] = 1, 2, 3
    mask = np.uint8(values)[lines]
    mask[:2] = 255 if mask.ndim == 2 else 0
    assert len(read_dataset(laid_out(tmp_path, each("masks/{}.png", dict.fromkeys(STEMS, mask)))).names) == 4


@pytest.mark.parametrize(
    "key",
    [
        "background\ntype 1\nleaf (dry), old\n",
        "class\nbackground\ntype 1\nleaf (dry), old",
        '0 background\n1 type 1\n2,"leaf (dry), old"',
        'Classes of 2024\n\nname;id\nbackground;0\ntype 1;1.0\n"leaf (dry), old";2',
    ],
)
def test_names_keep_their_numbers_and_punctuation(tmp_path, key):
    root = laid_out(tmp_path, each("masks/{}.png", CLASSES) | {"classes.txt": key})
    assert read_dataset(root).names == ("background", "type 1", "leaf (dry), old")


def test_the_same_classes_in_every_image_are_not_objects(tmp_path):
    """Such as an optic disc and its cup."""
    root = laid_out(tmp_path, each("masks/{}.png", NUMBERS, lambda mask: mask * (mask < 3)))
    assert read_dataset(root).names == ("background", "1", "2")


def with_void(mask, value=255):
    return np.where(np.arange(WIDTH) < 70, mask, np.uint8(value))


@pytest.mark.parametrize(
    ("change", "ignore"),
    [
        (with_void, ()),
        (lambda mask: in_palette(with_void(mask)), ()),
        (lambda mask: with_void(mask, 9), ["9"]),
        (lambda mask: np.uint8([(0, 0, 0), (128, 0, 0), (128, 128, 0), (224, 224, 192)])[with_void(mask, 3)], ()),
        (lambda mask: np.uint8([(0, 0, 0), (9, 0, 0), (9, 9, 0), (0, 255, 0)])[with_void(mask, 3)], ["#00FF00"]),
        (lambda mask: with_void(mask + 1, 0), ["0"]),
    ],
    ids=["255", "255 in a palette", "asked for", "VOC's colour", "a colour", "scribbles"],
)
def test_a_void_value_is_no_class(tmp_path, change, ignore):
    dataset = read_dataset(laid_out(tmp_path, each("masks/{}.png", CLASSES, change)), ignore=ignore)
    assert len(dataset.names) == 3 and "neither learnt nor scored" in said(dataset, "masks")
    np.testing.assert_array_equal(
        classes_of(dataset), [np.where(np.arange(WIDTH) < 70, m.astype(int), -1) for m in CLASSES.values()]
    )


def test_255_is_a_class_if_the_user_says_so_and_a_class_may_be_ignored_by_name(tmp_path):
    root = laid_out(tmp_path / "a", each("masks/{}.png", CLASSES, with_void))
    assert read_dataset(root, ignore=["none"]).names == ("background", "1", "2", "255")
    for form in ("indices", "COCO polygons"):
        dataset = read_dataset(laid_out(tmp_path / form, WITH_CLASSES[form]), "pixels", ignore=["spot"])
        np.testing.assert_array_equal(classes_of(dataset), [np.int16([0, 1, -1])[mask] for mask in CLASSES.values()])


def test_shades_between_two_of_several_classes_never_become_a_third(tmp_path):
    levels = {stem: np.uint8([0, 128, 255])[mask] for stem, mask in CLASSES.items()}
    dataset = read_dataset(laid_out(tmp_path, each("masks/{}.png", levels, lambda m: ndimage.gaussian_filter(m, 0.45))))
    found, truth = np.array(classes_of(dataset)), np.array(list(CLASSES.values()))
    assert len(dataset.names) == 3 and (found == truth).mean() > 0.7 and ((found == truth) | (found == -1)).all()


def test_a_model_reads_masks_as_it_read_those_that_it_learned_from(tmp_path):
    """These have one class and the void value, and alone would pass for black and white."""
    legend = Legend(values={"background": 0, "crack": 1, "spot": 2}, void=(255,))
    root = laid_out(tmp_path, each("masks/{}.png", CLASSES, lambda mask: with_void(2 * (mask > 1).astype(np.uint8))))
    assert read_dataset(root, "pixels", None, tuple(NAMES), (), legend).names == ("background", "spot")


def test_a_mask_of_another_size_is_a_finding_and_gets_no_new_values(tmp_path):
    files = each("masks/{}.png", CLASSES, lambda mask: 100 * mask)
    files["masks/shot1.png"] = encoded(100 * CLASSES["shot1"].repeat(2, 0).repeat(2, 1), "PNG")
    files["masks/shot2.png"] = encoded(100 * CLASSES["shot2"][:, :50], "PNG")
    dataset = read_dataset(laid_out(tmp_path, files))
    assert "scaled" in said(dataset, "bad-size") and "shot2.png has 50 x 60" in said(dataset, "bad-size")
    np.testing.assert_array_equal(classes_of(dataset), [mask for stem, mask in CLASSES.items() if stem != "shot2"])


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_mask_follows_its_exif_orientation_or_its_sideways_photos(tmp_path, orientation):
    for stem, mask in CLASSES.items():
        save(tmp_path / f"images/{stem}.jpg", scene(), orientation)
        raw = orientation > 4 and stem > "shot3"
        save(tmp_path / f"masks/{stem}.png", *((as_stored(mask, orientation),) if raw else (mask, orientation)))
    np.testing.assert_array_equal(classes_of(read_dataset(tmp_path)), list(CLASSES.values()))


@pytest.mark.parametrize("orientation", [2, 3, 4, 6, 7])
@pytest.mark.parametrize("raw", [0, 2, 3, 6])
def test_a_photos_edges_tell_which_way_a_mask_of_either_size_lies(tmp_path, orientation, raw):
    masks = [mask[: min(mask.shape), : min(mask.shape)] for mask in CLASSES.values()]
    for index, mask in enumerate(masks):
        noise = np.random.default_rng(index).integers(0, 40, (*mask.shape, 3), np.uint8)
        save(tmp_path / f"images/{index}.jpg", COLOURS[mask] // 2 + noise, orientation)
        save(tmp_path / f"masks/{index}.png", as_stored(mask, orientation) if index < raw else mask)
    samples = read_dataset(tmp_path, "pixels").samples
    found = [painted(one, [int(own.label) for own in one.instances], *masks[0].shape) for one in samples]
    np.testing.assert_array_equal(found, masks)


def test_a_turned_photo_without_edges_is_left_out(tmp_path):
    root = laid_out(tmp_path, each("masks/{}.png", CLASSES))
    save(root / "images/shot1.jpg", np.full((HEIGHT, WIDTH, 3), 90, np.uint8), 3)
    dataset = read_dataset(root)
    assert len(dataset.samples) == len(STEMS) - 1 and "EXIF orientation" in said(dataset, "bad-label")


def test_a_list_that_could_begin_at_0_or_1_is_refused_unless_a_model_knows(tmp_path):
    root = laid_out(tmp_path, each("masks/{}.png", CLASSES) | {"classes.txt": "crack\nspot\ndent"})
    with pytest.raises(InputError, match="crack could be 0 or 1"):
        read_dataset(root)
    names = *NAMES, "dent"
    legend = Legend(values={name: value for value, name in enumerate(names)})
    np.testing.assert_array_equal(
        classes_of(read_dataset(root, "pixels", None, names, (), legend)), list(CLASSES.values())
    )
    laid_out(root, each("masks/{}.png", CLASSES, np.uint8([1, 0, 2]).__getitem__))
    assert read_dataset(root).legend.values == {"crack": 0, "spot": 1, "dent": 2}


def test_each_file_that_is_not_used_is_named(tmp_path):
    files = each("masks/{}.png", CLASSES) | {
        "masks/shot1.png": b"\x89PNG",
        "masks/gone.png": encoded(CLASSES["shot1"], "PNG"),
    }
    del files["masks/shot2.png"]
    dataset = read_dataset(laid_out(tmp_path, files), "pixels")
    named = {file.rpartition("/")[2] for finding in dataset.findings for file in finding.files}
    assert len(dataset.samples) == 4 and named == {"shot1.jpg", "shot2.jpg", "gone.png"}
    assert "masks/shot1.png" in said(dataset, "bad-label")


def test_namesakes_in_other_splits_and_folders_are_not_mixed_up(tmp_path):
    places = [f"{split}/{{}}/{video}/1" for split in ("train", "test") for video in (1, 2, 3)]
    for place, mask in zip(places, CLASSES.values(), strict=True):
        save(tmp_path / f"{place.format('images')}.jpg")
        save(tmp_path / f"{place.format('masks')}.png", mask)
    dataset = read_dataset(tmp_path)
    assert [sample.split for sample in dataset.samples] == ["test"] * 3 + ["train"] * 3
    np.testing.assert_array_equal(classes_of(dataset), np.roll(list(CLASSES.values()), 3, 0))


def test_splits_come_from_vocs_lists_for_segmentation_or_from_a_table(tmp_path):
    lists = {
        "Segmentation/train.txt": "\n".join(STEMS[:4]),
        "Segmentation/val.txt": "\n".join(STEMS[4:]),
        "Main/train.txt": "shot6",
    }
    root = laid_out(
        tmp_path / "voc", each("SegmentationClass/{}.png", CLASSES) | {f"ImageSets/{k}": v for k, v in lists.items()}
    )
    assert [sample.split for sample in read_dataset(root).samples] == ["train"] * 4 + ["val"] * 2
    rows = "".join(
        f"voc/images/{stem}.jpg,{'ab'[i % 2]},{('train', 'test')[i > 2]},{i // 2}\n" for i, stem in enumerate(STEMS[:5])
    )
    dataset = read_dataset(write(tmp_path / "list.csv", f"image,label,split,part\n{rows}"), "pixels")
    assert [(one.split, one.columns["part"]) for one in dataset.samples[2:]] == [
        ("train", "1"),
        ("test", "1"),
        ("test", "2"),
    ]


def test_a_box_or_a_line_among_polygons_is_neither_an_object_nor_background(tmp_path):
    shapes = written(lambda label, _, at: labelme_shape(NAMES[label], "polygon", *at.tolist()))
    shapes["images/shot1.jpg"] += [labelme_shape("spot", "rectangle", (60, 40), (70, 50))]
    shapes["images/shot1.jpg"] += [labelme_shape("crack", "linestrip", (5, 40), (9, 50), (20, 45))]
    dataset = read_dataset(laid_out(tmp_path, labelme(shapes)), "pixels")
    assert (classes_of(dataset)[0] == -1).sum() == 100 + 150 and "2 shapes" in said(dataset, "reduced")
    boxes = read_dataset(tmp_path)
    assert boxes.kind == "boxes" and "--task segment would learn the outlines" in said(boxes, "reduced")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"images/shot1_seg.npy": b"\x93NUMPY"}, "pickle"),
        ({}, "no masks or polygons"),
        (each("masks/{}.png", CLASSES) | each("labels/{}.png", CLASSES), "two masks of the same things"),
        (each("masks/ann/{}.png", NUMBERS, softened) | each("masks/bob/{}.png", NUMBERS, softened), "two masks"),
        (each("masks/{}.tif", CLASSES, lambda mask: mask / np.float32(3), "TIFF"), "not whole numbers"),
        ({f"masks/{stem}.tif": tiff(mask, mask) for stem, mask in CLASSES.items()}, "2 pages"),
        (each("masks/{}.png", CLASSES) | {"classes.csv": "1,crack\n1,spot"}, "the same value"),
    ],
)
def test_what_cannot_be_read_stops_with_its_cause(tmp_path, files, words):
    with pytest.raises(InputError, match=words):
        read_dataset(laid_out(tmp_path, files), "pixels")


def test_the_real_sets(shared_data):
    tiles, nuclei = read_dataset(shared_data / "tiles"), read_dataset(shared_data / "nuclei" / "test")
    assert (tiles.kind, len(tiles.names), len(tiles.samples), nuclei.kind) == ("pixels", 2, 492, "masks")
    for sample in tiles.samples[::40]:
        white = np.asarray(Image.open(sample.image.with_suffix(".png"))) > 127
        np.testing.assert_array_equal(painted(sample, [1] * len(sample.instances), *white.shape[::-1]), white)
    assert len(read_dataset(shared_data / "formats" / "mask-per-object").samples) == 4


@pytest.mark.parametrize("form", ["PNG", "JPEG"])
@pytest.mark.parametrize("named", [False, True])
def test_a_class_of_thin_lines_survives_soft_edges_and_jpeg(tmp_path, form, named):
    truth = np.zeros((HEIGHT, WIDTH), int)
    truth[5:30, 10:50], truth[45:47, 5:75] = 2, 1
    soft = ndimage.gaussian_filter(COLOURS[truth], (0.5, 0.5, 0))
    files = each(f"masks/{{}}.{form.lower()}", dict.fromkeys(STEMS, soft), format=form, quality=95)
    dataset = read_dataset(laid_out(tmp_path, files | ({"labelmap.txt": LABELMAP} if named else {})))
    found = classes_of(dataset)[0]
    assert len(dataset.names) == 3 and (sorted(dataset.names) == NAMES) == named
    assert all((found[truth == label] == found[at]).mean() > 0.8 for label, at in {1: (45, 40), 2: (20, 30)}.items())
    assert sorted(found[at] for at in ((0, 0), (45, 40), (20, 30))) == [0, 1, 2]


def test_cut_outs_of_photos_are_no_masks(tmp_path):
    photo = np.random.default_rng(0).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
    with pytest.raises(InputError, match=r"too many shades|over 255"):
        read_dataset(laid_out(tmp_path, each("masks/{}.png", NUMBERS, lambda m: photo * (m > 0)[..., None])))


@pytest.mark.parametrize("value", [1, 255])
def test_a_thing_that_nearly_fills_the_frame_is_no_background(tmp_path, value):
    leaf = np.pad(np.full((HEIGHT - 4, WIDTH - 4), value, np.uint8), 2)
    dataset = read_dataset(laid_out(tmp_path, each("masks/{}.png", dict.fromkeys(STEMS, leaf))))
    assert dataset.legend.values == {"background": 0, "foreground": value}


def test_spots_too_small_for_an_inside_are_still_objects(tmp_path):
    spots = np.zeros((HEIGHT, WIDTH), np.uint8)
    spots[2:50:4, 2:42:4] = np.arange(1, 121).reshape(12, 10)
    assert read_dataset(laid_out(tmp_path, each("masks/{}.png", dict.fromkeys(STEMS, spots)))).kind == "masks"


def test_the_mask_of_a_lost_image_is_no_object_of_its_namesake(tmp_path):
    for name, mask in zip(["a", "a_1", "a_2", "a_3", "a_4"], NUMBERS.values(), strict=False):
        save(tmp_path / f"masks/{name}.png", mask.clip(0, 1))
        save(tmp_path / f"images/{name.replace('3', '9')}.png", scene(len(name)))
    dataset = read_dataset(tmp_path)
    assert dataset.kind == "pixels" and "a_3.png is left out" in said(dataset, "bad-label")


def test_masks_find_their_images_beside_overlays_and_in_nnunets_names(tmp_path):
    masks = each("masks/{}.png", CLASSES)
    laid_out(laid_out(tmp_path / "a", masks), {}, "overlays/{}.jpg")
    laid_out(tmp_path / "b", each("labelsTr/{}.png", CLASSES), "imagesTr/{}_0000.png")
    for name, folder in {"a": "images", "b": "imagesTr"}.items():
        assert [one.image.parent.name for one in read_dataset(tmp_path / name).samples] == [folder] * 6


def test_one_inverted_mask_is_named(tmp_path):
    masks = {stem: (mask == 1) != (stem == "shot3") for stem, mask in NUMBERS.items()}
    assert "shot3.png may have" in said(read_dataset(laid_out(tmp_path, each("masks/{}.png", masks))), "bad-label")
