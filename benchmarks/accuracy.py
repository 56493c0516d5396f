"""What the defaults score on every data set, and how long they take, as the mean of some seeds.

    python benchmarks/accuracy.py DATA_FOLDER [--only aquarium fruits] [--against OTHER_CHECKOUT/src]

Other flags go to `convolva train`. The sets are those of docs/accuracy.md, each in a folder of its name.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
import side_view
from locating import hold_out
from processes import CONVOLVA, run


def few_of_each(folder, count, seed, scratch):
    rng = np.random.default_rng(seed)
    for source in sorted(folder.iterdir()):
        (scratch / "few" / source.name).mkdir(parents=True)
        for file in rng.choice(sorted(source.iterdir()), count, replace=False):
            shutil.copy(file, scratch / "few" / source.name)
    return scratch / "few"


def coco_split(file, every, scratch):
    """A training and a test folder, the second with every so-manyth image."""
    labels = json.loads(file.read_bytes())
    held = labels["images"][::every]
    for name, images in {"fit": [one for one in labels["images"] if one not in held], "held": held}.items():
        (scratch / name).mkdir()
        for image in images:
            shutil.copy(file.parent / "images" / image["file_name"], scratch / name)
        annotations = [one for one in labels["annotations"] if one["image_id"] in {image["id"] for image in images}]
        (scratch / name / "labels.json").write_text(json.dumps(labels | {"images": images, "annotations": annotations}))
    return scratch / "fit", scratch / "held"


# By name: the metric, and what to train on and to score given the data's folder, a seed and a scratch folder.
SETS = {
    "clothing": ("accuracy", lambda data, *_: (data / "clothing/train", data / "clothing/test")),
    "clothing-10": (
        "accuracy",
        lambda data, seed, scratch: (few_of_each(data / "clothing/train", 10, seed, scratch), data / "clothing/test"),
    ),
    "tiles": ("accuracy", lambda data, *_: (data / "tiles-groups.csv",) * 2),
    "aquarium": ("mAP50", lambda data, *_: (data / "aquarium",) * 2),
    "fruits": ("mAP50", lambda data, *_: (data / "fruits",) * 2),
    "bccd": ("mAP50-95", lambda data, *_: (data / "bccd",) * 2),
    "nuts": ("mAP50-95", lambda data, _, scratch: coco_split(data / "nuts/trainval.json", 5, scratch)),
    "raccoon": ("iou", lambda data, *_: (data / "raccoon/train_labels.csv", data / "raccoon/test_labels.csv")),
    "openfield": ("pixel_error", lambda data, _, scratch: hold_out(data / "openfield", 5, scratch)),
    "side-view": ("pixel_error", lambda _, __, scratch: side_view.write(scratch)),
}
TASKS = {"raccoon": ("--task", "localize")}


def measure(name, data, seed, flags, environment):
    metric, sources = SETS[name]
    with tempfile.TemporaryDirectory() as scratch:
        (train, test), out = sources(data, seed, Path(scratch)), Path(scratch) / "model"
        command = "train", train, "--out", out, "--seed", seed, *TASKS.get(name, ()), *flags
        trained = run(*CONVOLVA, *command, **environment)
        scores = json.loads(run(*CONVOLVA, "eval", out, test, "--json", **environment).output)
        recipe = json.loads((out / "training.json").read_bytes())["recipe"]
    chosen = "{model} {transfer} at {size[1]}x{size[0]}".format(**recipe)
    return scores["metrics"][metric], trained.seconds, trained.cpu_seconds, chosen


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--against", metavar="SRC", help="another version's source, to run in turn with this one")
    asked, flags = parser.parse_known_args()
    versions = {"this": {}} | ({"other": {"PYTHONPATH": asked.against}} if asked.against else {})

    print("| Set | Metric | Version | Mean | Each seed | Seconds | Processor seconds | Recipes |\n" + "|---" * 8 + "|")
    for name in asked.only:
        runs = [[measure(name, asked.data, seed, flags, one) for one in versions.values()] for seed in asked.seeds]
        for version, own in zip(versions, zip(*runs, strict=True), strict=True):
            scores, seconds, busy, recipes = zip(*own, strict=True)
            each, times = ", ".join(f"{score:.3f}" for score in scores), f"{fmean(seconds):.0f} | {fmean(busy):.0f}"
            cells = name, SETS[name][0], version, f"{fmean(scores):.3f}", each, times, "; ".join(dict.fromkeys(recipes))
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
