"""Replies are kept only while whatever answers is the same."""

import json
from pathlib import Path

import pytest

from support import write_files
from support.serving import PARROT

pytestmark = pytest.mark.slow

READER = {
    "handler.py": """
        import os, pathlib

        class EndpointHandler:
            def __init__(self, path):
                self.said = [pathlib.Path(path, "prompt.txt").read_text(), os.environ.get("GREETING")]

            def __call__(self, data):
                return {"said": self.said}
    """,
    "prompt.txt": "old",
}
ON_THE_HUB = {
    "handler.py": PARROT["handler.py"].replace(
        "def load(self, settings):\n                pass",
        "def load(self, settings):\n                from common.sources import plan_stack",
    ),
    "endpoint.toml": '[model]\nbase = "tester/tuned"\n',
}
MODEL = {"config.json": "{}", "tokenizer.json": "{}", "model.safetensors": "old"}


@pytest.fixture
def verdict(tool, requests):
    """Runs a handler into one output. Says "kept", "sent", or what the refusal names as changed."""
    source = requests("a")

    def run(name, *options, command="run", out="out.jsonl"):
        result = tool(command, name, source, "--out", out, *options)
        if result.code:
            return result.log.partition("has changed: ")[2].partition(".")[0] or result.log
        return "kept" if "Kept 1 of 1" in result.log else "sent"

    return run


def test_a_data_file_or_a_variable_that_the_code_reads(verdict, tmp_path, monkeypatch):
    folder = write_files(tmp_path / "handlers/reader", READER)
    assert verdict("reader") == "sent"
    monkeypatch.setenv("UNRELATED", "1")
    assert verdict("reader") == "kept"

    (folder / "prompt.txt").write_text("new")
    assert verdict("reader") == "the bundle"
    assert verdict("reader", "--restart") == "sent"
    monkeypatch.setenv("GREETING", "hunter2")
    assert verdict("reader") == "the variables"
    assert "hunter2" not in Path("out.jsonl.journal").read_text()
    assert verdict("reader", "--restart") == "sent"
    assert json.loads(Path("out.jsonl").read_text()) == {"said": ["new", "hunter2"]}


def test_a_declared_setting_but_not_the_time_limit_or_a_token(verdict, tmp_path, monkeypatch):
    code = PARROT["handler.py"].replace('"How often.",', '"How often.", env="how_often".upper(),')
    write_files(tmp_path / "handlers/parrot", PARROT | {"handler.py": code})
    verdict("parrot")

    monkeypatch.setenv("REQUEST_TIME_LIMIT", "900")
    monkeypatch.setenv("HF_READ_TOKEN", "another")
    assert verdict("parrot") == "kept"
    monkeypatch.setenv("HOW_OFTEN", "2")
    assert verdict("parrot") == "the variables"


def test_weights_in_a_folder_that_a_variable_names_and_the_base_that_they_name(verdict, tmp_path, monkeypatch):
    write_files(tmp_path / "handlers/parrot", ON_THE_HUB)
    base = write_files(tmp_path / "base", MODEL | {"model.safetensors": b"a" * 2**21})
    config = json.dumps({"base_model_name_or_path": str(base)})
    write_files(tmp_path / "tuned", {"adapter_config.json": config, "adapter_model.safetensors": "old"})
    monkeypatch.setenv("BASE_MODEL", "tuned")
    assert [verdict("parrot"), verdict("parrot")] == ["sent", "kept"]

    Path("tuned/adapter_model.safetensors").write_text("new")
    assert verdict("parrot") == "the weights or data"
    assert verdict("parrot", "--resume") == "kept"
    (base / "model.safetensors").write_bytes(b"b" * 2**21)
    assert verdict("parrot") == "the weights or data"


def test_a_new_commit_of_a_model_that_is_not_pinned(verdict, cloud, tmp_path):
    write_files(tmp_path / "handlers/parrot", ON_THE_HUB)
    cloud.hub.seed("tester/tuned", write_files(tmp_path / "model", MODEL))
    assert [verdict("parrot"), verdict("parrot")] == ["sent", "kept"]

    cloud.hub.api().upload_file(path_or_fileobj=b"new", path_in_repo="model.safetensors", repo_id="tester/tuned")

    assert verdict("parrot") == "the weights or data"


def test_the_stand_in_is_not_the_model(verdict, tmp_path):
    write_files(tmp_path / "handlers/parrot", PARROT)

    assert [verdict("parrot", "--demo"), verdict("parrot", "--demo")] == ["sent", "kept"]
    assert "stand-in" in verdict("parrot")


def test_an_input_and_outputs_in_the_handlers_folder_are_no_change(tool, tmp_path):
    folder = write_files(tmp_path / "handlers/reader", READER | {"in.csv": "inputs\na\n"})
    arguments = ["run", "reader", folder / "in.csv", "--out", folder / "out.jsonl"]
    tool(*arguments)
    (folder / "in.csv").write_text("inputs\na\nb\n")

    assert "Kept 1 of 2" in tool(*arguments).log


def test_a_source_of_dot_is_the_handlers_repo_and_not_the_working_folder(tool, tmp_path, monkeypatch):
    folder = write_files(tmp_path / "handlers/reader", READER | {"endpoint.toml": '[model]\ntokenizer = "."\n'})
    monkeypatch.chdir(write_files(tmp_path / "data", {"in.csv": "inputs\na\n"}))
    arguments = ["run", folder, "in.csv", "--out", "out.jsonl"]
    tool(*arguments)
    Path("notes.txt").write_text("unrelated")

    assert "Kept 1 of 1" in tool(*arguments).log


def test_an_endpoints_variables_but_not_its_scaling(verdict, deployed):
    assert verdict("plain", command="call") == "sent"
    deployed.settings["compute"]["scaling"]["maxReplica"] = 3
    assert verdict("plain", command="call") == "kept"

    deployed.settings["model"]["env"]["SYSTEM_PROMPT"] = "hunter2"

    assert verdict("plain", command="call") == "the variables"
    assert verdict("plain", "--resume", command="call") == "kept"
    assert "hunter2" not in Path("out.jsonl.journal").read_text()
