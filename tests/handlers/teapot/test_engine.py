import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from support import ROOT
from support.generation_configs import HONOURED, IGNORED, honoured_case
from support.tiny import PROMPTS, jobs, reference_ids, t5
from t5 import int8
from t5.cache import load_graphs
from t5.engine import T5Engine
from t5.graph import GraphWriter, Session


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HANDLER_CACHE", str(tmp_path))
    return tmp_path / "t5"


@pytest.mark.parametrize(
    "config",
    [
        {"feed_forward_proj": "relu"},
        {"feed_forward_proj": "gelu", "num_decoder_layers": 1},
        {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
        {"feed_forward_proj": "gated-silu", "relative_attention_num_buckets": 8, "relative_attention_max_distance": 16},
    ],
)
def test_the_graphs_write_what_transformers_does(config):
    model, batch = t5(**config), jobs(repetition_penalty=1.5)
    for number, job in enumerate(batch):  # Rows then finish, and are dropped, at different steps.
        job.request.max_new_tokens = 3 + 7 * number
    expected = [
        reference_ids(model, job.prompt_ids, repetition_penalty=1.5, max_new_tokens=job.request.max_new_tokens)
        for job in batch
    ]
    assert [each.ids for each in T5Engine(model, {1}, int8=False).generate(batch)] == expected


@pytest.mark.parametrize("key", HONOURED)
def test_the_generation_config_counts_as_on_torch(key):
    model = t5()
    expected = honoured_case(model, key)
    for config in IGNORED:
        vars(model.generation_config).update(config)
    assert [each.ids for each in T5Engine(model, {1}, int8=False).generate(jobs())] == expected


def test_no_prompt_is_encoded_after_the_deadline():
    engine, batch, encoded = T5Engine(t5(), {1}, int8=False), jobs(), []
    encoder, request = engine.encoder, batch[0].request
    for job in batch:
        job.request = request

    def slow_encoder(*inputs):
        encoded.append(inputs)
        request.deadline = 0
        return encoder(*inputs)

    engine.encoder = slow_encoder
    assert {each.finish_reason for each in engine.generate(batch)} == {"time_limit"}
    assert (len(encoded), len(request.warnings)) == (1, 1)


def in_int8(hidden, weight, rotated=False):
    add = GraphWriter()
    operands = add.input(*hidden.shape), [weight]
    outputs = int8.linears(add, *(int8.rotate(add, *operands) if rotated else operands))
    return torch.from_numpy(Session(add.finish(outputs))(hidden.numpy())[0])


def int8_error(hidden, weight, rotated=False):
    exact = hidden @ weight.T
    return float((in_int8(hidden, weight, rotated) - exact).norm() / exact.norm())


@pytest.mark.parametrize("width", [63, 64])
@pytest.mark.parametrize("rotated", [False, True])
def test_int8_stays_close_for_tokens_of_any_size_whatever_shares_their_batch(width, rotated):
    torch.manual_seed(0)
    hidden, weight = torch.randn(1, 4, width) * torch.tensor([[1e-3], [1], [1e4], [0]]), torch.randn(96, width)
    together = in_int8(hidden, weight, rotated)
    for index, token in enumerate(hidden.split(1, dim=1)):
        torch.testing.assert_close(in_int8(token, weight, rotated)[0, 0], together[0, index])
        assert int8_error(token, weight, rotated) < 0.03 if token.any() else not together[0, index].any()


def test_the_largest_products_do_not_overflow_the_16_bit_sums_of_avx2():
    hidden, weight = torch.ones(1, 8, 64), torch.ones(96, 64)
    assert int8_error(hidden, weight) < 0.01
    torch.manual_seed(0)
    levels, _ = int8.quantize(torch.cat([weight, -weight, torch.randn(500, 64)]))
    assert 255 * levels.int().reshape(-1, 2).sum(1).abs().max() < 2**15


def test_rotation_keeps_a_huge_channel_from_rounding_the_others_away():
    torch.manual_seed(0)
    hidden, weight = torch.randn(1, 8, 2048), torch.randn(96, 2048)
    hidden[..., 5], weight[:, 5] = 100, 0
    assert int8_error(hidden, weight, rotated=True) < int8_error(hidden, weight) / 3


def test_a_session_outlives_the_weights_that_it_was_given():
    add, weight = GraphWriter(), torch.ones(100, 100)
    session = Session(add.finish([add("Add", add.input(100, 100), weight)]))
    weight.zero_()
    assert session(np.ones((100, 100), np.float32))[0].min() == 2


def test_a_conversion_is_reused_only_for_the_same_weights_and_only_when_whole(cache):
    def written(seed):
        return T5Engine(t5(seed), {1}, int8=True).generate(jobs(PROMPTS, repetition_penalty=1.5))

    first = written(0)
    (stored,) = cache.glob("*/decoder.safetensors")
    made = stored.stat().st_mtime_ns
    assert written(0) == first and stored.stat().st_mtime_ns == made
    assert written(1) != first and len(list(cache.iterdir())) == 2
    stored.write_bytes(b"cut")
    assert written(0) == first


def overwrite(path):
    data = path.read_bytes()
    path.write_bytes(data[:-4096] + bytes(4096))


@pytest.mark.parametrize("damage", [overwrite, os.remove, lambda path: path.write_bytes(b"")])
def test_damage_to_any_cached_file_is_repaired(cache, damage):
    load_graphs(t5(), int8=True)
    files = {path: path.read_bytes() for path in cache.glob("*/*")}
    assert files
    for path in files:
        damage(path)
        load_graphs(t5(), int8=True)
        assert {path: path.read_bytes() for path in cache.glob("*/*")} == files


def test_another_architecture_falls_back_to_torch_with_a_log_line(load_endpoint, tmp_path, capfd):
    config = transformers.UMT5Config(vocab_size=32128, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    transformers.UMT5ForConditionalGeneration(config).save_pretrained(tmp_path / "umt5")
    transformers.AutoTokenizer.from_pretrained("google/flan-t5-small").save_pretrained(tmp_path / "umt5")
    with load_endpoint("teapot", repo=tmp_path / "umt5") as endpoint:
        assert endpoint({"inputs": "Hello", "max_new_tokens": 2})["usage"]["prompt_tokens"] == 2
    assert "Engine: torch, because ONNX Runtime cannot take this model: its type is umt5" in capfd.readouterr().err


def test_onnx_runtime_keeps_no_telemetry(tmp_path):
    environ = {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "handlers/teapot"]))}
    code = "from t5.graph import *; add = GraphWriter(); Session(add.finish([add('Abs', add.input(1))]))"
    subprocess.run([sys.executable, "-c", code], env=environ, check=True)
    assert not list(tmp_path.iterdir())  # With telemetry on, it stores a device id and its events here.
