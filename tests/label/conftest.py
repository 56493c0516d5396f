import numpy as np
import pytest
from drawn_classes import SHAPES, draw
from small_models import small_model

from convolva.host.cache import Cache
from convolva.label import features, running
from convolva.label.features import Embedding, reduced


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a classifier of the drawn shapes, two of whose classes have hostile names."""
    return str(small_model("classify", tmp_path_factory).folder)


@pytest.fixture(autouse=True)
def own_feature_cache(monkeypatch, tmp_path):
    """The compiled networks stay in the user's."""
    monkeypatch.setattr(features, "_CACHE", Cache(str(tmp_path / "cache"), 1 << 30))


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """The first grid waits for its features, however busy the machine is."""
    monkeypatch.setattr(running, "PATIENCE", 600)


@pytest.fixture
def photos(tmp_path):
    """A folder of 60 shapes without labels."""
    folder, rng = tmp_path / "photos", np.random.default_rng(0)
    folder.mkdir()
    for index in range(60):
        draw([SHAPES[index % 3]], rng).save(folder / f"{index:02}.png")
    return folder


@pytest.fixture(scope="session")
def clusters():
    """An embedding with a cluster of each size, and the class of each image."""

    def make(sizes, noise=0.5, seed=0, names=None):
        rng, members = np.random.default_rng(seed), np.repeat(range(len(sizes)), sizes)
        vectors = rng.normal(size=(len(sizes), 24))[members] + rng.normal(0, noise, (len(members), 24))
        images = names or [f"{index}.png" for index in range(len(members))]
        return Embedding(images, reduced(vectors)), {
            image: f"c{one}" for image, one in zip(images, members, strict=True)
        }

    return make
