"""One network and recipe from scratch, on our kernels and on PyTorch's at their best (channels last, bfloat16).

python benchmarks/from_scratch.py FASHION_MNIST_FOLDER [flags of convolva train]
"""

import json
import sys
import tempfile
from pathlib import Path

from processes import CONVOLVA, TUNED_MALLOC, run


def main(data, *flags):
    for device, environment in (("cpu", {}), ("torch-cpu", TUNED_MALLOC)):
        with tempfile.TemporaryDirectory() as out:
            command = ("train", data, "--out", out, "--transfer", "none", "--device", device, *flags)
            seconds = run(*CONVOLVA, *command, **environment).seconds
            last = json.loads((Path(out) / "training.json").read_text())["evaluations"][-1]
        print(f"{device:<10} {seconds:6.1f} s  {last['split']} accuracy {last['metrics']['accuracy']:.2%}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
