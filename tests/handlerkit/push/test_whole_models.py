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
