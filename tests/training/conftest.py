import pytest
from drawn_classes import write_classes


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("shapes"))
