"""The memory that is foreseen for an upload, against what the system counts."""

import io
import struct
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image
from servers import post, serving
from small_models import small_model

from convolva.data.sources import UnreadableImage, open_image
from convolva.serve import Limits
from convolva.serve.memory import bytes_to_decode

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


def jpeg_with_a_scan_for_each_channel(width=4096, height=2048):
    """Pillow writes none. Both Huffman tables have one code of one bit, so zeros are a flat image."""

    def segment(marker, *fields):
        return struct.pack(">BBH", 0xFF, marker, len(fields) + 2) + bytes(fields)

    frame = segment(0xC0, *struct.pack(">BHHB", 8, height, width, 3), 1, 0x11, 0, 2, 0x11, 0, 3, 0x11, 0)
    tables = segment(0xDB, 0, *[1] * 64) + segment(0xC4, 0, 1, *bytes(16)) + segment(0xC4, 16, 1, *bytes(16))
    thumbnail = segment(0xFE, *saved("RGB", "jpeg", (8, 8)))  # whose scan has all the channels
    scans = (segment(0xDA, 1, channel, 0, 0, 63, 0) + bytes(width * height // 256) for channel in (1, 2, 3))
    return b"".join([b"\xff\xd8", thumbnail, tables, frame, *scans, b"\xff\xd9"])


def foreseen(content):
    with open_image(content) as stored:
        return bytes_to_decode(content, stored, 224)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_format_takes_more_than_is_foreseen(tmp_path):
    corner, second_frame = np.ones((16, 16, 3), np.uint8), Image.new("RGBA", (WIDTH, HEIGHT), "red")
    files = {
        "png": saved("RGBA", "png"),
        "webp": saved("RGBA", "webp", method=0),
        "animation": saved("RGBA", "webp", method=0, save_all=True, append_images=[second_frame]),
        "jp2": saved("RGBA", "jpeg2000"),
        "small code-blocks": saved("RGBA", "jpeg2000", (512, 512), codeblock_size=(4, 4)),
        "small precincts": saved("RGBA", "jpeg2000", (768, 768), precinct_size=(32, 32)),
        "small tiles": saved("RGBA", "jpeg2000", (768, 768), tile_size=(16, 16), num_resolutions=2),
        "progressive": saved("CMYK", "jpeg", progressive=True),
        "scans": jpeg_with_a_scan_for_each_channel(),
        "premultiplied": tiff(np.ones((HEIGHT, WIDTH, 4), np.uint16), extrasamples=["assocalpha"]),
        "a tile for Pillow": tiff(corner, tile=(3072, 3072)),
        "a tile for tifffile": tiff(corner.astype(np.float32), tile=(1536, 1536), predictor=True),
        "a tile of JPEG 2000": tiff(corner.astype(np.uint16), tile=(1536, 1536), compression="jpeg2000"),
        "strips": tiff(np.ones((40_000, 1, 3), np.uint8), rowsperstrip=1, compression=None),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    printed = subprocess.check_output([sys.executable, "-c", PEAKS, *(tmp_path / name for name in files)])
    for (name, content), peak in zip(files.items(), map(int, printed.split()), strict=True):
        assert peak < foreseen(content) + 10e6, name  # with the codec's code


def test_only_a_jpeg_with_several_scans_pays_for_its_coefficients():
    size = 4096, 2048
    extra = foreseen(jpeg_with_a_scan_for_each_channel(*size)) - foreseen(saved("RGB", "jpeg", size))
    assert extra == np.empty((*size, 3), np.int16).nbytes


def test_the_limit_refuses_a_costly_format_and_takes_a_larger_jpeg(tmp_path_factory):
    with serving(small_model("classify", tmp_path_factory).folder, limits=Limits(memory=30)) as client:
        for route in ("/predict", "/draw"):
            refused = client.post(route, files={"image": saved("RGBA", "webp", method=0)})
            assert "may take 43 MB, over the limit of 30 MB of memory (--max-memory)" in refused.text
        assert "--max-memory" in post(client, tiff(np.ones((16, 16, 3), np.uint8), tile=(3072, 3072))).text
        assert "65,535 a side" in post(client, saved("RGB", "png", (70_000, 1))).text
        assert post(client, saved("RGB", "jpeg", (3000, 2600))).status_code == 200


def test_a_tiff_of_very_many_strips_is_refused_before_pillow_lists_them():
    content = tiff(np.ones((70_000, 1, 3), np.uint8), rowsperstrip=1, compression=None)
    with pytest.raises(UnreadableImage, match="too many"), open_image(content, max_pixels=100_000):
        pass
