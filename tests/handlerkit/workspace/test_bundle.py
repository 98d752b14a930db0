import subprocess
import sys

import pytest

from handlerkit.cli import main
from handlerkit.errors import Failure
from handlerkit.workspace import find_handler
from handlerkit.workspace.bundle import build_bundle
from support import write_files

WORKSPACE = {
    "common/__init__.py": "",
    "common/direct.py": "from .indirect import x\nfrom . import sibling",
    "common/indirect.py": "x = 1\r\nfrom .direct import *",
    "common/sibling.py": "",
    "common/lazy.py": "",
    "common/aliased.py": "",
    "common/for_demo.py": "",
    "common/unused.py": "",
    "handlers/one/endpoint.toml": "",
    "handlers/one/handler.py": "\ufefffrom common.direct import y\n# import common.unused",
    "handlers/one/parts/model.py": "import common.aliased as a\ndef f():\n    from common import lazy",
    "handlers/one/demo.py": "import common.for_demo",
    **{
        f"handlers/one/{name}": "secret"
        for name in (".env", "prod.env", ".git/config", "__pycache__/a.pyc", "parts/.key", "venv/pyvenv.cfg")
    },
}


@pytest.fixture
def root(tmp_path):
    return write_files(tmp_path / "workspace", WORKSPACE)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_bundle_is_the_folder_and_the_common_modules_it_imports(root):
    modules = ("__init__", "aliased", "direct", "indirect", "lazy", "sibling")
    expected = [*(f"common/{name}.py" for name in modules), "endpoint.toml", "handler.py", "parts/model.py"]
    assert list(build_bundle(find_handler("one", root)).files) == expected


def test_two_builds_give_the_same_bytes_as_the_sources(root, tmp_path):
    for out in ("a", "b", "a"):
        assert main(["build", str(root / "handlers/one"), "--out", str(tmp_path / out)]) == 0
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert contents(tmp_path / "a")["common/indirect.py"] == WORKSPACE["common/indirect.py"].encode()


def test_build_overwrites_nothing(root, tmp_path, capsys):
    out = write_files(tmp_path / "out", {"handler.py": "mine"})
    assert main(["build", str(root / "handlers/one"), "--out", str(out)]) == 1
    assert "already holds handler.py" in capsys.readouterr().err
    assert contents(out) == {"handler.py": b"mine"}


@pytest.mark.parametrize("target", [".env", "../../common/unused.py", "../../common"])
def test_a_link_cannot_carry_out_a_file_that_is_not_shipped(root, target):
    (root / "handlers/one/notes.txt").symlink_to(target)
    with pytest.raises(Failure, match=r"notes\.txt is a link"):
        build_bundle(find_handler("one", root))


def test_a_folder_with_its_own_common_keeps_it(root):
    write_files(root, {"handlers/one/common/mine.py": ""})
    assert [name for name in build_bundle(find_handler("one", root)).files if "common" in name] == ["common/mine.py"]


@pytest.mark.parametrize("init", [{}, {"common/teamlib/__init__.py": ""}])
@pytest.mark.parametrize(
    "statement",
    [
        "from common.teamlib import text",
        "from common.teamlib.text import WORD; import common.teamlib.text as text",
        "import importlib; text = importlib.import_module('common.teamlib.text')",
    ],
)
def test_a_sub_package_brings_what_is_imported_and_its_data(tmp_path, init, statement):
    needed = init | {
        "common/__init__.py": "",
        "common/top.py": "",
        "common/teamlib/text.py": "from .. import top\nfrom .deep.words import WORD",
        "common/teamlib/deep/words.py": "WORD = open(__file__.replace('words.py', 'a/b.txt')).read()",
        "common/teamlib/deep/a/b.txt": "hello",
        "common/teamlib/stop.txt": "",
    }
    spare = ["teamlib/unused.py", "teamlib/other/x.py", "teamlib/other/x.txt", "teamlib/.env", "server/app.html"]
    spare += ["teamlib/ignored.txt", "engines/__init__.py", "notes.txt"]
    files = {"handlers/one/handler.py": f"{statement}\nprint(text.WORD)", ".gitignore": "ignored.txt"}
    write_files(tmp_path, needed | files | {f"common/{name}": "" for name in spare})

    bundle = build_bundle(find_handler("one", tmp_path))

    assert set(bundle.files) == {*needed, "handler.py"}
    assert bundle.ignored == {"common/teamlib/ignored.txt"}
    with bundle.staged() as folder:
        assert subprocess.check_output([sys.executable, "-E", "handler.py"], cwd=folder, text=True) == "hello\n"


def test_a_link_among_a_packages_data_cannot_carry_out_a_file(root):
    write_files(root, {"common/lib/a.py": "", "handlers/one/extra.py": "import common.lib.a"})
    (root / "common/lib/data.txt").symlink_to(root / "handlers/one/.env")
    with pytest.raises(Failure) as raised:
        build_bundle(find_handler("one", root))
    assert raised.value.kind == "bad-link"
