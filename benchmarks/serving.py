"""`convolva serve` beside a plain FastAPI and PyTorch server, under 32 clients on loopback. Every answer is checked.

python benchmarks/serving.py CLASSIFIER FOLDER_OF_JPEG_PHOTOS
"""

import argparse
import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from processes import CONVOLVA, TUNED_MALLOC

import convolva

CLIENTS = 32
PHOTOS = 256
WARM_UP = 2  # seconds


def request(name, content):
    """Written out in full, so that the clients leave the cores to the server."""
    head = f'--end\r\nContent-Disposition: form-data; name="image"; filename="{name}"\r\n\r\n'
    body = head.encode() + content + b"\r\n--end--\r\n"
    headers = f"Host: localhost\r\nContent-Type: multipart/form-data; boundary=end\r\nContent-Length: {len(body)}"
    return f"POST /predict HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body


async def client(number, port, photos, until):
    """For each request: its seconds, whether the answer was its own, and how far the score was from `predict`'s."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    rows = []
    while (began := time.perf_counter()) < until:
        name, (content, expected) = f"{number}-{len(rows)}", photos[(number * 37 + len(rows)) % len(photos)]
        writer.write(request(name, content))
        length = re.search(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))[1]
        answer = json.loads(await reader.readexactly(int(length)))
        off = abs(answer["score"] - expected.get(answer["label"], 0))
        rows.append((time.perf_counter() - began, answer["image"] == name, off))
    writer.close()
    return rows


async def load(port, photos, clients, seconds):
    began = time.perf_counter()
    rows = await asyncio.gather(*(client(number, port, photos, began + seconds) for number in range(clients)))
    return np.concatenate(rows), time.perf_counter() - began


def measure(name, command, photos, seconds, environment):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    words = [str(port if word == "PORT" else word) for word in command]
    began = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, env=os.environ | environment) as server:
        try:
            wait_for(server, port, photos)
            start = time.perf_counter() - began
            asyncio.run(load(port, photos, CLIENTS, WARM_UP))
            rows, took = asyncio.run(load(port, photos, CLIENTS, seconds))
            alone, _ = asyncio.run(load(port, photos, 1, 1))
        finally:
            server.terminate()
    waits, own, off = rows.T
    print(
        f"{name:<10} {len(rows) / took:5.0f} a second, 99% within {1000 * np.percentile(waits, 99):.0f} ms; "
        f"{own.sum():,.0f} of {len(rows):,} their own, scores within {off.max():.1g}; "
        f"{1000 * np.median(alone[:, 0]):.1f} ms alone; first answer after {start:.1f} s",
        flush=True,
    )


def wait_for(server, port, photos):
    for _ in range(1200):
        try:
            return asyncio.run(load(port, photos, 1, 0.01))
        except ConnectionRefusedError:
            if server.poll() is not None:
                break
            time.sleep(0.05)
    sys.exit("the server did not start")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--only", nargs="+", default=["convolva", "plain", "plain-best"])
    asked = parser.parse_args()

    paths = sorted(asked.photos.rglob("*.jpg"))
    paths = paths[:: max(len(paths) // PHOTOS, 1)]
    photos = [
        (path.read_bytes(), {one.label: one.score for one in result.top})
        for path, result in zip(paths, convolva.load(asked.model).predict(paths), strict=True)
    ]
    plain = (sys.executable, Path(__file__).parent / "peers/plain_server.py", asked.model, "PORT")
    servers = {
        "convolva": ((*CONVOLVA, "serve", asked.model, "--port", "PORT"), {}),
        "plain": (plain, {}),
        "plain-best": ((*plain, "best"), TUNED_MALLOC),
    }
    for name in asked.only:
        command, environment = servers[name]
        measure(name, command, photos, asked.seconds, environment)


if __name__ == "__main__":
    main()
