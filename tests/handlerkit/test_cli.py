import json
import shutil
import subprocess
import sys

import pytest

from handlerkit.cli import COMMANDS
from handlerkit.common.server import rules
from handlerkit.errors import Failure
from handlerkit.workspace.request_file import read_requests
from support import ROOT, cli, write_files

ECHO = """
class EndpointHandler:
    def __init__(self, path):
        print("loading")

    def __call__(self, data):
        if data["inputs"] == "bad":
            raise ValueError("inputs is bad")
        if data["inputs"] == "peek":
            import workspace_module
        return {"echo": data["inputs"]}
"""


@pytest.fixture
def root(tmp_path):
    files = {"handlers/echo/handler.py": ECHO, "handlers/echo/examples/1.json": '{"inputs": "ආයුබෝවන්"}'}
    return write_files(tmp_path, {**files, "workspace_module.py": ""})


def test_the_tool_imports_no_torch():
    imports = "; ".join(f"import handlerkit.commands.{name}" for name in COMMANDS)
    code = f"{imports}; import sys; print([name for name in ('torch', 'transformers') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize("arguments", [[], ["fly"], ["run"], ["run", "teapo"], ["run", "teapot", "missing.json"]])
def test_a_usage_error_exits_with_2(arguments):
    done = cli(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert "error" in done.stderr and "Traceback" not in done.stderr


def test_help_lists_every_command_once_under_a_stage_of_work():
    sections = [section.splitlines() for section in cli("--help").stdout.split("\n\n")[2:7]]
    listed = [line.split()[0] for _, *lines in sections for line in lines]

    assert [title for title, *_ in sections] == ["set up:", "develop:", "verify:", "release:", "operate:"]
    assert sorted(listed) == sorted(path.stem for path in ROOT.glob("scripts/handlerkit/commands/[!_]*.py"))


def test_list_names_every_handler():
    names = [line.split()[0] for line in cli("list").stdout.splitlines()[1:]]
    assert names == sorted(path.parent.name for path in ROOT.glob("handlers/*/handler.py"))


def test_a_plain_folder_runs_its_first_example_with_only_the_reply_on_stdout(root):
    done = cli("run", root / "handlers/echo", env={"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, json.loads(done.stdout)) == (0, {"echo": "ආයුබෝවන්"})
    assert "loading" in done.stderr


def test_a_failed_line_keeps_its_place_and_fails_the_run(root):
    lines = '{"inputs": 1}\n{"inputs": "bad"}\n{"parameters": {}}\n{"inputs": "peek"}\n{"inputs": 5}'
    done = cli("run", "echo", "-", cwd=root, stdin=lines, env={"PYTHONPATH": str(root)})
    replies = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.returncode == 1
    assert [replies[0], replies[1], replies[4]] == [{"echo": 1}, {"error": "inputs is bad"}, {"echo": 5}]
    assert '"inputs"' in replies[2]["error"] and "No module named 'workspace_module'" in replies[3]["error"]


def test_missing_packages_get_the_command_that_installs_them(root):
    write_files(root, {"handlers/echo/endpoint.toml": '[runtime]\npackages = ["pytest<1"]'})
    done = cli("run", "echo", cwd=root)
    assert done.returncode == 1 and "pip install 'pytest<1'" in done.stderr


def test_docs_finds_a_stale_page_and_keeps_a_hand_written_one(tmp_path):
    folder = shutil.copytree(ROOT / "handlers/teapot", tmp_path / "teapot")
    source = folder / "interface.py"
    source.write_text(source.read_text().replace("max_new_tokens: int = 128", "max_new_tokens: int = 77"))
    assert "out of date" in cli("docs", "--check", folder).stderr
    assert cli("docs", folder).returncode == cli("docs", "--check", folder).returncode == 0
    assert "`77`" in (folder / "ENDPOINT.md").read_text()
    (folder / "ENDPOINT.md").write_text("Mine.")
    assert cli("docs", folder).returncode == 1
    assert (folder / "ENDPOINT.md").read_text() == "Mine."


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_request_files_as_people_save_them(tmp_path, encoding, newline):
    text = '\n{"inputs": "é\u2028"}  \n\n{\n "inputs": 2\n}\n\n'.replace("\n", newline)
    lines = read_requests(write_files(tmp_path, {"r.jsonl": text.encode(encoding)}) / "r.jsonl")
    assert [(line.number, line.body) for line in lines] == [(2, {"inputs": "é\u2028"}), (4, {"inputs": 2})]


@pytest.mark.parametrize(
    ("text", "message"), [('{"inputs": 1}\n{"inputs": }', "line 2, column 12"), (" ", "no request")]
)
def test_a_bad_request_file_names_the_place(tmp_path, text, message):
    with pytest.raises(Failure, match=message):
        read_requests(write_files(tmp_path, {"r.jsonl": text}) / "r.jsonl")


def test_the_gateway_lets_through_what_the_server_does():
    assert [rules.admit(body) for body in (b'["inputs"]', b'"my inputs"')] == [["inputs"], "my inputs"]
    query = {"a": "7", "b": "true", "c": "0.2", "d": "False"}
    assert rules.admit(b"RIFF", "audio/wav", query) == {
        "inputs": b"RIFF",
        "parameters": {**query, "a": 7, "b": True},
    }
    assert rules.admit(b'{"inputs": 1, "parameters": {}}', query=query)["parameters"] == {}


@pytest.mark.parametrize("content_type", [None, "application/json; charset=utf-8", "audio/mp3", "image/png"])
def test_the_gateway_refuses_what_the_server_does(content_type):
    with pytest.raises(ValueError, match=r"not supported|not an image"):
        rules.admit(b'{"inputs": 1}', content_type)
