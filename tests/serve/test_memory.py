"""The memory that is foreseen for an upload, against what the system counts, and files that take more."""

import gc
import io
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import psutil
import pytest
import tifffile
from PIL import Image
from servers import post, serving
from small_models import small_model

from convolva.data.bounded import foreseen_bytes
from convolva.data.resize import Resize
from convolva.data.sources import Header, UnreadableImage, open_image
from convolva.serve import Limits
from convolva.serve.decoders import Decoders

WIDTH, HEIGHT = 2000, 1200

# Each in a fork, whose peak starts from what it has. Importing the TIFF reader is paid once, and not for each image.
PEAKS = """
import io, os, re, sys
from pathlib import Path
from PIL import Image
from convolva.data.resize import Resize

def resident(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

resize = Resize(224, 224)
Image.new("RGB", (500, 500)).save(first := io.BytesIO(), "tiff")
resize.load(first.getvalue())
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


def tiff(samples, **options):
    content = io.BytesIO()
    tifffile.imwrite(content, samples, **{"compression": "zlib", "photometric": "rgb"} | options)
    return content.getvalue()


def tiff_that_lies(side, pages=1):
    """Its last page declares 16 x 16 pixels, and its one strip is a PNG of `side` x `side`."""
    content = io.BytesIO()
    with tifffile.TiffWriter(content) as writer:
        for size in [16] * (pages - 1) + [side]:
            strips = iter([imagecodecs.png_encode(np.zeros((size, size), np.uint16), level=1)])
            writer.write(strips, shape=(16, 16), dtype=np.uint16, compression="png")
    return content.getvalue()


def png_of_many_chunks(count):
    """Pillow keeps a record of each private chunk as it reads the header."""
    content, chunk = saved("RGB", "png", (8, 8)), bytes(4) + b"prIv" + zlib.crc32(b"prIv").to_bytes(4)
    return content[:33] + chunk * count + content[33:]


def foreseen(content):
    with open_image(content) as stored:
        return foreseen_bytes(content, stored, Resize(224, 224))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_usual_file_takes_more_than_is_foreseen(tmp_path):
    second_frame = Image.new("RGBA", (WIDTH, HEIGHT), "red")
    files = {
        "png": saved("RGBA", "png"),
        "webp": saved("RGBA", "webp", method=0),
        "animation": saved("RGBA", "webp", method=0, save_all=True, append_images=[second_frame]),
        "jp2": saved("RGBA", "jpeg2000"),
        "progressive": saved("CMYK", "jpeg", progressive=True),
        "premultiplied": tiff(np.ones((HEIGHT, WIDTH, 4), np.uint16), extrasamples=["assocalpha"]),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    printed = subprocess.check_output([sys.executable, "-c", PEAKS, *(tmp_path / name for name in files)])
    for (name, content), peak in zip(files.items(), map(int, printed.split()), strict=True):
        assert peak < foreseen(content) + 10e6, name  # with the codec's code


def test_the_limit_refuses_a_costly_format_and_takes_a_larger_jpeg(tmp_path_factory):
    with serving(small_model("classify", tmp_path_factory).folder, limits=Limits(memory=30)) as client:
        for route in ("/predict", "/draw"):
            refused = client.post(route, files={"image": saved("RGBA", "webp", method=0)})
            assert "may take 43 MB, over the limit of 30 MB of memory (--max-memory)" in refused.text
        assert "65,535 a side" in post(client, saved("RGB", "png", (70_000, 1))).text
        assert post(client, saved("RGB", "jpeg", (3000, 2600))).status_code == 200


def test_a_tiff_of_very_many_strips_is_refused_before_pillow_lists_them():
    content = tiff(np.ones((70_000, 1, 3), np.uint8), rowsperstrip=1, compression=None)
    with pytest.raises(UnreadableImage, match="too many"), open_image(content, max_pixels=100_000):
        pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiff(np.ones((16, 16, 3), np.float32), tile=(3072, 3072), predictor=True),
        lambda: saved("RGBA", "jpeg2000", (1000, 1000), codeblock_size=(4, 4)),
        lambda: png_of_many_chunks(1_500_000),
    ],
    ids=["a tile beyond its image", "small code-blocks", "chunks"],
)
def test_a_file_that_takes_more_than_its_header_admits_is_stopped(make):
    decoders, content = Decoders(Resize(32, 32), Limits(memory=30)), make()
    assert foreseen(content) < 30e6
    (reply,) = decoders.replies(content)
    assert "went over the limit of 30 MB" in reply.image
    assert next(decoders.replies(saved("RGB", "png", (9, 7)))).image.original == Header(9, 7)


def test_a_stack_whose_last_page_lies_is_refused_whole(tmp_path_factory):
    with serving(small_model("classify", tmp_path_factory).folder, limits=Limits(memory=30)) as client:
        assert len(post(client, tiff_that_lies(16, pages=3)).json()["pages"]) == 3
        refused = post(client, tiff_that_lies(8000, pages=3))
        assert refused.status_code == 422 and "went over the limit of 30 MB" in refused.json()["error"]


def test_a_slow_decoder_is_stopped_and_a_crashed_one_replaced():
    before, small = set(psutil.Process().children()), saved("RGB", "png", (9, 7))
    decoders = Decoders(Resize(32, 32), Limits())
    decoders.warm_up()
    (child,) = set(psutil.Process().children()) - before
    child.kill()
    assert "crashed" in next(decoders.replies(small)).image
    assert next(decoders.replies(small)).image.size == (32, 32)
    hasty = Decoders(Resize(32, 32), Limits(decode_seconds=0.01))
    assert "limit of 0.01 seconds" in next(hasty.replies(png_of_many_chunks(500_000))).image
    del decoders
    gc.collect()
    assert set(psutil.Process().children()) <= before
