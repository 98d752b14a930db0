import pytest
from torch.fx.experimental.proxy_tensor import make_fx

from common.engines.eager import graphs
from common.engines.eager.engine import TorchEngine
from common.engines.engine import Unsupported
from support.engines import decoder, written
from support.tiny import PROMPTS, jobs, reference_ids, t5

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(graphs, "BATCH_SIZES", (1, 4))
    monkeypatch.setattr(graphs, "LENGTHS", (16, 32))


def record(step):
    """Like a CUDA graph, a trace fixes Python's values and the tensors' addresses, and refuses to read a tensor."""
    return make_fx(lambda: step())()


def with_graphs(model, capture=None):
    engine = TorchEngine(model)
    engine.capture_graphs(128, capture)
    return engine


@pytest.mark.parametrize(
    ("device", "capture"), [("cpu", None), ("cpu", record), pytest.param("cuda", None, marks=pytest.mark.gpu)]
)
def test_static_decoding_writes_the_same_tokens(device, capture):
    model = decoder().to(device)
    engine = with_graphs(model, capture)
    # A full bucket, a part-filled one, too many for any, and a prompt too long for any; each after another has run.
    for prompts in (PROMPTS, PROMPTS[1:2], PROMPTS[:3], PROMPTS * 2, [list(range(2, 50)), PROMPTS[0]]):
        expected = [reference_ids(model, ids, repetition_penalty=1.2) for ids in prompts]
        assert written(engine, model, jobs(prompts, repetition_penalty=1.2)) == expected


def test_requests_replay_the_graphs_and_capture_none():
    model, captured, replayed = decoder(), [], []

    def capture(step):
        captured.append(step)
        return lambda: replayed.append(step) or step()

    written(with_graphs(model, capture), model, jobs())
    assert (len(captured), len(replayed)) == (4, 11)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: decoder(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}), "dynamic RoPE"),
        (lambda: decoder("Mistral", sliding_window=8), "sliding windows"),
        (t5, "encoder"),
    ],
)
def test_a_model_whose_steps_cannot_be_replayed_is_refused(build, reason):
    with pytest.raises(Unsupported, match=reason):
        with_graphs(build())
