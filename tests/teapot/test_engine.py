import subprocess
import sys

import pytest
import transformers

from support import ROOT
from support.tiny import PROMPTS, jobs, reference_ids, t5
from t5_engine import T5Engine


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


def test_a_conversion_is_reused_only_for_the_same_weights_and_only_when_whole(cache):
    def written(seed):
        return T5Engine(t5(seed), {1}, int8=True).generate(jobs(PROMPTS, repetition_penalty=1.5))

    first = written(0)
    (stored,) = cache.glob("*/decoder.bin")
    made = stored.stat().st_mtime_ns
    assert written(0) == first and stored.stat().st_mtime_ns == made
    assert written(1) != first and len(list(cache.iterdir())) == 2
    stored.write_bytes(b"cut")
    assert written(0) == first


def test_another_architecture_falls_back_to_torch_with_a_log_line(load_endpoint, tmp_path, capfd):
    config = transformers.UMT5Config(vocab_size=32128, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    transformers.UMT5ForConditionalGeneration(config).save_pretrained(tmp_path / "umt5")
    transformers.AutoTokenizer.from_pretrained("google/flan-t5-small").save_pretrained(tmp_path / "umt5")
    with load_endpoint("teapot", repo=tmp_path / "umt5") as endpoint:
        assert endpoint({"inputs": "Hello", "max_new_tokens": 2})["usage"]["prompt_tokens"] == 2
    assert "Engine: torch, because OpenVINO cannot take this model: its type is umt5" in capfd.readouterr().err


def test_openvinos_telemetry_is_never_loaded():
    code = "import sys, t5_graph; print([name for name in sys.modules if 'telemetry' in name and 'openvino' in name])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "handlers/teapot", text=True) == "[]\n"
