"""Weights, cards and others' files survive every push."""

import json
import re

import pytest

from handlerkit.hub.receipt import FILENAME as RECEIPT
from handlerkit.hub.receipt import Receipt, parse_receipt
from handlerkit.workspace.protected import protection
from support import ROOT, write_files

PROTECTED = """
    README.md readme.MD think/README.md .gitattributes .gitignore .env sub/.env.local .git/config
    model.safetensors MODEL.SAFETENSORS model.safetensors.index.json model-00001-of-00002.safetensors
    pytorch_model.bin pytorch_model.bin.index.json tf_model.h5 flax_model.msgpack onnx/decoder.onnx q4.gguf x.nemo
    think/non_lora_trainables.bin adapter_config.json lora/adapter_model.safetensors config.json Config.JSON
    1_Pooling/config.json generation_config.json model_index.json tokenizer.json tokenizer_config.json spiece.model
    vocab.txt vocab.json merges.txt added_tokens.json special_tokens_map.json chat_template.jinja
    additional_chat_templates/tools.jinja preprocessor_config.json processor_config.json checkpoint-500/state.txt
    modeling_custom.py tokenization_custom.py processing_custom.py
""".split()  # noqa: SIM905
CODE = ["model.py", "common/vocab.py", "tokenizer.py", "adapter.py", "config.py", "ENDPOINT.md", "runtime.lock"]
FROZEN_RECEIPT = b'{"format": 1, "handler": "one", "files": {"old.py": "7d4290a117a4ddcc11daae7ea675841033830c8f"}}'


def test_what_is_protected():
    assert [path for path in PROTECTED if not protection(path)] == []
    assert [path for path in CODE if protection(path)] == []


def test_every_file_of_our_own_handlers_can_be_pushed():
    from handlerkit.workspace import all_handlers
    from handlerkit.workspace.bundle import build_bundle

    assert [path for each in all_handlers(ROOT) for path in build_bundle(each).files if protection(path)] == []


def test_a_tampered_receipt_deletes_nothing(push, hub):
    repo = hub.seed("acme/one", dict.fromkeys([*PROTECTED, "big.dat", "kept/a.txt"], "x"), lfs=["big.dat"])
    claims = {path: blob.oid for path, blob in repo.head.tree.items() if path != "kept/a.txt"}
    tricks = ["", ".", "/", "*", "kept", "kept/", "./README.md", "/README.md", "x/../README.md", "README.md ", RECEIPT]
    claims |= dict.fromkeys(tricks, claims["README.md"])
    before = repo.commit({RECEIPT: json.dumps({"format": 1, "handler": "one", "files": claims})})
    result = push("one", "--adopt", "kept", "--adopt", "onnx", "--adopt", RECEIPT)
    assert result.code == 0 and "'model.safetensors', which a push cannot own" in result.err
    assert repo.head.changed & before.tree.keys() == {RECEIPT}
    assert not json.loads(repo.files[RECEIPT])["files"].keys() & claims.keys()


def test_local_weights_cards_and_secrets_stay_on_the_machine(push, repo, hub, workspace):
    private = [".env", "prod.env", ".cache/a", "__pycache__/a.pyc", "README.md", "config.json", "sub/tokenizer.json"]
    write_files(workspace / "handlers/one", dict.fromkeys([*private, "model.safetensors"], "local"))
    with open(workspace / "handlers/one/large.safetensors", "wb") as file:
        file.truncate(2**36)  # Sparse, and far too large to read.
    before = repo.head
    result = push("one")
    assert result.code == 0 and not repo.head.changed & before.tree.keys()
    assert not any(path.encode() in each.body for each in hub.requests for path in [*private, "safetensors"])
    assert re.search("large.safetensors .*--weights", result.err) and "README.md is a model card" in result.err


@pytest.mark.parametrize("path", ["README.md", "model.safetensors", ".gitattributes", "config.json", "table.csv"])
def test_a_protected_file_cannot_be_adopted(push, repo, workspace, path):
    before = repo.commit({"table.csv": "a,b"}, lfs=["table.csv"])
    write_files(workspace / "handlers/one", {path: "local"})
    result = push("one", "--adopt", path)
    assert result.code == 1 and "never writes or deletes" in result.err and repo.head is before


@pytest.mark.parametrize(
    ("remote", "local", "problem"),
    [
        ({".gitignore": "lib/\n"}, {"lib/a.py": "x = 1"}, "lib/a.py matches the repo's .gitignore"),
        ({".gitignore": "*.json\n"}, {}, f"{RECEIPT} matches the repo's .gitignore"),
        ({".gitattributes": "*.csv filter=lfs"}, {"table.csv": "a,b"}, "table.csv would be stored in LFS"),
        ({}, {"voice.wav": b"RIFF\0"}, "voice.wav would be stored in LFS"),
        ({}, {"large.txt": b"x" * (10 * 2**20 + 1)}, "large.txt is an LFS file"),
        ({"voice.wav": b"\0old"}, {"voice.wav": b"\0new"}, "The Hub's copy differs"),
        ({}, {"modeling_mine.py": "x = 1"}, "named like a model's own code"),
        ({"Handler.py": "theirs"}, {}, "would take the place of Handler.py"),
        ({"common": "a file"}, {}, "would take the place of common"),
        ({"think/w.safetensors": "w"}, {"think": "a file"}, "would take the place of think/w.safetensors"),
        ({}, {"a\\b.py": ""}, "not every file system"),
    ],
    ids=range(11),
)
def test_a_bundle_that_cannot_arrive_whole_is_not_sent(push, repo, hub, workspace, remote, local, problem):
    before = repo.commit(remote)
    write_files(workspace / "handlers/one", local)
    for flags in (["--dry-run"], []):
        result = push("one", *flags)
        assert result.code == 1 and problem in result.err
    assert repo.head is before and not hub.seen("lfs")


def test_a_binary_file_is_found_before_the_repo_is_created(push, hub, workspace):
    write_files(workspace / "handlers/one", {"voice.wav": b"RIFF\0"})
    assert push("one", "--create").code == 1 and not hub.repos


def test_a_file_of_ours_that_moved_to_lfs_is_no_longer_ours(push, repo, workspace):
    table = write_files(workspace / "handlers/one", {"table.csv": "a,b"}) / "table.csv"
    push("one")
    repo.commit({"table.csv": "a,b"}, lfs=["table.csv"])
    table.unlink()
    assert push("one").code == 0 and repo.head.changed == {RECEIPT}


def test_a_format_1_receipt_is_honoured(push, repo):
    repo.commit({RECEIPT: FROZEN_RECEIPT, "old.py": "x = 1\n"})
    assert push("one").code == 0 and "old.py" not in repo.files


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_receipt_saved_by_an_editor(encoding):
    text = '{\r\n"format": 1, "handler": "one", "files": {"a": "b"}}\r\n\r\n'
    assert parse_receipt(text.encode(encoding), "acme/one") == Receipt("one", {"a": "b"})


def test_a_newer_receipt_is_refused_whatever_the_flags(push, repo):
    before = repo.commit({RECEIPT: '{"format": 3}'})
    assert "Upgrade handlerkit" in push("one", "--adopt", RECEIPT).err and repo.head is before


@pytest.mark.parametrize(
    "text", ["", "{", "[]", "[" * 100_000, '{"format": 1, "handler": "one", "files": {"a": 1}}'], ids=range(5)
)
def test_a_damaged_receipt_stops_the_push_until_adopted(push, repo, text):
    repo.commit({RECEIPT: text})
    result = push("one")
    assert result.code == 1 and "is damaged" in result.err
    assert push("one", "--adopt", RECEIPT).code == 0
