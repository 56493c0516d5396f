"""How well edited duplicates and similar images are found, and what that costs.

python benchmarks/similar.py copies clothing
python benchmarks/similar.py groups tiles-groups.csv --column tile
python benchmarks/similar.py shots clothing/train
python benchmarks/similar.py pairs bccd
python benchmarks/similar.py cost clothing --against OTHER_CHECKOUT/src
python benchmarks/similar.py scale clothing
"""

import argparse
import csv
import tempfile
from collections import Counter, defaultdict
from itertools import islice, product
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image, ImageEnhance, ImageOps
from processes import CONVOLVA, run

import convolva
from convolva.data import prepare
from convolva.data.files import find_images
from convolva.data.records import Dataset, Sample
from convolva.data.resize import Resize

NETWORK = "mobilenet_v3_large"
PLANTED = 30
VALIDATION = 0.15  # as a classifier draws by default


def cropped(image, rng, most=0.06):
    left, top, right, bottom = rng.uniform(0, most, 4) * (image.size * 2)
    return image.crop((left, top, image.width - right, image.height - bottom))


def brightened(image, rng):
    return ImageEnhance.Brightness(image).enhance(1 + rng.choice([-1, 1]) * rng.uniform(0.05, 0.3))


def recoloured(image, rng):
    hue, *rest = image.convert("HSV").split()
    turn = int(rng.integers(-25, 26))
    image = Image.merge("HSV", (hue.point(lambda value: (value + turn) % 256), *rest)).convert("RGB")
    return ImageEnhance.Color(image).enhance(rng.uniform(0, 1.6))


def rotated(image, rng, most=6):
    return image.rotate(rng.choice([-1, 1]) * rng.uniform(1, most), Image.Resampling.BILINEAR)


def letterboxed(image, rng):
    return ImageOps.pad(image, (416, 416), color=(int(rng.choice([0, 114, 255])),) * 3)


def reshot(image, rng):
    """As from another viewpoint: nearer, off centre, in perspective, and in other light."""
    side = rng.uniform(0.6, 0.8)
    corners = rng.uniform(0, 1 - side, 2) + side * np.array([[0, 0], [0, 1], [1, 1], [1, 0]])
    quad = (corners + rng.uniform(-0.08, 0.08, (4, 2))).clip(0, 1) * image.size
    return brightened(image.transform(image.size, Image.Transform.QUAD, quad.ravel(), Image.Resampling.BILINEAR), rng)


def all_at_once(image, rng):
    return brightened(recoloured(cropped(rotated(ImageOps.mirror(image), rng), rng), rng), rng).resize((416, 416))


def findings_on(samples):
    return prepare.inspect(Dataset(Path(), "", "labels", ("any",), tuple(samples))).findings


def unlabelled(paths, split=None):
    return [Sample(str(path), path, ("any",), split=split) for path in paths]


def copies(asked):
    """Plant edited copies of training images in the test split, and check the whole."""
    for seed in range(asked.runs):
        planted_copies(asked.data / "train", asked.data / "test", seed)


def planted_copies(train, test, seed):
    rng, originals, planted = np.random.default_rng(seed), find_images(train), {}
    edits = [cropped, brightened, recoloured, rotated, letterboxed, all_at_once]
    with tempfile.TemporaryDirectory() as scratch:
        for index, path in enumerate(rng.choice(originals, PLANTED, replace=False)):
            edit, copy = edits[index % len(edits)], Path(scratch, f"{index}.jpg")
            edit(Image.open(path).convert("RGB"), rng).save(copy, quality=int(rng.integers(60, 95)))
            planted[str(path), str(copy)] = edit.__name__
        scored = [*find_images(test), *find_images(Path(scratch))]
        findings = findings_on(unlabelled(originals, "train") + unlabelled(scored, "test"))
    called = {finding.files for finding in findings if finding.kind in ("leak", "duplicate")}
    missed = [edit for pair, edit in planted.items() if pair not in called]
    print(
        f"seed {seed}: {PLANTED - len(missed)} of {PLANTED} edited copies, {len(called - set(planted))} other pairs",
        *missed,
    )


