"""A push leaves the repo with one whole model, and that is the one which `run` and `check` saw."""

import pytest

from support import write_files

pytestmark = pytest.mark.slow

TOWER = ["config.json", "model.safetensors", "sentence_bert_config.json", "tokenizer.json", "tokenizer_config.json"]
ROUTED = [
    "modules.json",
    "config_sentence_transformers.json",
    "router_config.json",
    *(f"{route}_0_Transformer/{name}" for route in ("query", "document") for name in TOWER),
    *(f"{route}_1_Pooling/config.json" for route in ("query", "document")),
    "1_Router/router_config.json",
    "1_Router/query_0_Dense/model.safetensors",
    "10_LSTM/lstm_config.json",
]


@pytest.fixture
def folder(workspace):
    return workspace / "handlers/one"


@pytest.mark.parametrize("prefix", ["", "model/"])
def test_every_file_of_a_router_is_uploaded_though_git_ignores_it(push, hub, folder, prefix):
    model = {prefix + name: b"{}" for name in ROUTED}
    write_files(folder, model | {".gitignore": "*.json\n*.safetensors", f"{prefix}db_config.json": "{}"})

    assert push("one", "--weights", "--create").code == 0

    files = hub.repos["acme/one"].files
    assert model.keys() - files.keys() == set() and f"{prefix}db_config.json" not in files


def test_one_route_is_not_replaced_without_the_other(push, hub, folder):
    write_files(folder, dict.fromkeys(ROUTED, "{}"))
    assert push("one", "--weights", "--create").code == 0
    write_files(folder, {f"{route}_0_Transformer/model.safetensors": "retrained" for route in ("query", "document")})

    result = push("one", "--replace", "query_0_Transformer")

    assert result.code == 1 and "conflict: document_0_Transformer/model.safetensors" in result.err
    assert push("one", "--replace", "query_0_Transformer", "--replace", "document_0_Transformer").code == 0


@pytest.mark.parametrize("base", [".", "model"])
def test_retrained_weights_that_the_manifest_loads_are_not_left_behind(push, hub, folder, base):
    weights = f"{base}/model.safetensors".removeprefix("./")
    write_files(folder, {"endpoint.toml": f'repo = "acme/one"\n[model]\nbase = "{base}"', weights: "old"})
    assert push("one", "--weights", "--create").code == 0
    write_files(folder, {weights: "retrained"})

    result = push("one")

    assert result.code == 1 and f"--replace {weights}" in result.err
    assert push("one", "--replace", weights).code == 0


def test_build_with_weights_holds_what_a_push_uploads(tool, push, hub, folder, tmp_path):
    clutter = ["checkpoint-5/model.safetensors", "optimizer.pt", "db_config.json"]
    write_files(folder, dict.fromkeys([*ROUTED, *clutter, "README.md"], "{}") | {".gitignore": "*.json\n*.safetensors"})
    assert "--weights" in tool("build", "one", "--out", str(tmp_path / "code")).err

    result = tool("build", "one", "--weights", "--out", str(tmp_path / "whole"))

    assert result.code == 0 and "db_config.json" in result.err and "README" not in result.err
    assert push("one", "--weights", "--create").code == 0
    built = {path.relative_to(tmp_path / "whole").as_posix() for path in tmp_path.glob("whole/**/*") if path.is_file()}
    pushed = hub.repos["acme/one"].files.keys() - {".gitattributes", "handlerkit-receipt.json"}
    assert built == pushed | {"README.md"} and built >= set(ROUTED) and built.isdisjoint(clutter)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer_config.json", '{"token": "hf_' + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0iL3o" + '"}', "key or token"),
    ],
    ids=["pointer", "token"],
)
def test_build_with_weights_stops_where_a_push_does(tool, folder, tmp_path, name, content, words):
    write_files(folder, {name: content, ".gitignore": name})
    result = tool("build", "one", "--weights", "--out", str(tmp_path / "out"))
    assert result.code == 1 and words in result.err and not (tmp_path / "out").exists()


def test_build_with_weights_says_when_the_model_is_not_in_the_bundle(tool, folder, tmp_path):
    write_files(folder, {"endpoint.toml": '[model]\nbase = "."'})
    assert "may not start" in tool("build", "one", "--weights", "--out", str(tmp_path / "empty")).err

    elsewhere = write_files(tmp_path / "model", dict.fromkeys(TOWER, "{}"))
    write_files(folder, {"endpoint.toml": f'[model]\nbase = "{elsewhere}"'})
    assert f"{elsewhere} is outside" in tool("build", "one", "--weights", "--out", str(tmp_path / "out")).err
