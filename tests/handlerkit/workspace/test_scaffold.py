import os
import re
import shutil
import subprocess
import sys

import pytest

from handlerkit.cli import main
from handlerkit.workspace import Handler, all_handlers, starter_hashes
from handlerkit.workspace.lock import runtime_recipe
from support import ROOT, write_files

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cloud")]  # `new` asks the Hub for commits.

WORKFLOW = ".github/workflows/handlers.yml"


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_init_copies_common_byte_for_byte(root):
    ours = {name: data for name, data in contents(ROOT / "common").items() if "__pycache__" not in name}
    assert contents(root / "common") == ours


def test_init_overwrites_nothing_and_restores_what_is_missing(root, capsys):
    write_files(root, {"README.md": "mine", "common/env.py": "# mine"})
    before = contents(root)
    (root / "common/files.py").unlink()

    assert main(["init", "."]) == 0

    assert contents(root) == before
    assert "Kept your README.md" in capsys.readouterr().err


@pytest.mark.parametrize("files", [{"common/__init__.py": "import mine"}, {"tests": "a file"}])
def test_init_writes_nothing_where_it_does_not_fit(tmp_path, files):
    before = contents(write_files(tmp_path, files))

    assert main(["init", str(tmp_path)]) == 1
    assert contents(tmp_path) == before


@pytest.mark.parametrize("original", [None, *(handler.name for handler in all_handlers(ROOT))])
def test_a_new_handler_has_its_own_repo_a_fresh_lock_and_a_fresh_page(root, original):
    assert main(["new", "my_model", *(["--from", original] if original else [])]) == 0

    [handler] = all_handlers(root)
    assert (handler.manifest.repo, handler.manifest.deploy.name) == ("my_model", None)
    assert runtime_recipe(handler).staleness() is None
    assert main(["docs", "--check"]) == 0


def test_a_chat_handler_is_known_by_its_record_after_the_starter_has_changed(root, tmp_path, monkeypatch):
    main(["new", "chat"])
    monkeypatch.setattr(starter_hashes, "CHAT_STARTER", write_files(tmp_path / "later", {"model.py": "LATER = 1"}))
    monkeypatch.setattr(starter_hashes, "UNRECORDED", {})
    [handler] = all_handlers(root)

    known = starter_hashes.of_chat_starter(handler)

    for path in handler.folder.glob("*.py"):
        assert (path.name, starter_hashes.digest(path.read_bytes() + b"# A comment.")) in known
        assert (path.name, starter_hashes.digest(path.read_bytes() + b"EDIT = 1")) not in known


def test_the_starter_installs_what_the_other_handlers_do(root):
    main(["new", "chat"])

    assert (root / "handlers/chat/requirements.txt").read_text() == (
        ROOT / "handlers/teapot/requirements.txt"
    ).read_text()


@pytest.mark.parametrize(
    "top",
    [
        'repo = "a/b"\n[deploy]\nsecrets = ["KEY"]\nname = "live"',
        ' "repo" = "a/b"\ndeploy = {secrets = ["KEY"], name = "live"}',
    ],
)
def test_a_copy_does_not_deploy_over_its_original(root, tmp_path, monkeypatch, top):
    manifest = f'{top}\n[[model.adapters]]\nname = "lora"\n'
    write_files(tmp_path / "ours/original", {"endpoint.toml": manifest, "handler.py": ""})
    monkeypatch.setattr("handlerkit.workspace.scaffold.HANDLERS", tmp_path / "ours")

    main(["new", "copy", "--from", "original"])

    copy = Handler(root / "handlers/copy").manifest
    assert (copy.deploy.name, copy.deploy.secrets, copy.model.adapters[0].name) == (None, ["KEY"], "lora")
    assert copy.repo == "copy"


@pytest.mark.parametrize(
    "arguments", [["../out"], ["My Model"], ["_a"], ["a--b"], ["a\n"], ["a" * 33], [""], ["ok", "--from", "../common"]]
)
def test_new_refuses_bad_names(root, arguments):
    before = contents(root)

    assert main(["new", *arguments]) == 2
    assert contents(root) == before


def test_new_overwrites_nothing(root):
    write_files(root, {"handlers/chat/notes.txt": "mine"})

    assert main(["new", "chat"]) == 1
    assert contents(root / "handlers/chat") == {"notes.txt": b"mine"}


def test_new_leaves_nothing_behind_when_common_does_not_fit(root, capsys):
    (root / "common/request.py").write_text("")

    assert main(["new", "chat"]) == 1
    assert "handler.py" in capsys.readouterr().err
    assert os.listdir(root / "handlers") == [".gitkeep"]


def test_new_needs_a_workspace(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    assert main(["new", "chat"]) == 2
    assert "handlerkit init" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("reply", "code"), [(None, 0), ("'fine'", 0), ("'wrong'", 1), ("{'error': 'no'}", 1), ("1 / 0", 1)]
)
def test_the_workspaces_tests_send_the_examples(root, reply, code):
    if reply:
        handler = f"EndpointHandler = lambda path: lambda data: {reply}"
        write_files(root / "handlers/plain", {"handler.py": handler, "examples/1.json": '{"inputs": 1}'})
    if reply in ("'fine'", "'wrong'"):
        write_files(root / "handlers/plain", {"examples/1.expected": '{"reply": "fine"}'})

    assert subprocess.run([sys.executable, "-P", "-m", "pytest", "-q"], check=False).returncode == code


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_the_workflows_are_clean_under_actionlint(root):
    result = subprocess.run(["actionlint", root / WORKFLOW, ROOT / WORKFLOW], capture_output=True, check=False)

    assert (result.returncode, result.stdout) == (0, b"")


def test_nothing_installs_the_tool_by_bare_name(root):
    pages = [root / "README.md", root / WORKFLOW, ROOT / "README.md", ROOT / WORKFLOW, *ROOT.glob("docs/*.md")]
    bare = re.compile(r"(pipx? install|uv (tool install|add)|uvx) (-\S+ )*['\"]?handlerkit(?![-/]| ?@)")

    assert [page.name for page in pages if bare.search(page.read_text())] == []
