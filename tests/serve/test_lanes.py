import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from servers import encoded, post, serving
from small_models import small_model

from convolva.serve import Limits, lanes
from convolva.serve.decoders import Decoders

SMALL = encoded(Image.new("RGB", (24, 24)))


@pytest.mark.parametrize("route", ["/predict", "/draw"])
@pytest.mark.parametrize(
    "large", [encoded(Image.new("RGB", (600, 600))), SMALL + bytes(200_000)], ids=["pixels", "bytes"]
)
def test_large_uploads_share_one_thread_and_hold_up_no_others(route, large, tmp_path_factory, monkeypatch):
    folder, replies = small_model("classify", tmp_path_factory).folder, Decoders.replies
    threads, begun, go_on = set(), threading.Event(), threading.Event()

    def decoding(self, content, **keywords):
        (reply,) = replies(self, content, **keywords)
        if content == large and not isinstance(reply.image, str):
            threads.add(threading.get_ident())
            begun.set()
            go_on.wait(60)
        yield reply

    monkeypatch.setattr(Decoders, "replies", decoding)
    monkeypatch.setattr(lanes, "thread_count", lambda: 2)
    with serving(folder, limits=Limits(megabytes=1, megapixels=1)) as client, ThreadPoolExecutor(6) as pool:
        pending = [pool.submit(client.post, route, files={"image": large}) for _ in range(6)]
        assert begun.wait(60)
        while client.get("/state").json()["unanswered"] < 6:
            assert not any(one.done() for one in pending)
        assert post(client, SMALL).status_code == 200 and not any(one.done() for one in pending)
        go_on.set()
        assert [one.result().status_code for one in pending] == [200] * 6
    assert len(threads) == 1
