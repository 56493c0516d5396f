"""`convolva predict` as a whole process: one photo beside PyTorch's imports, and 2,000 beside a DataLoader script.

python benchmarks/prediction.py FOLDER_OF_JPEG_PHOTOS MODEL
"""

import json
import shutil
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from processes import CONVOLVA, TUNED_MALLOC, run

from convolva.nets import imagenet_classes

PHOTOS = 2000
PRETRAINED = "mobilenet_v3_large", "resnet18", "convnext_tiny"


def start_up(photo, model):
    commands = {
        "import torch, torchvision": (sys.executable, "-c", "import torch, torchvision"),
        "convolva --help": (*CONVOLVA, "--help"),
        "convolva predict MODEL photo": (*CONVOLVA, "predict", model, photo),
        **{f"convolva predict {name} photo": (*CONVOLVA, "predict", name, photo) for name in PRETRAINED},
    }
    rounds = [{name: run(*command).seconds for name, command in commands.items()} for _ in range(5)]
    seconds = {name: median(times[name] for times in rounds) for name in commands}
    for name, each in seconds.items():
        print(f"{name:<44} {each:6.3f} s  {each / seconds['import torch, torchvision']:4.0%}", flush=True)


def whole_folder(photos):
    with tempfile.TemporaryDirectory() as scratch:
        for index, photo in enumerate(islice(cycle(photos), PHOTOS)):
            part = Path(scratch, "first" if index < PHOTOS // 10 else "rest")
            part.mkdir(exist_ok=True)
            shutil.copy(photo, part / f"{index:04}.jpg")
        few = run(*CONVOLVA, "predict", "resnet18", Path(scratch, "first"), "--json")
        ours = run(*CONVOLVA, "predict", "resnet18", scratch, "--json")
        for count, done in ((PHOTOS // 10, few), (PHOTOS, ours)):
            print(
                f"{f'convolva, {count:,} photos':<36} {done.seconds:6.2f} s  {done.peak_megabytes:5.0f} MB", flush=True
            )
        answers = [imagenet_classes().index(json.loads(line)["label"]) for line in ours.output.splitlines()]
        script = (sys.executable, Path(__file__).parent / "peers/dataloader_predict.py", scratch)
        for name, words, environment in (("DataLoader", (), {}), ("DataLoader at its best", ("best",), TUNED_MALLOC)):
            done = run(*script, *words, **environment)
            same = sum(int(line) == answer for line, answer in zip(done.output.split(), answers, strict=True)) / PHOTOS
            print(f"{name:<36} {done.seconds:6.2f} s  {done.seconds / ours.seconds:.1f}x, {same:.1%} the same answers")


if __name__ == "__main__":
    found = sorted(Path(sys.argv[1]).rglob("*.jpg"))
    start_up(found[0], sys.argv[2])
    whole_folder(found)
