import pytest

from handlerkit.workspace.scaffold import init_workspace


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A new workspace, as the current folder."""
    init_workspace(root := tmp_path / "my models")
    monkeypatch.chdir(root)
    return root
