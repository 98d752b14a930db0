import pytest
import transformers

from common.engines.ort.t5 import T5Engine
from support.engines import scheduler_of, written
from support.generation_configs import HONOURED, IGNORED, honoured_case
from support.tiny import jobs, reference_ids, t5


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HANDLER_CACHE", str(tmp_path))
    return tmp_path / "graphs"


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
    assert written(T5Engine(model, int8=False), model, batch) == expected


@pytest.mark.parametrize("key", HONOURED)
def test_the_generation_config_counts_as_on_torch(key):
    model = t5()
    expected = honoured_case(model, key)
    for config in IGNORED:
        vars(model.generation_config).update(config)
    assert written(T5Engine(model, int8=False), model, jobs()) == expected


def test_no_prompt_is_encoded_after_the_deadline():
    engine, batch, encoded = T5Engine(t5(), int8=False), jobs(), []
    encoder, request = engine.encoder, batch[0].request
    for job in batch:
        job.request = request

    def slow_encoder(*inputs):
        encoded.append(inputs)
        request.deadline = 0
        return encoder(*inputs)

    engine.encoder = slow_encoder
    assert {each.finish_reason for each in scheduler_of(engine, t5()).generate(batch)} == {"time_limit"}
    assert (len(encoded), len(request.warnings)) == (1, 1)


def test_int8_writes_the_same_from_its_cache(cache):
    model = t5()
    first, second = (written(T5Engine(model, int8=True), model, jobs(repetition_penalty=1.5)) for _ in range(2))
    assert first == second and len(list(cache.glob("*/*.safetensors"))) == 2


def test_another_architecture_falls_back_to_torch_with_a_log_line(load_endpoint, tmp_path, capfd):
    config = transformers.UMT5Config(vocab_size=32128, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    transformers.UMT5ForConditionalGeneration(config).save_pretrained(tmp_path / "umt5")
    transformers.AutoTokenizer.from_pretrained("google/flan-t5-small").save_pretrained(tmp_path / "umt5")
    with load_endpoint("teapot", repo=tmp_path / "umt5") as endpoint:
        assert endpoint({"inputs": "Hello", "max_new_tokens": 2})["usage"]["prompt_tokens"] == 2
    assert "Engine: torch, because ONNX Runtime cannot take this model: its type is umt5" in capfd.readouterr().err
