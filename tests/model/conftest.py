import pytest
from drawn_classes import QUICK, write_splits

import convolva


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_splits(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="session")
def run_folder(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    convolva.train(data, folder, **QUICK | {"epochs": 10})
    return folder
