"""The memory that is foreseen for an upload, against what the system counts."""

import io
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image
from servers import post, serving
from small_models import small_model

from convolva.data.sources import open_image
from convolva.serve import Limits
from convolva.serve.memory import bytes_a_pixel

WIDTH, HEIGHT = 2000, 1200

# Each in a fork, whose peak starts from what it has.
PEAKS = """
import os, re, sys
from pathlib import Path
from PIL import Image
from convolva.data.resize import Resize

def resident(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

resize = Resize(224, 224)
resize.load(Image.new("RGB", (500, 500)))
for path in sys.argv[1:]:
    if not os.fork():
        before = resident("VmRSS")
        resize.load(path)
        print(resident("VmHWM") - before, flush=True)
        os._exit(0)
    os.wait()
"""


def saved(mode, kind, size=(WIDTH, HEIGHT), **options):
    content = io.BytesIO()
    Image.new(mode, size, (9, 9, 9, 128)[: len(mode)]).save(content, kind, **options)
    return content.getvalue()


def premultiplied():
    content = io.BytesIO()
    samples = np.ones((HEIGHT, WIDTH, 4), np.uint16)
    tifffile.imwrite(content, samples, compression="zlib", photometric="rgb", extrasamples=["assocalpha"])
    return content.getvalue()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_format_takes_more_than_is_foreseen(tmp_path):
    files = {
        "png": saved("RGBA", "png"),
        "webp": saved("RGBA", "webp", method=0),
        "jp2": saved("RGBA", "jpeg2000"),
        "jpg": saved("CMYK", "jpeg", progressive=True),
        "tif": premultiplied(),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    printed = subprocess.check_output([sys.executable, "-c", PEAKS, *(tmp_path / name for name in files)])
    for (name, content), peak in zip(files.items(), map(int, printed.split()), strict=True):
        with open_image(content) as stored:
            assert peak < bytes_a_pixel(content, stored, 224) * WIDTH * HEIGHT + 10e6, name  # with the codec's code


def test_the_limit_refuses_a_costly_format_and_takes_a_larger_jpeg(tmp_path_factory):
    with serving(small_model("classify", tmp_path_factory).folder, limits=Limits(memory=30)) as client:
        for route in ("/predict", "/draw"):
            refused = client.post(route, files={"image": saved("RGBA", "webp", method=0)})
            assert "30 MB of memory (--max-memory), which allows 1.67 megapixels" in refused.text
        assert post(client, saved("RGB", "jpeg", (3000, 2600))).status_code == 200
