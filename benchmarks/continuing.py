"""Adding a class with `--from`, beside starting again. The first model lacks the class, and every image that has it.

python benchmarks/continuing.py clothing/train hat --test clothing/test
python benchmarks/continuing.py fruits Apple
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

from processes import CONVOLVA, run

from convolva.data.formats import read_dataset


def write_without(dataset, name, path):
    """A table of classes or of boxes."""
    rows = [["image", "split", "class", *(("xmin", "ymin", "xmax", "ymax") if dataset.kind == "boxes" else ())]]
    for sample in dataset.samples:
        if name not in sample.classes:
            labels = [[label] for label in sample.labels] or [[one.label, *one.box] for one in sample.objects]
            rows += [[sample.image.resolve(), sample.split or "train", *label] for label in labels]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("name", help="the class to add")
    parser.add_argument("--test", help="the images to score, if the data has no split of them")
    asked, flags = parser.parse_known_args()  # the rest go to `convolva train`

    with tempfile.TemporaryDirectory() as scratch:
        first, fewer = Path(scratch) / "first", Path(scratch) / "fewer.csv"
        run(*CONVOLVA, "train", write_without(read_dataset(asked.data), asked.name, fewer), "--out", first, *flags)
        for title, start in (("from", ("--from", first)), ("again", ())):
            trained = run(*CONVOLVA, "train", asked.data, "--out", out := Path(scratch) / title, *start, *flags)
            scores = json.loads(run(*CONVOLVA, "eval", out, asked.test or asked.data, "--json").output)
            print(f"{title:<6} {trained.seconds:6.1f} s, {trained.cpu_seconds:6.1f} processor seconds:", end=" ")
            print(scores["metrics"], f"{asked.name}:", scores["per_name"].get(asked.name), flush=True)


if __name__ == "__main__":
    main()
