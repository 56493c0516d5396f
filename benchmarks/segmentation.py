"""Segmentation as a user runs it, scored without Convolva: python segmentation.py DATA SCRATCH [PART...]

DATA holds the sets `nuclei`, `nuts` and `tiles`, and `tiles-groups.csv`. The parts are nuclei, mosaic and onnx (which
use the model of nuclei, or any other that is there), nuts, tiles, and peer (which needs segmentation-models-pytorch).
"""

import csv
import json
import runpy
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image
from processes import CONVOLVA, run

HERE = Path(__file__).parent


def convolva(*arguments):
    """What it printed, its seconds and its peak memory in GB."""
    finished = run(*CONVOLVA, *arguments)
    return finished.output, finished.seconds, finished.peak_megabytes / 1024


def trained(data, out, task):
    printed, seconds, _ = convolva("train", data, "--task", task, "--out", out, "--overwrite")
    print(printed, f"Training took {seconds:.1f} s", sep="")


def array(path):
    return np.asarray(Image.open(path))


def tally(truth, found):
    """TP, FP and FN at IoU 0.5, between two label images. Above a half, an object can match only one."""
    pairs, shared = np.unique(truth.astype(np.int64) << 32 | found, return_counts=True)
    ours, theirs = pairs >> 32, pairs & 0xFFFFFFFF
    union = np.bincount(ours, shared)[ours] + np.bincount(theirs, shared)[theirs] - shared
    right = np.count_nonzero((shared / union > 0.5) & (ours > 0) & (theirs > 0))
    return np.array([right, len(set(theirs) - {0}) - right, len(set(ours) - {0}) - right])


def stated(counts):
    return "TP / (TP + FP + FN) = {} / ({} + {} + {}) = {:.3f}".format(counts[0], *counts, counts[0] / counts.sum())


def nuclei(data, scratch):
    trained(data / "nuclei/train", scratch / "nuclei", "segment")
    convolva("predict", scratch / "nuclei", data / "nuclei/test/images", "--masks", scratch / "nuclei-masks")
    masks = sorted((data / "nuclei/test/masks").iterdir())
    print("nuclei:", stated(sum(tally(array(one), array(scratch / "nuclei-masks" / one.name)) for one in masks)))


def mosaic(data, scratch):
    """The test images side by side in rows, again and again, with black where a row is not full.

    They go by height, and last in a random order, which no recipe was developed on.
    """
    names = sorted((data / "nuclei/test/images").iterdir(), key=lambda path: Image.open(path).height)
    parts = [(np.asarray(Image.open(one).convert("RGB")), array(one.parents[1] / "masks" / one.name)) for one in names]
    alone = [
        tally(mask, array(scratch / "nuclei-masks" / one.name)) for one, (_, mask) in zip(names, parts, strict=True)
    ]
    by_height, shuffled = (
        list(range(len(parts))) * 20,
        np.random.default_rng(0).permutation(20 * len(parts)) % len(parts),
    )
    for width, height, order in ((3000, 2000, by_height), (6000, 4000, by_height), (6000, 4000, shuffled)):
        pixels, truth = np.zeros((height, width, 3), np.uint8), np.zeros((height, width), np.int32)
        left = top = bottom = 0
        expected = np.zeros(3, int)
        for index in order:
            (image, mask), (rows, columns) = parts[index], parts[index][1].shape
            left, top = (0, bottom) if left + columns > width else (left, top)
            if top + rows <= height:
                place = np.s_[top : top + rows, left : left + columns]
                pixels[place], truth[place] = image, (mask.astype(np.int32) + truth.max()) * (mask > 0)
                left, bottom, expected = left + columns, max(bottom, top + rows), expected + alone[index]
        Image.fromarray(pixels).save(path := scratch / "mosaic.png", compress_level=1)
        files = "--masks", scratch / "mosaic-masks", "--csv", scratch / "mosaic.csv"
        _, seconds, memory = convolva("predict", scratch / "nuclei", path, *files)
        print(f"{width} x {height}: {seconds:.1f} s, {memory:.2f} GB")
        print(
            "  whole:", stated(tally(truth, array(scratch / "mosaic-masks/mosaic.png"))), "\n  parts:", stated(expected)
        )


