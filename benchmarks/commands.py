"""Every command as a whole process, on a small and a large input. The better of two runs, so caches are warm.

python benchmarks/commands.py CLASS_FOLDERS
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
from PIL import Image
from processes import CONVOLVA, run
from side_by_side import heading, row


def until_it_answers(route, *arguments):
    began, command = time.perf_counter(), [*CONVOLVA, *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            httpx.get(server.stdout.readline().split()[-1] + route, trust_env=False).raise_for_status()
            return time.perf_counter() - began
        finally:
            server.terminate()


def main(large, work):
    small, photo, big = work / "small", next(path for path in large.glob("*/*") if path.is_file()), work / "big.jpg"
    for folder in sorted(large.iterdir())[:2]:
        (small / folder.name).mkdir(parents=True)
        for image in sorted(folder.iterdir())[:10]:
            shutil.copy(image, small / folder.name)
    Image.open(photo).convert("RGB").resize((4000, 3000)).save(big)

    def commands(data, image, images, network):
        model = work / f"model-{network}"
        return {
            "check": ["check", data],
            "train --transfer head": ["train", data, "--transfer", "head", "--out", model, "--overwrite", "--quiet"],
            "predict": ["predict", model, images],
            "predict --draw": ["predict", model, images, "--draw", work / f"drawn-{network}"],
            "predict --sort": ["predict", model, images, "--sort", work / f"sorted-{network}"],
            "predict --labels": [
                "predict",
                model,
                images,
                "--labels",
                work / f"to-correct-{network}",
                "--format",
                "labelme",
            ],
            "eval": ["eval", model, data],
            "eval --report": ["eval", model, data, "--report", work / "report.html"],
            "compare": ["compare", model, model, data, "--split", "val"],
            "export": ["export", model, "--out", work / "model.onnx"],
            "summary": ["summary", network],
            "filter": ["filter", image, "--kernel", "sobel", "--out", work / "filtered.jpg"],
        }

    cases = commands(small, photo, photo, "lenet"), commands(large, big, large, "resnet152")
    heading("Seconds", "Small", "Large")
    for name in cases[0]:
        row(f"`{name}`", *(min(run(*CONVOLVA, *case[name]).seconds for _ in range(2)) for case in cases))
    servers = {
        "serve": [("/health", "serve", work / f"model-{network}") for network in ("lenet", "resnet152")],
        "label": [("/view", "label", data, "--out", work / f"{data.name}.csv") for data in (small, large)],
    }
    for name, both in servers.items():
        row(f"`{name}`", *(min(until_it_answers(*case) for _ in range(2)) for case in both))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        main(Path(sys.argv[1]), Path(work))
