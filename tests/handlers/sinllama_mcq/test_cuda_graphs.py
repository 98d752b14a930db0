import pytest
from torch.fx.experimental.proxy_tensor import make_fx

from common.generate import generate
from mcq import cuda_graphs
from mcq.cuda_graphs import GraphDecoder
from support.generation_configs import HONOURED, IGNORED, honoured_case
from support.tiny import PROMPTS, TOKENIZER, jobs, llama, reference_ids


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "BATCH_SIZES", (1, 4))
    monkeypatch.setattr(cuda_graphs, "LENGTHS", (16, 32))


def record(step):
    """Like a CUDA graph, a trace fixes Python's values and the tensors' addresses, and refuses to read a tensor."""
    return make_fx(lambda: step())()


@pytest.mark.parametrize(
    ("device", "capture"), [("cpu", None), ("cpu", record), pytest.param("cuda", None, marks=pytest.mark.gpu)]
)
def test_static_decoding_writes_the_same_tokens(device, capture):
    model = llama().to(device)
    decoder = GraphDecoder(model, TOKENIZER, capture)
    # A full bucket, a part-filled one, more than one, and a prompt too long for any; each after another has run.
    for prompts in (PROMPTS, PROMPTS[1:2], PROMPTS[:3], PROMPTS * 2, [list(range(2, 50)), PROMPTS[0]]):
        expected = [reference_ids(model, ids, repetition_penalty=1.2) for ids in prompts]
        assert [each.ids for each in decoder.generate(jobs(prompts, repetition_penalty=1.2))] == expected
    sampled = {"temperature": 1.0, "seed": 3}
    assert decoder.generate(jobs(**sampled)) == generate(model, TOKENIZER, jobs(**sampled))


def test_requests_capture_nothing():
    captured = []
    decoder = GraphDecoder(llama(), TOKENIZER, lambda step: captured.append(step) or step)
    assert len(captured) == 4
    decoder.generate(jobs())
    assert len(captured) == 4


def test_a_model_whose_steps_cannot_be_replayed_is_refused():
    model = llama(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10_000.0})
    with pytest.raises(NotImplementedError, match="dynamic RoPE"):
        GraphDecoder(model, TOKENIZER)


@pytest.mark.parametrize("key", HONOURED)
def test_the_generation_config_counts_as_on_torch(key):
    model = llama()
    expected = honoured_case(model, key)
    for config in IGNORED:
        vars(model.generation_config).update(config)
    assert [each.ids for each in GraphDecoder(model, TOKENIZER).generate(jobs())] == expected
