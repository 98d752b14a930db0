"""Chunks, drafts and steps on any subset give the scores of one plain pass over the same tokens."""

import random

import pytest
import torch

from common.engines.eager import cache, graphs, shelves
from common.engines.eager.engine import TorchEngine
from common.engines.engine import Prompt
from support.engines import decoder, random_ids

pytestmark = pytest.mark.slow


def long_rope():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 24}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    return decoder("Phi3", rope_parameters=rope, original_max_position_embeddings=24, sliding_window=20, head_dim=8)


MODELS = {
    "llama": decoder,
    "graphs": decoder,
    "eager": lambda: decoder(attn_implementation="eager"),
    "window": lambda: decoder("Mistral", sliding_window=8),
    "some-windows": lambda: decoder("Gemma2", sliding_window=4),
    "longrope": long_rope,
}


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(cache, "SPARE_TOKENS", 6)
    monkeypatch.setattr(shelves, "SHORT", 7)
    monkeypatch.setattr(graphs, "LENGTHS", (16, 32))
    with torch.inference_mode():
        yield


def plain(model, ids):
    return model(torch.tensor([ids], device=model.device), use_cache=False).logits[0, -1]


def start(engine, ids):
    prompt = Prompt(ids, 1024)
    if engine.open(prompt) is None:
        engine.admit(prompt)
    else:
        engine.append(prompt, ids, 0)
    return prompt


@pytest.mark.parametrize("name", MODELS)
def test_any_order_of_calls_gives_the_scores_of_a_plain_pass(name, device):
    model, dice = MODELS[name]().to(device), random.Random(0)
    engine = TorchEngine(model)
    if name == "graphs":
        engine.capture_graphs(256)
    held = {}

    def check(scores, ids):
        torch.testing.assert_close(scores, plain(model, ids), atol=2e-4, rtol=0)

    for turn in range(50):
        if len(held) < 6:
            ids = random_ids(dice.choice([1, 3, 12, 22, 24, 30]), turn)
            held[start(engine, ids)] = list(ids)
        chosen, draft = dice.choice(list(held)), random_ids(dice.randint(2, 5), turn)
        for count, scores in enumerate(engine.append(chosen, draft, len(draft)), 1):
            check(scores, held[chosen] + draft[:count])
        kept = dice.randint(1, len(draft))
        engine.rewind(chosen, len(draft) - kept)
        held[chosen] += draft[:kept]

        tokens = {prompt: dice.randrange(64) for prompt in held if prompt is chosen or dice.random() < 0.7}
        for _ in range(2):
            for prompt, scores in engine.step(tokens).items():
                held[prompt].append(tokens[prompt])
                check(scores, held[prompt])
        if dice.random() < 0.6:
            engine.release(chosen)
            del held[chosen]


def test_drafts_among_a_few_sequences_copy_no_cache(monkeypatch):
    monkeypatch.setattr(cache, "SPARE_TOKENS", 64)
    engine = TorchEngine(decoder())
    prompts = [start(engine, random_ids(length)) for length in (5, 40, 41)]
    monkeypatch.setattr(cache.Layer, "hold", lambda *_: pytest.fail("A cache was laid out again."))
    for drafting in prompts * 2:
        engine.append(drafting, [2, 3, 4], 3)
        engine.rewind(drafting, 1)
        assert len(engine.step({prompt: 2 for prompt in prompts if prompt is not drafting})) == 2
        assert len(engine.step(dict.fromkeys(prompts, 2))) == 3


def test_a_long_sequence_does_not_pad_the_short_ones():
    engine = TorchEngine(decoder())
    start(engine, [2, 3])
    assert engine.footprint([3000, *[40] * 15, 50]) == 3000 + 16 * 50


@pytest.mark.parametrize("failing", ["append", "step", "join"])
def test_a_failure_leaves_the_other_sequences_sound(failing, monkeypatch):
    model = decoder()
    engine = TorchEngine(model)
    *victims, bystander = prompts = [start(engine, random_ids(length)) for length in (8, 9, 10, 11, 12)]
    engine.step(dict.fromkeys(prompts, 2))

    def run_out(*_, **__):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        if failing == "join":
            patch.setattr(cache, "_padded", run_out)
        else:
            patch.setattr(model.model.layers[1], "forward", run_out)
        if failing == "append":
            engine.append(victims[0], [2, 3], 1)
        else:
            engine.step(dict.fromkeys(victims, 2))
    for victim in victims:
        engine.release(victim)
    torch.testing.assert_close(engine.step({bystander: 3})[bystander], plain(model, [*bystander.ids, 2, 3]))
