import pytest

from support import import_file, voicechat


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The variables that select a tiny checkpoint. NeMo is imported here, once, and only by the tests that need it."""
    pytest.importorskip("nemo", reason="needs NeMo (make setup-nemo)")
    return import_file(voicechat.FOLDER / "demo.py").build(tmp_path_factory.mktemp("voicechat"))


@pytest.fixture(scope="session")
def voice(tiny):
    return voicechat.start(tiny)
