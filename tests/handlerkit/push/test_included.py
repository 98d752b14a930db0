"""Files under `[bundle] include` are the handler's own, whatever their size and names."""

import json

import pytest

from handlerkit.deploy.commit import unpushed_files
from handlerkit.hub import Hub
from handlerkit.hub.receipt import FILENAME as RECEIPT
from handlerkit.hub.receipt import Receipt, parse_receipt
from handlerkit.workspace import find_handler
from support import write_files

pytestmark = pytest.mark.slow

LARGE = 20 * 10**6
FROZEN_RECEIPT = b"""{
  "format": 2,
  "handler": "one",
  "files": {
    "old.py": "7d4290a117a4ddcc11daae7ea675841033830c8f"
  },
  "included": {
    "data/a.pkl": "ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb"
  }
}
"""


@pytest.fixture
def folder(workspace):
    return workspace / "handlers/one"


def include(folder, *patterns, exclude=()):
    table = f"include = {json.dumps(patterns)}\nexclude = {json.dumps(exclude)}"
    write_files(folder, {"endpoint.toml": f'repo = "acme/one"\n[bundle]\n{table}'})


@pytest.mark.parametrize(
    ("pattern", "path", "start", "size"),
    [
        ("data/", "data/vocab.txt", b"", 9),
        ("*", "data/routing_config.json", b"", 9),
        ("/data/*", "data/README.md", b"", 9),
        ("data/", "data/table.pkl", b"\0", LARGE),
        ("*.pkl", "table.pkl", b"\0", 9),
        ("voice.wav", "voice.wav", b"\0", 9),
        ("*.csv", "large.csv", b"", LARGE),
        ("data/", "data/vocab.json", b"", 2 * 10**6),
    ],
)
def test_a_file_is_added_updated_and_deleted(push, repo, folder, pattern, path, start, size):
    include(folder, pattern)
    for fill in (b"a", b"b"):
        data = start + fill * size
        write_files(folder, {path: data})
        assert path in unpushed_files(Hub(), find_handler("one"), Hub().snapshot(repo.id))
        result = push("one")
        assert result.code == 0 and repo.files[path] == data, result.err
        assert push("one").out == "one -> acme/one: up to date\n"
    (folder / path).unlink()
    assert push("one").code == 0 and repo.head.changed == {path, RECEIPT} and path not in repo.files
    assert json.loads(repo.files[RECEIPT])["included"] == {}


@pytest.mark.parametrize("pushed_before", [False, True])
@pytest.mark.parametrize(
    ("path", "flag"), [("data/vocab.txt", "--adopt"), ("data/a.pkl", "--adopt"), ("head.pt", "--replace")]
)
def test_a_file_that_is_not_ours_is_not_overwritten(push, repo, folder, path, flag, pushed_before):
    include(folder, path)
    write_files(folder, {path: "mine"})
    if pushed_before:
        push("one")
    before = repo.commit({path: "them"})
    result = push("one", "--weights")
    assert result.code == 1 and f"{flag} {path}" in result.err and repo.head is before
    assert push("one", flag, path).code == 0
    write_files(folder, {path: "newer"})
    assert push("one").code == 0 and repo.files[path] == b"newer"


@pytest.mark.parametrize("patterns", [["*"], ["**"], ["/*", "*/"], ["**/*.*"], ["*.safetensors", "*.json", "*.md"]])
def test_a_wildcard_does_not_reach_a_model_or_its_card(push, repo, folder, patterns):
    models = ["README.md", "model.safetensors", "config.json", "tokenizer.json", "1_Pooling/config.json", "svm.joblib"]
    models += ["lora/adapter_model.safetensors", "lora/adapter_config.json", "checkpoint-1/optimizer.pt"]
    write_files(folder, dict.fromkeys(models, "local"))
    include(folder, *patterns)
    assert push("one", "--adopt", "lora", "--adopt", "model.safetensors").code == 0
    assert not repo.head.changed & set(models)
    assert "nothing to commit, 8 files left behind" in push("one").out


