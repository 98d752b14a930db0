"""Which files a bundle leaves out, and what it does about those that it cannot read."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handlerkit.cli import main
from handlerkit.errors import Failure
from handlerkit.workspace import Handler
from handlerkit.workspace.bundle import build_bundle
from handlerkit.workspace.git import ignored_files
from support import cli, write_files
from support.tool import git_commit

READS_WEIGHTS = """
import os
class EndpointHandler:
    def __init__(self, path):
        self.files = sorted(os.listdir(path))
    def __call__(self, data):
        return self.files
"""
NOBODY = 65534


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "top/handlers/one", {"handler.py": READS_WEIGHTS})


def shipped(folder):
    return set(build_bundle(Handler(folder)).published().files) - {"handler.py", "endpoint.toml"}


def refusal(folder):
    with pytest.raises(Failure) as raised:
        build_bundle(Handler(folder))
    assert raised.value.fix
    return raised.value.kind


@pytest.mark.parametrize("setting", ["repository", "no git", "no repository", "in a hook"])
def test_every_kind_of_rule_counts(folder, home, monkeypatch, setting):
    top = folder.parents[1]
    ignored = ["id_rsa", "prod.env.bak", "sub/credentials.json", "cache/a/b.txt", ":ප්‍රශ්න *.bak"]
    if setting != "no repository":
        git_commit(top)
        write_files(top, {".git/info/exclude": "mine.txt"})
        ignored.append("mine.txt")
    write_files(home, {".config/git/ignore": "id_rsa"})
    write_files(top, {".gitignore": b"\xef\xbb\xbf*.bak\r\ncache/\r\nbroken\\\n"})
    write_files(folder, {"sub/.gitignore": "*.json\n!kept.bak"})
    write_files(folder, dict.fromkeys([*ignored, "sub/kept.bak", "labels.json"], ""))
    if setting == "no git":
        monkeypatch.setenv("PATH", "")
    if setting == "in a hook":
        monkeypatch.setenv("GIT_DIR", str(top / ".git"))

    assert shipped(folder) == {"sub/kept.bak", "labels.json"}
    assert build_bundle(Handler(folder)).ignored == set(ignored)


def test_a_tracked_file_is_not_ignored(folder):
    git_commit(write_files(folder, {"tracked.json": ""}).parents[1])
    write_files(folder, {".gitignore": "*.json", "new.json": ""})
    assert shipped(folder) == {"tracked.json"}


@pytest.mark.parametrize("rule", ["*", "handlers/", "/handlers/one/*", "handlers/**", "one", "*/", "/*"])
def test_a_folder_that_an_outer_repository_ignores_keeps_its_files(folder, rule):
    subprocess.run(["git", "init", "-q", folder.parents[1]], check=True)
    write_files(folder.parents[1], {".gitignore": f"{rule}\n*.pem"})
    write_files(folder, {".gitignore": "id_rsa", "id_rsa": "", "a.pem": "", "lib/a.py": ""})
    assert shipped(folder) == {"lib/a.py"}


RULES = ["*.txt", "!*.txt", "a", "!a", "a/", "!a/", "/b", "b/*", "!b/x.txt", "**/y", "!y", "a/**", "*/", "!*/", "a/b"]
RULES += ["!**/a", "!a/**", "a/**/", "**/b/y", "!**/a/b", "a/**/y", "**/*", "*", "/*", "*.TXT", "[x-y]* ", "!b/*/"]


@pytest.mark.slow
@settings(max_examples=40)
@given(st.fixed_dictionaries({place: st.lists(st.sampled_from(RULES), max_size=3) for place in ("", "a/", "a/b/")}))
def test_the_rules_are_read_as_git_reads_them(rules):
    names = [f"{place}{name}" for place in ("", "a/", "b/", "a/b/", "a/a/", "b/a/") for name in ("x.txt", "y")]
    with tempfile.TemporaryDirectory() as temporary:
        folder = write_files(Path(temporary), dict.fromkeys(names, ""))
        write_files(folder, {f"{place}.gitignore": "\n".join(lines) for place, lines in rules.items()})
        subprocess.run(["git", "init", "-q", folder], check=True)
        listed = subprocess.check_output(["git", "ls-files", "-oi", "--exclude-standard"], cwd=folder, text=True)
        assert ignored_files(folder, names, "handler.py") == set(listed.split()) & set(names)


def test_gits_settings_count_in_a_linked_work_tree_too(folder, tmp_path):
    top = folder.parents[1]
    git_commit(top)
    write_files(tmp_path, {"top/.git/info/exclude": "*.pem", "rules": "id_rsa"})
    settings = [["config", "core.ignoreCase", "true"], ["config", "core.excludesFile", tmp_path / "rules"]]
    for step in [*settings, ["worktree", "add", "-q", tmp_path / "linked"]]:
        subprocess.run(["git", "-C", top, *step], check=True)
    linked = write_files(tmp_path / "linked/handlers/one", {"KEY.PEM": "", "id_rsa": "", "kept.txt": ""})
    assert shipped(linked) == {"kept.txt"}


def test_an_ignored_folder_with_a_tracked_handler_ships_only_what_is_tracked(folder):
    git_commit(folder.parents[1])
    write_files(folder.parents[1], {".gitignore": "handlers/", "handlers/one/id_rsa": ""})
    assert shipped(folder) == set()


def test_include_overrules_git_and_exclude_overrules_both(folder):
    manifest = '[bundle]\ninclude = ["data/", ".env"]\nexclude = ["*.bak", "/notes"]'
    files = dict.fromkeys(["data/a.json", "data/a.bak", "notes/a.txt", ".env", "b.json"], "")
    write_files(folder, files | {".gitignore": "*.json", "endpoint.toml": manifest})
    assert shipped(folder) == {"data/a.json"}


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ({"endpoint.toml": 'bundle.exclude = ["*.py"]'}, "essential"),
        ({".gitignore": "handler.py"}, "essential"),
        ({".gitignore": "key[[:digit:]]"}, "bad-pattern"),
        ({".gitignore": "*.toml", "endpoint.toml": "", "a.py": "import common.manifest"}, "essential"),
        ({"endpoint.toml": "bundle.exclude = ['a\\']"}, "bad-pattern"),
        ({"endpoint.toml": 'bundle.exclude = ["./notes.txt"]'}, "bad-pattern"),
        ({"endpoint.toml": 'bundle.include = ["data/", "!./data/private.csv"]'}, "bad-pattern"),
    ],
)
def test_a_choice_that_would_break_the_endpoint_is_refused(folder, files, kind):
    assert refusal(write_files(folder, files)) == kind


@pytest.mark.slow
def test_ignored_weights_are_there_for_a_run_but_are_not_built(folder, tmp_path):
    write_files(folder, {".gitignore": "*.safetensors\nid_rsa\n*.faiss", "model.safetensors": "w", "id_rsa": ""})
    write_files(folder, {"large.faiss": bytes(10 * 2**20 + 1)})

    ran = cli("run", folder, "-", env={"PYTHONDONTWRITEBYTECODE": "1"}, stdin='{"inputs": 1}')
    built = cli("build", folder, "--out", tmp_path / "out")
    checked = cli("check", folder, "--offline")

    assert json.loads(ran.stdout) == ["handler.py", "large.faiss", "model.safetensors"]
    assert os.listdir(tmp_path / "out") == ["handler.py"] and "model.safetensors" in built.stderr
    assert checked.returncode == 0 and "[left-out]" in checked.stdout
    assert all("id_rsa" in said for said in (ran.stderr, built.stderr, checked.stdout))


@pytest.mark.parametrize("target", ["link", "other", "missing", ".", "pipe", "id_rsa", "notes.txt"])
def test_a_link_that_leads_to_no_shipped_file_is_named(folder, tmp_path, capsys, monkeypatch, target):
    write_files(folder, {".gitignore": "id_rsa\nother", "id_rsa": "", "notes.txt": ""})
    write_files(folder, {"endpoint.toml": 'bundle.exclude = ["notes.txt"]', "examples/1.json": '{"inputs": 1}'})
    os.mkfifo(folder / "pipe")
    (folder / "other").symlink_to("link")
    (folder / "link").symlink_to(target)

    assert refusal(folder) == "bad-link"
    for command in (["build", "--out", str(tmp_path / "out")], ["check", "--offline"], ["run"]):
        assert main([*command, str(folder)]) == 1
        assert f"{folder}/link is a link" in "".join(capsys.readouterr())

    write_files(folder, {"endpoint.toml": 'bundle.exclude = ["notes.txt", "link"]'})
    bundle = build_bundle(Handler(folder))
    assert bundle.special == {"pipe"} and "pipe" not in bundle.files


@pytest.mark.parametrize("command", [["check", "loop"], ["build", "one", "--out", "loop/a"], ["init", "loop"]])
def test_a_loop_on_the_command_line_is_an_ordinary_error(folder, monkeypatch, capsys, command):
    monkeypatch.chdir(folder.parents[1])
    Path("loop").symlink_to("loop")
    assert main(command) in (1, 2) and "loop" in capsys.readouterr().err


@pytest.fixture
def unprivileged_folder():
    """Root can read anything, so where the tests run as root, this one runs as nobody."""
    is_root = os.getuid() == 0
    if is_root:
        os.setresuid(NOBODY, NOBODY, 0)
    folder = Path(tempfile.mkdtemp())
    yield folder
    if is_root:
        os.setresuid(0, 0, 0)
    shutil.rmtree(folder)


@pytest.mark.parametrize("name", ["data", "data/a.py"])
def test_what_cannot_be_read_is_named_unless_it_is_ignored(unprivileged_folder, name):
    folder = write_files(unprivileged_folder, {"handler.py": "", "data/a.py": ""})
    (folder / name).chmod(0)
    assert refusal(folder) == "unreadable"
    assert shipped(write_files(folder, {".gitignore": "data/"})) == set()
    (folder / name).chmod(0o700)