def groups(asked):
    """How many of the groups that a table lists a default split keeps on one side, when it is not told of them."""
    table, column = asked.data, asked.column
    with table.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    samples = tuple(Sample(row[column], table.parent / row["image"], (row["label"],)) for row in rows)
    dataset = Dataset(table, "", "labels", tuple(sorted({row["label"] for row in rows})), samples)
    several = [name for name, count in Counter(row[column] for row in rows).items() if count > 1]
    for seed in range(asked.runs):
        prepared, sides = prepare.prepare(dataset, Resize(224, 224), VALIDATION, seed=seed), defaultdict(set)
        for index, sample in enumerate(prepared.store.samples):
            sides[sample.name].add(index in prepared.val)
        whole = sum(len(sides[name]) == 1 for name in several)
        share = len(prepared.val) / len(rows)
        print(f"seed {seed}: {whole} of {len(several)} groups of several images on one side; {share:.1%} validate")


def shots(asked):
    """Plant second shots of images whose folders are their classes, and see what a network's features add."""
    rng, originals = np.random.default_rng(0), find_images(asked.data)
    samples = [Sample(str(path), path, (path.parent.name,)) for path in originals]
    chosen = rng.choice(len(samples), 2 * PLANTED, replace=False)
    with tempfile.TemporaryDirectory() as scratch:
        for index in chosen:
            reshot(Image.open(originals[index]).convert("RGB"), rng).save(shot := Path(scratch, f"{index}.jpg"))
            samples.append(Sample(shot.name, shot, samples[index].labels))
        dataset, subjects = Dataset(Path(), "", "labels", (), tuple(samples)), np.r_[: len(originals), chosen]
        for name, describe in (("pixels", None), ("pixels and features", features)):
            relations = prepare.prepare(dataset, Resize(224, 224), 0, describe=describe).relations
            sets, ends = relations.groups(), np.sort(subjects[relations.similar])
            others = np.unique(ends[ends[:, 0] != ends[:, 1]], axis=0)
            print(
                f"{name}: {(sets[len(originals) :] == sets[chosen]).sum()} of {len(chosen)} second shots, "
                f"{len(others)} other pairs, at most {np.bincount(sets).max()} images in a set"
            )


def features(store):
    import torch

    network = convolva.nets.create(NETWORK, classes=2, pretrained=True).eval()
    weights, rows = convolva.nets.weights_for(NETWORK), []
    network.pool.register_forward_hook(lambda _, __, pooled: rows.append(pooled.flatten(1).numpy()))
    with torch.inference_mode():
        for some in np.array_split(np.arange(len(store)), 1 + len(store) // 8):
            pixels = (store.take(some) / 255 - weights.mean) / weights.std
            network(torch.from_numpy(pixels).float().permute(0, 3, 1, 2))
    return np.concatenate(rows)


def pairs(asked):
    """What is called a duplicate, or similar, among images where nothing was planted."""
    for finding in findings_on(unlabelled(find_images(asked.data))):
        if finding.kind in ("duplicate", "similar-images"):
            print(f"{finding.kind}: {len(finding.files)} images:", *finding.files[:8])


def cost(asked):
    """Whole runs of `train --transfer head`, by this source and another in turn."""
    with tempfile.TemporaryDirectory() as out:
        compare(asked, "train", asked.data / "train", "--transfer", "head", "--out", out, "--overwrite")


def scale(asked):
    """Check ever more images: patches of 128 pixels that do not overlap, twelve from each photo."""
    photos = (Image.open(path).resize((384, 512)) for path in find_images(asked.data))
    corners = list(product(range(0, 384, 128), range(0, 512, 128)))
    patches = enumerate(photo.crop((x, y, x + 128, y + 128)) for photo in photos for x, y in corners)
    with tempfile.TemporaryDirectory() as folder:
        for name in "01":
            Path(folder, name).mkdir()
        for more in (5_000, 15_000):
            for index, patch in islice(patches, more):
                patch.save(Path(folder, str(index % 2), f"{index}.jpg"))
            print(f"{index + 1:,} images")
            compare(asked, "check", folder)


def compare(asked, *arguments):
    """Medians, after a run of each that fills the caches."""
    sources = [Path(convolva.__file__).parents[1], *asked.against]
    rounds = [[run(*CONVOLVA, *arguments, PYTHONPATH=str(one)) for one in sources] for _ in range(1 + asked.runs)]
    for source, *runs in zip(sources, *rounds[1:], strict=True):
        print(
            f"{source}: {median(one.seconds for one in runs):.2f} s, "
            f"{median(one.cpu_seconds for one in runs):.2f} s of CPU, "
            f"{median(one.peak_megabytes for one in runs):.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (copies, groups, shots, pairs, cost, scale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=int, default=5, help="seeds, or timed runs")
    parser.add_argument("--column", default="group", help="of the table of groups")
    parser.add_argument("--against", type=Path, nargs="*", default=[], help="the `src` of other versions to time")
    asked = parser.parse_args()
    parts[asked.part](asked)