def test_the_card_is_not_pushed_even_by_name(push, repo, folder):
    write_files(folder, {"README.md": "local"})
    include(folder, "/README.md")
    assert push("one", "--weights", "--adopt", "README.md").code == 0 and repo.files["README.md"] == b"# My model\n"
    assert "up to date" not in push("one").out


def test_a_model_that_is_included_by_name_is_updated_but_never_deleted(push, repo, folder):
    path = "encoder/model.safetensors"
    include(folder, "encoder/")
    for data in (b"\0a", b"\0b"):
        write_files(folder, {path: data})
        assert push("one").code == 0 and repo.files[path] == data
    include(folder, exclude=["encoder/"])
    assert push("one").code == 0 and path in repo.files and path.encode() not in repo.files[RECEIPT]


@pytest.mark.parametrize("name", ["a.pkl", "labels.csv"])
def test_a_checkout_that_lacks_an_ignored_file_keeps_it_until_it_is_excluded(push, repo, folder, name):
    path = f"data/{name}"
    write_files(folder, {".gitignore": name, path: "a"})
    include(folder, "data/")
    push("one")
    (folder / path).unlink()
    assert "up to date" in push("one").out and path in repo.files
    include(folder, "data/", exclude=[name])
    assert push("one").code == 0 and path not in repo.files


def test_a_file_that_is_taken_out_of_include_stays_and_is_not_ours(push, repo, folder):
    write_files(folder, {"data/vocab.txt": "a"})
    include(folder, "data/")
    push("one")
    include(folder)
    assert push("one").code == 0 and repo.head.changed == {"endpoint.toml", RECEIPT}
    assert b"vocab" not in repo.files[RECEIPT]


@pytest.mark.parametrize("path", ["data/a.pkl", "data/a.bin"])
def test_a_token_at_the_end_of_a_large_file_stops_the_push(push, repo, hub, folder, path):
    write_files(folder, {path: bytes(LARGE) + b"hf_" + b"aB3d" * 9})
    include(folder, "data/")
    assert "[token]" in push("one").err and not hub.seen("^POST")


def test_a_format_2_receipt_is_honoured(push, repo):
    assert parse_receipt(FROZEN_RECEIPT, repo.id).to_bytes() == FROZEN_RECEIPT
    repo.commit({RECEIPT: FROZEN_RECEIPT, "old.py": "x = 1\n", "data/a.pkl": "a"})
    assert push("one").code == 0 and not repo.files.keys() & {"old.py", "data/a.pkl"}


def test_an_unchanged_handler_is_up_to_date_on_a_format_1_receipt(push, repo, folder):
    write_files(folder, {"data/labels.json": "[]", "data/vocab.txt": "a"})
    include(folder, "data/")
    push("one")
    files = json.loads(repo.files[RECEIPT])["files"]
    assert "data/labels.json" in files
    before = repo.commit({RECEIPT: json.dumps({"format": 1, "handler": "one", "files": files})})
    assert "up to date" in push("one").out and repo.head is before


def test_a_receipt_that_claims_the_model_deletes_nothing(push, repo):
    repo.commit({"lora/adapter_model.bin": "a", "lora/extra.pt": "b"})
    claims = {path: blob.etag for path, blob in repo.head.tree.items() if path != "notes.txt"}
    before = repo.commit({RECEIPT: Receipt("one", {}, claims).to_bytes()})
    assert push("one").code == 0 and repo.head.changed & before.tree.keys() == {RECEIPT}


def test_a_vocabulary_of_ours_is_no_part_of_a_model(push, repo, folder):
    repo.commit({"data/theirs.bin": "a"})
    write_files(folder, {"data/vocab.txt": "a"})
    include(folder, "data/")
    assert push("one").code == 0 and "data/vocab.txt" in repo.files


def test_weights_of_any_name_are_never_deleted(push, repo, folder):
    write_files(folder, {"data/best.gguf": "a"})
    include(folder, "*")
    push("one")
    (folder / "data/best.gguf").unlink()
    assert "stays in the repo" in push("one").err and "data/best.gguf" in repo.files
