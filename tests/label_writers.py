"""One data set, written as each tool writes it. A writer returns the content of each label file.

`images` maps the path of an 80 x 60 image to its labels: a class, boxes `(class, x0, y0, x1, y1)`, or named points.
"""

import csv
import io
import json
from pathlib import PurePath
from xml.sax.saxutils import escape, quoteattr

WIDTH, HEIGHT = 80, 60


def table(*rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def beside(image, suffix):
    return str(PurePath(image).with_suffix(suffix))


def coco(annotations, categories):
    images = [{"id": i, "file_name": image, "width": WIDTH, "height": HEIGHT} for i, image in enumerate(annotations)]
    flat = [one | {"image_id": i} for i, some in enumerate(annotations.values()) for one in some]
    return {"export.json": json.dumps({"images": images, "annotations": flat, "categories": categories})}


def yolo(rows, config):
    files = {beside(image, ".txt"): "".join(" ".join(map(str, row)) + "\n" for row in rows[image]) for image in rows}
    return files | {"data.yaml": json.dumps(config)}


def labelme(shapes, flags=None):
    size = {"imageData": None, "imageHeight": HEIGHT, "imageWidth": WIDTH}
    return {
        beside(image, ".json"): json.dumps(
            {"flags": (flags or {}).get(image, {}), "shapes": some, "imagePath": PurePath(image).name} | size, indent=2
        )
        for image, some in shapes.items()
    }


def labelme_shape(label, kind, *points, group=None):
    return {"label": label, "points": points, "group_id": group, "shape_type": kind, "flags": {}}


def cvat(shapes):
    images = "".join(
        f'<image id="{i}" name={quoteattr(image)} width="{WIDTH}" height="{HEIGHT}">{"".join(some)}</image>\n'
        for i, (image, some) in enumerate(shapes.items())
    )
    return {"annotations.xml": f"<annotations><version>1.1</version><meta/>\n{images}</annotations>"}


def label_studio(values, form="json"):
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    tasks = []
    for i, (image, some) in enumerate(values.items(), 1):
        data = {"image": f"/data/upload/3/5d9e7849-{PurePath(image).name}"}
        if form == "json":
            results = [{"id": f"r{n}", "from_name": "label", "value": one} | size for n, one in enumerate(some)]
            tasks.append({"id": i, "annotations": [{"id": i, "result": results}], "data": data})
        else:
            label = some[0]["choices"][0] if some and "choices" in some[0] else [one | size for one in some] or ""
            tasks.append({"annotation_id": i, "annotator": 1, "id": i, **data, "label": label, "lead_time": 2.5})
    if form != "csv":
        return {"project-3.json": json.dumps(tasks)}
    rows = ([json.dumps(cell) if isinstance(cell, list) else cell for cell in task.values()] for task in tasks)
    return {"project-3.csv": table(tasks[0], *rows)}


def via(regions, tags=None, form="json"):
    """`regions` are pairs of a shape and its class."""
    names = {image: PurePath(image).name for image in regions}
    own = tags or {image: {} for image in regions}
    if form == "csv":
        header = "filename file_size file_attributes region_count region_id region_shape_attributes region_attributes"
        rows = [
            (names[image], 9, json.dumps(own[image]), len(some), i, json.dumps(shape), json.dumps(attributes))
            for image, some in regions.items()
            for i, (shape, attributes) in enumerate([(shape, {"what": name}) for shape, name in some] or [({}, {})])
        ]
        return {"via_export.csv": table(header.split(), *rows)}
    entries = {
        f"{names[image]}9": {
            "filename": names[image],
            "size": 9,
            "regions": [{"shape_attributes": shape, "region_attributes": {"what": name}} for shape, name in some],
            "file_attributes": own[image],
        }
        for image, some in regions.items()
    }
    return {"via_export.json": json.dumps(entries if form == "json" else {"_via_img_metadata": entries})}


def classes_as(images):
    names, nothing = sorted(set(images.values())), dict.fromkeys(images, ())
    choices = {image: [{"choices": [name]}] for image, name in images.items()}
    tags = {image: {"what": name} for image, name in images.items()}
    ticks = ([image, *(int(name == one) for one in names)] for image, name in images.items())
    return {
        "label CSV": {"export.csv": table(("file", "class"), *images.items())},
        "label CSV, one-hot": {"labels.csv": table(("file", *names), *ticks)},
        "label list": {"labels.txt": "".join(f"{image} {name}\n" for image, name in images.items())},
        "LabelMe": labelme(nothing, {image: {one: one == name for one in names} for image, name in images.items()}),
        "CVAT": cvat({image: [f"<tag label={quoteattr(name)}/>"] for image, name in images.items()}),
        **{f"Label Studio, {form}": label_studio(choices, form) for form in ("json", "json-min", "csv")},
        **{f"VIA, {form}": via(nothing, tags, form) for form in ("json", "project", "csv")},
    }


def boxes_as(images):
    names = sorted({box[0] for boxes in images.values() for box in boxes})

    def each(written):
        """`written` takes a box's class, corner and size."""
        return {
            image: [written(name, x0, y0, x1 - x0, y1 - y0) for name, x0, y0, x1, y1 in boxes]
            for image, boxes in images.items()
        }

    def voc_object(name, x, y, w, h):
        sides = f"<xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>"
        return f"<object><name>{escape(name)}</name><bndbox>{sides}</bndbox></object>"

    def cvat_box(name, x, y, w, h):
        return f'<box label={quoteattr(name)} xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"/>'

    def percentages(name, x, y, w, h):
        sides = {"x": x / WIDTH, "y": y / HEIGHT, "width": w / WIDTH, "height": h / HEIGHT}
        return {key: 100 * value for key, value in sides.items()} | {"rotation": 0, "rectanglelabels": [name]}

    def yolo_row(name, x, y, w, h):
        return names.index(name), (x + w / 2) / WIDTH, (y + h / 2) / HEIGHT, w / WIDTH, h / HEIGHT

    rows = [(image, *box) for image, boxes in images.items() for box in boxes or [()]]
    rectangles = each(lambda name, x, y, w, h: ({"name": "rect", "x": x, "y": y, "width": w, "height": h}, name))
    return {
        "Pascal VOC": {
            beside(image, ".xml"): f"<annotation>{''.join(some)}</annotation>"
            for image, some in each(voc_object).items()
        },
        "COCO": coco(
            each(lambda name, *box: {"category_id": 7 * names.index(name), "bbox": box}),
            [{"id": 7 * i, "name": name} for i, name in enumerate(names)],
        ),
        "YOLO": yolo(each(yolo_row), {"names": names}),
        "box CSV": {"export.csv": table(("filename", "class", "xmin", "ymin", "xmax", "ymax"), *rows)},
        "LabelMe": labelme(each(lambda name, x, y, w, h: labelme_shape(name, "rectangle", (x + w, y), (x, y + h)))),
        "CVAT": cvat(each(cvat_box)),
        **{f"Label Studio, {form}": label_studio(each(percentages), form) for form in ("json", "json-min", "csv")},
        **{f"VIA, {form}": via(rectangles, form=form) for form in ("json", "project", "csv")},
    }


def points_as(images):
    names = sorted({name for points in images.values() for name in points})

    def each(written):
        return {image: [written(name, x, y) for name, (x, y) in points.items()] for image, points in images.items()}

    def flat(written, absent):
        return {
            image: [value for name in names for value in (written(*points[name]) if name in points else absent)]
            for image, points in images.items()
        }

    rows = [(image, *cells) for image, cells in flat(lambda x, y: (x, y), ("", "")).items()]
    parts = [name for name in names for _ in "xy"]
    headers = ("scorer", *["me"] * len(parts)), ("bodyparts", *parts), ("coords", *"xy" * len(names))
    triples, fractions = flat(lambda x, y: (x, y, 2), (0, 0, 0)), flat(lambda x, y: (x / WIDTH, y / HEIGHT, 2), [0] * 3)
    marks = each(lambda name, x, y: {"x": 100 * x / WIDTH, "y": 100 * y / HEIGHT, "width": 1, "keypointlabels": [name]})
    dots = each(lambda name, x, y: ({"name": "point", "cx": x, "cy": y}, name))
    return {
        "COCO": coco(
            {image: [{"category_id": 1, "keypoints": values}] for image, values in triples.items()},
            [{"id": 1, "name": "mouse", "keypoints": names}],
        ),
        "YOLO": yolo(
            {image: [(0, 0.5, 0.5, 1, 1, *values)] for image, values in fractions.items()},
            {"names": ["mouse"], "kpt_shape": [len(names), 3], "kpt_names": {0: names}},
        ),
        "point CSV": {"export.csv": table(("file", *(f"{name}_{axis}" for name in names for axis in "xy")), *rows)},
        "DeepLabCut": {"CollectedData_me.csv": table(*headers, *rows)},
        "LabelMe": labelme(each(lambda name, x, y: labelme_shape(name, "point", (x, y)))),
        "CVAT": cvat(each(lambda name, x, y: f'<points label={quoteattr(name)} points="{x},{y}"/>')),
        **{f"Label Studio, {form}": label_studio(marks, form) for form in ("json", "json-min", "csv")},
        **{f"VIA, {form}": via(dots, form=form) for form in ("json", "project", "csv")},
    }
