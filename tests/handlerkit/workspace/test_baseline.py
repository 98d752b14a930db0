"""Which copies of `common/` the tool refuses, and in which commands."""

import shutil

import pytest

from handlerkit import __version__
from handlerkit.checks import check_handler
from handlerkit.cli import main
from handlerkit.errors import Failure
from handlerkit.workspace import PACKAGED_COMMON, Handler
from handlerkit.workspace.baseline import OPENING, PATH, Baseline, require_current
from support import write_files

FIRST_LINE = (PACKAGED_COMMON / "__init__.py").read_bytes().splitlines()[0]
OLDER_LINE = b'"""Code that runs inside the endpoint. A bundle carries the modules that its handler imports."""'


@pytest.fixture
def older(tmp_path, monkeypatch):
    files = {"handlers/one/handler.py": "", "handlers/one/endpoint.toml": 'repo = "a/b"', "common/__init__.py": ""}
    monkeypatch.chdir(write_files(tmp_path, files | {PATH: Baseline("0.1.0", {}).encode()}))
    return Handler(tmp_path / "handlers/one")


def test_the_first_line_of_common_names_this_release():
    assert FIRST_LINE.startswith(OPENING) and f"handlerkit {__version__}.".encode() in FIRST_LINE


@pytest.mark.parametrize(
    "command", ["new two", "install", "lock", "docs", "check --offline", "build one --out a", "bake one --out a"]
)
def test_an_older_workspace_is_told_to_refresh(older, capsys, command):
    before = set(older.folder.parents[1].rglob("*"))
    assert main(command.split()) == 1
    assert "handlerkit refresh" in "".join(capsys.readouterr())
    assert set(older.folder.parents[1].rglob("*")) == before


def test_so_is_the_api(older, load_endpoint):
    [finding] = check_handler(older, offline=True)
    assert finding.severity == "error" and "handlerkit refresh" in finding.fix
    with pytest.raises(Failure, match="handlerkit refresh"):
        load_endpoint(older.folder)


@pytest.mark.parametrize(
    ("files", "fix"),
    [
        ({"common/__init__.py": OLDER_LINE}, "Run `handlerkit refresh`"),
        ({"handlers/one/common/__init__.py": OLDER_LINE}, "Delete this folder's"),
        ({PATH: Baseline("99.0", {}).encode()}, "Install the workspace's own"),
    ],
    ids=["no record", "its own", "newer"],
)
def test_other_copies_that_are_refused(older, tmp_path, files, fix):
    (tmp_path / PATH).unlink()
    write_files(tmp_path, files)
    with pytest.raises(Failure, match=fix):
        require_current(older)


@pytest.mark.parametrize("own", [FIRST_LINE + b"\r\n", b"import mine"], ids=["built", "not ours"])
def test_a_folders_own_common_is_judged_by_itself(older, own):
    write_files(older.folder, {"common/__init__.py": own})
    require_current(older)


def test_a_handler_without_a_copy_gets_the_tools(older, tmp_path):
    shutil.rmtree(tmp_path / "common")
    require_current(older)
