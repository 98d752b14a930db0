import pytest

from support.container import Container


@pytest.fixture(scope="session")
def container(tmp_path_factory):
    return Container(tmp_path_factory.mktemp("container"))
