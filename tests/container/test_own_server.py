"""`rehearse` with our server: `python server.py` on the container's torch and numpy alone."""

import json
import os
from pathlib import Path

import pytest
from uv import find_uv_bin

from support import cli, write_files
from support.starters import new_handler

pytestmark = pytest.mark.container

WITH_UV = {"PATH": os.pathsep.join([str(Path(find_uv_bin()).parent), os.environ["PATH"]])}
HAND_WRITTEN = """\
import os, sklearn, tomli_w, torch, transformers
class EndpointHandler:
    def __init__(self, path):
        config = transformers.BertConfig(hidden_size=8, num_attention_heads=1, num_hidden_layers=1)
        self.model, self.path = transformers.BertModel(config), path
    def __call__(self, data):
        shape = self.model(torch.tensor([data["inputs"]])).last_hidden_state.shape
        versions = [torch.__version__[:5], transformers.__version__]
        return {"shape": list(shape), "versions": versions, "writable": os.access(self.path, os.W_OK)}
"""
LIGHT = """\
from common.endpoint import Endpoint
class EndpointHandler(Endpoint):
    def load(self, settings):
        open("labels.json")
"""


def test_a_hand_written_handler_works_unchanged_and_is_held_to_its_expected_replies(tmp_path):
    reply = {"shape": [1, 2, 8], "versions": ["2.5.1", "4.51.3"], "writable": False}
    files = {
        "handler.py": HAND_WRITTEN,
        "requirements.txt": "tomli-w",
        "examples/all.jsonl": '{"inputs": [1, 2]}\n{"inputs": [1]}\n{"inputs": "text"}',
        "examples/all.expected": "\n".join([json.dumps({"format": 1, "reply": reply})] * 3),
    }
    folder = write_files(tmp_path / "mine", files)
    result = cli("rehearse", folder, "--server", "handlerkit", env={**WITH_UV, "API_KEY": "rehearsal-key"})

    lines = [line for line in result.stdout.splitlines() if line.startswith("mine:")]
    assert result.returncode == 1 and "1 of 3 examples answered" in lines[-1], result.stdout + result.stderr
    assert "all.jsonl:2" in lines[0] and "shape[1]" in lines[0]
    assert "all.jsonl:3" in lines[1] and "Status" in lines[1]
    assert not (folder / "server.lock").exists()


@pytest.mark.model
def test_a_starter_switches_with_one_line(tmp_path):
    folder = new_handler(tmp_path, "sentence-transformers/all-MiniLM-L6-v2").folder
    manifest = folder / "endpoint.toml"
    manifest.write_text('deploy.server = "handlerkit"\n' + manifest.read_text())
    assert "handlerkit lock" in cli("rehearse", folder).stdout
    assert cli("lock", folder).returncode == 0

    result = cli("rehearse", folder, env=WITH_UV)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "python server.py" in result.stderr and "transformers 5.18.0" in result.stderr


def test_a_start_that_fails_has_its_line_and_its_fix(tmp_path):
    files = {"handler.py": LIGHT, "labels.json": "[]", "endpoint.toml": 'runtime.packages = ["packaging"]'}
    result = cli("rehearse", write_files(tmp_path / "mine", files), "--server", "handlerkit")
    assert result.returncode == 1 and result.stdout.startswith("mine: handler.py:4: did not start: FileNotFoundError")
    assert "os.path.join(path, 'labels.json')" in result.stdout


def test_vllm_is_not_rehearsed_and_fails_only_a_run_that_names_it(tmp_path):
    write_files(tmp_path / "handlers/mine", {"handler.py": LIGHT, "endpoint.toml": 'deploy.server = "vllm"'})
    result = cli("rehearse", "mine", cwd=tmp_path)
    assert result.returncode == 1 and "not rehearsed" in result.stdout and "--server handlerkit" in result.stdout

    result = cli("rehearse", cwd=tmp_path)
    assert result.returncode == 0 and result.stdout.startswith("mine: skipped")


def test_the_flag_returns_to_the_platforms_server_which_is_held_to_expected_replies_too(tmp_path):
    files = {
        "handler.py": "EndpointHandler = lambda path: lambda data: data['inputs']",
        "endpoint.toml": 'deploy.server = "vllm"',
        "examples/all.jsonl": '{"inputs": "a"}\n{"inputs": "b"}',
        "examples/all.expected": '{"reply": "a"}\n{"reply": "c"}',
    }
    result = cli("rehearse", write_files(tmp_path / "mine", files), "--server", "platform")
    assert result.returncode == 1 and 'reply is "b", expected "c"' in result.stdout, result.stdout + result.stderr
    assert "1 of 2 examples answered" in result.stdout and "server.py" not in result.stderr