def nuts(data, scratch):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth, labels = COCO(data / "nuts/trainval.json"), json.loads((data / "nuts/trainval.json").read_text())
    held = [one["id"] for one in labels["images"]][3::4]
    labels["images"] = [one for one in labels["images"] if one["id"] not in held]
    labels["annotations"] = [one for one in labels["annotations"] if one["image_id"] not in held]
    (folder := scratch / "nuts-train").mkdir(exist_ok=True)
    (folder / "labels.json").write_text(json.dumps(labels))
    for one in labels["images"]:
        shutil.copy(data / "nuts/images" / one["file_name"], folder)
    trained(folder, scratch / "nuts", "segment")
    photos, ids = (
        [data / "nuts/images" / truth.imgs[i]["file_name"] for i in held],
        {c["name"]: i for i, c in truth.cats.items()},
    )
    answers = map(json.loads, convolva("predict", scratch / "nuts", *photos, "--json")[0].splitlines())
    found = [
        {"image_id": image, "category_id": ids[one["label"]], "score": one["score"], "segmentation": one["mask"]}
        for image, answer in zip(held, answers, strict=True)
        for one in answer["objects"]
    ]
    truth.dataset.setdefault("info", {})
    scores = COCOeval(truth, truth.loadRes(found), "segm")
    scores.params.imgIds = held
    scores.evaluate(), scores.accumulate(), scores.summarize()
    print(f"nuts: mask mAP50 {scores.stats[1]:.3f}, mAP50-95 {scores.stats[0]:.3f}")


def split_tiles(data, scratch):
    for row in csv.DictReader((data / "tiles-groups.csv").read_text().splitlines()):
        (folder := scratch / f"tiles-{row['split']}" / row["label"]).mkdir(parents=True, exist_ok=True)
        for suffix in (".jpg", ".png"):
            shutil.copy((data / row["image"]).with_suffix(suffix), folder)
    return scratch / "tiles-train", scratch / "tiles-test"


def score_tiles(test, masks):
    areas = defaultdict(lambda: np.zeros(3))
    for path in test.rglob("*.png"):
        truth, found = array(path) > 127, array(masks / path.relative_to(test)) > 127
        for kind in ("all", path.parent.name):
            areas[kind] += (truth & found).sum(), (truth | found).sum(), truth.sum()
    for kind, (shared, union, labelled) in sorted(areas.items()):
        print(
            f"  {kind:12}",
            f"IoU {shared / union:.3f}, recall {shared / labelled:.3f}" if labelled else f"{union:,.0f} false pixels",
        )


def tiles(data, scratch):
    train, test = split_tiles(data, scratch)
    trained(train, scratch / "tiles", "semantic")
    convolva("predict", scratch / "tiles", *test.rglob("*.jpg"), "--masks", scratch / "tiles-masks")
    score_tiles(test, scratch / "tiles-masks")


def peer(data, scratch):
    train, test = split_tiles(data, scratch)
    subprocess.run([sys.executable, HERE / "peers/smp_unet.py", train, test, scratch / "peer-masks"], check=True)
    score_tiles(test, scratch / "peer-masks")


def onnx(data, scratch):
    import onnxruntime

    from convolva import load

    mask_of = runpy.run_path(HERE.parent / "examples/segment_with_onnx.py")["mask_of"]
    for name, pattern in {"nuclei": "test/images/*.png", "nuts": "images/*.jpg", "tiles": "*/*/exp1*0.jpg"}.items():
        if (scratch / name).is_dir():
            convolva("export", scratch / name, "--out", scratch / f"{name}.onnx")
            session, images = (
                onnxruntime.InferenceSession(scratch / f"{name}.onnx"),
                sorted((data / name).glob(pattern)),
            )
            results = load(scratch / name, precision="float32").predict(images)
            pairs = [(result.mask, mask_of(session, image)) for result, image in zip(results, images, strict=True)]
            differing, marked = (
                sum(np.count_nonzero(a != b) for a, b in pairs),
                sum(np.count_nonzero(a) for a, _ in pairs),
            )
            print(
                f"{name}: in {len(images)} images, {differing:,} pixels differ, of {marked:,} that are not background"
            )


if __name__ == "__main__":
    data, scratch = map(Path, sys.argv[1:3])
    scratch.mkdir(parents=True, exist_ok=True)
    for part in sys.argv[3:] or ("nuclei", "mosaic", "nuts", "tiles", "onnx"):
        globals()[part](data, scratch)
