"""The server, on a loopback port of its own."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from command_line import run
from drawn_files import deep_png, tiff, write
from PIL import Image
from servers import encoded, post, serving
from small_models import small_model

import convolva
from convolva import tasks
from convolva.serve import Limits


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return small_model("classify", tmp_path_factory)


@pytest.fixture(scope="module")
def client(small):
    with serving(small.folder, limits=Limits(megabytes=0.1, megapixels=1, memory=10)) as client:
        yield client


@pytest.mark.parametrize("task", tasks.TASKS)
def test_it_answers_as_predict_does_and_as_its_schema_says(task, tmp_path_factory):
    small = small_model(task, tmp_path_factory)
    image = small.images[3]
    printed = json.loads(run("predict", small.folder, image, "--json").out)
    with serving(small.folder) as client:
        assert post(client, image.read_bytes(), "é.png").json() == printed | {"image": "é.png"}
        assert client.get("/health").json() == {"status": "ok", "task": task}
        schema = client.get("/openapi.json").json()
    reference = schema["paths"]["/predict"]["post"]["responses"]["200"]["content"]["application/json"]["schema"]["$ref"]
    answer = schema["components"]["schemas"][reference.rpartition("/")[2]]
    assert answer["required"] == [key for key in printed if key != "unfamiliar"]
    assert answer["properties"].keys() - answer["required"] == {"page", "pages", "rescaled", "unfamiliar"}


def test_a_stack_gets_an_answer_for_each_page(small, client, tmp_path):
    pages = [np.asarray(Image.open(path).resize((24, 24))) for path in small.images]
    stack = write(tmp_path / "stack.tif", tiff(*pages, *pages))  # more than one batch
    printed = [json.loads(line) for line in run("predict", small.folder, stack, "--json").out.splitlines()]
    answer = post(client, stack.read_bytes(), "stack.tif").json()
    assert [(one["page"], one["label"]) for one in answer["pages"]] == [(one["page"], one["label"]) for one in printed]
    assert len(printed) == 14 and answer == answer["pages"][0] | {"pages": answer["pages"]}
    assert "<svg" in client.post("/draw", files={"image": stack.read_bytes()}).text


def test_a_stack_is_held_to_the_limits_as_a_whole(small):
    with serving(small.folder, limits=Limits(megapixels=1, pages=5)) as client:
        for count, side, cause in [(3, 600, "3 pages together are over the limit"), (6, 8, "limit of 5 pages")]:
            response = post(client, tiff(*np.zeros((count, side, side), np.uint8), compression="zlib"))
            assert response.status_code == 422 and cause in response.json()["error"]


def test_values_off_the_models_scale_are_refused(small, tmp_path):
    folder = shutil.copytree(small.folder, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    exposures = {"dimmest": 700, "dim": 700, "brightest": 800, "faintest": 300}
    config["resize"] |= {"levels": [-1000, -500], "exposures": exposures}
    (folder / "config.json").write_text(json.dumps(config))
    values = np.asarray(NOISE, np.int16)
    with serving(folder) as client:
        assert post(client, tiff(values - 900)).status_code == 200
        refused = post(client, tiff(values + 900))
    assert refused.status_code == 422 and "far from the model's range" in refused.json()["error"]


def test_each_of_many_clients_gets_its_own_answer(small, client):
    paths = sorted((small.data / "test").glob("*.png"))
    expected = convolva.load(small.folder).predict(paths)

    def ask(number):
        content = paths[number % len(paths)].read_bytes()
        return post(client, content if number % 7 else content[:100], str(number)).json()

    with ThreadPoolExecutor(32) as pool:
        for number, answer in enumerate(pool.map(ask, range(200))):
            assert answer["image"] == str(number) and ("error" in answer) == (number % 7 == 0)
            if number % 7:
                own = expected[number % len(paths)]
                assert (answer["label"], answer["score"]) == (own.label, pytest.approx(own.score, abs=2e-3))


NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))
FORM = {"content-type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        ({"files": {"image": bytes(3_000_000)}}, 413, "0.1 MB"),
        ({"content": iter([PART, *[bytes(50_000)] * 5]), "headers": FORM}, 413, "0.1 MB"),
        ({"files": {"image": encoded(Image.new("1", (2000, 2000)))}}, 422, "1 megapixels"),
        ({"files": {"image": encoded(NOISE, "jpeg")[:1500]}}, 422, "ends in the middle"),
        ({"files": {"image": b"a list of groceries"}}, 422, "not a JPEG"),
        ({"files": {"image": b""}}, 422, "empty"),
        ({"files": {"photo": encoded(NOISE)}}, 422, "field `image`"),
        ({"content": encoded(NOISE)}, 422, "field `image`"),
        ({"content": PART + b"cut short", "headers": FORM}, 422, "field `image`"),
        ({"content": encoded(NOISE), "headers": {"content-type": "application/x-www-form-urlencoded"}}, 422, "field"),
        ({"files": [("image", encoded(NOISE))] * 2}, 400, "Too many files"),
        ({"files": {"image": encoded(NOISE)}, "data": {"note": "a" * 20_000}}, 400, "maximum size"),
        ({"files": {"image": encoded(NOISE)}, "data": {"note": ["a"] * 50}}, 400, "Too many fields"),
        ({"files": {"image": deep_png(np.zeros((600, 600, 3)))}}, 422, "limit of 10 MB of memory"),
        ({"content": b"not a form", "headers": FORM}, 400, "multipart"),
    ],
)
def test_a_bad_upload_is_refused_and_the_server_goes_on(client, request_, status, cause):
    response = client.post("/predict", **request_)
    assert response.status_code == status and cause in response.json()["error"]
    assert post(client, encoded(NOISE)).status_code == 200


def test_text_in_a_request_is_neither_a_path_nor_a_url(small, client):
    for text in (str(small.images[0]), str(client.base_url.join("/health"))):
        assert client.post("/predict", data={"image": text}).status_code == 422
        assert "not a JPEG" in post(client, text.encode(), name=text).json()["error"]


def test_a_full_queue_refuses_until_a_stalled_upload_times_out(small):
    with serving(small.folder, limits=Limits(queue=1, upload_seconds=1)) as client:
        client.get("/health")
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as stalled:
            head = f"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: {FORM['content-type']}\r\n"
            stalled.sendall(f"{head}Content-Length: 999\r\nExpect: 100-continue\r\n\r\n".encode())
            assert b"100 Continue" in stalled.recv(999)  # so it has the queue's one place
            refused = post(client, encoded(NOISE))
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert client.get("/health").status_code == 200
            assert b"408" in stalled.recv(999)
        assert post(client, encoded(NOISE)).status_code == 200


def test_the_command_listens_on_loopback_and_stops_on_an_interrupt(small):
    command = [sys.executable, "-m", "convolva", "serve", small.folder, "--port", "0", "--allow-host", "lab.test"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            for host, status in {"localhost": 200, "lab.test": 200, "other.test": 400}.items():
                assert httpx.get(f"{url}/health", headers={"host": host}, trust_env=False).status_code == status
            taken = run("serve", small.folder, "--port", url.rpartition(":")[2])
            assert taken.status == 2 and "--port" in taken.err
            server.send_signal(signal.SIGINT)
            assert (server.wait(30), server.stderr.read()) == (0, "")
        finally:
            server.kill()
