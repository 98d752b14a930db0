from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

from common import machine
from common.engines.choice import start_decoder
from common.engines.eager.engine import TorchEngine
from common.engines.engine import Prompt
from common.engines.ort.decoder import DecoderEngine
from common.env import DecoderSettings
from support.engines import decoder, random_ids, written
from support.tiny import PROMPTS, TOKENIZER, jobs, reference_ids

pytestmark = pytest.mark.slow

SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA_3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.6, "logits_scaling": 2.0}
GRANITE_4 = GRANITE | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"}
GRANITE_4 |= {"shared_intermediate_size": 48, "mamba_n_heads": 4}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HANDLER_CACHE", str(tmp_path))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("Llama", {"tie_word_embeddings": True}),
        ("Llama", {"rope_parameters": LLAMA_3}),
        ("Llama", {"rope_parameters": SCALED | {"rope_type": "yarn"}, "attention_bias": True, "mlp_bias": True}),
        ("Mistral", {"sliding_window": 8}),
        ("Qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
        ("Qwen3", {}),
        ("Llama", {"num_key_value_heads": 4}),
        ("Llama", {"num_attention_heads": 3, "num_key_value_heads": 1, "hidden_size": 96}),
        ("Granite", GRANITE),
        ("GraniteMoeHybrid", GRANITE_4),
    ],
)
def test_exact_writes_what_transformers_does(family, config):
    model, prompts = decoder(family, **config), [*PROMPTS, [7], random_ids(600)]
    engine = DecoderEngine(model, "exact")
    assert written(engine, model, jobs(prompts)) == [reference_ids(model, ids) for ids in prompts]
    scores = engine.admit(Prompt(prompts[-1], 601))
    torch.testing.assert_close(scores, model(torch.tensor(prompts[-1:])).logits[0, -1], atol=2e-3, rtol=0)


@pytest.mark.parametrize("precision", ["exact", "int8"])
@pytest.mark.parametrize(("family", "config"), [("Qwen3", {}), ("Mistral", {"sliding_window": 8})])
def test_scores_have_the_same_bits_by_steps_by_chunks_and_after_a_rewind(precision, family, config):
    engine, ids = DecoderEngine(decoder(family, **config), precision), random_ids(300)
    stepped, chunked, neighbour = (Prompt(ids[:1], 400) for _ in range(3))
    for prompt in (stepped, chunked, neighbour):
        engine.open(prompt)
    engine.append(neighbour, random_ids(40, seed=1), 0)
    expected = [engine.step({neighbour: 5, stepped: token})[stepped] for token in ids]  # Around an idle slot.

    scores = []
    for size in (1, 2, 129, 13, 3, 152):
        engine.append(chunked, [9] * 5, 0)
        engine.rewind(chunked, 5)
        scores += engine.append(chunked, ids[len(scores) :][:size], size)
    assert engine.appends_exactly and torch.equal(torch.stack(scores), torch.stack(expected))


def test_a_sequence_may_fill_the_whole_context():
    model, ids = decoder(max_position_embeddings=64), random_ids(64)
    engine, prompt = DecoderEngine(model, "exact"), Prompt(ids[:63], 64)
    engine.admit(prompt)
    scores = engine.step({prompt: ids[63]})[prompt]
    torch.testing.assert_close(scores, model(torch.tensor([ids])).logits[0, -1], atol=2e-3, rtol=0)


def test_a_sequence_is_the_same_after_a_burst_has_left_it_at_the_back():
    engine = DecoderEngine(decoder(max_position_embeddings=131_072), "exact")
    prompts = []
    while engine.has_room():
        prompts.append(Prompt(random_ids(20, seed=len(prompts)), 131_072))
        engine.admit(prompts[-1])
    last = prompts.pop()
    expected = engine.append(last, [5], 1)[0]
    engine.rewind(last, 1)
    for prompt in prompts:
        engine.release(prompt)
    assert torch.equal(engine.step({last: 5})[last], expected)


@pytest.mark.model
def test_real_weights_write_torchs_tokens_and_int8_stays_near():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name).encode("A lighthouse keeper's day begins with")
    expected = reference_ids(model, ids)
    assert written(DecoderEngine(model, "exact"), model, jobs([ids])) == [expected]

    text = [*ids, *expected]
    exact = model(torch.tensor([text])).logits[0, -1].log_softmax(-1)
    rounded = DecoderEngine(model, "int8").admit(Prompt(text, 64)).log_softmax(-1)
    assert (exact.exp() * (exact - rounded)).sum() < 0.1  # The divergence, in nats.


def engine_for(model, **settings):
    stack = SimpleNamespace(
        model=model, tokenizer=TOKENIZER, switch=None, attached=[], plan=SimpleNamespace(adapters=[])
    )
    return type(start_decoder(stack, DecoderSettings(**settings)).engine)


def with_lora():
    return peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"]), decoder())


@pytest.mark.parametrize(
    ("build", "settings", "engine"),
    [
        (decoder, {}, DecoderEngine),
        (decoder, {"engine": "torch"}, TorchEngine),
        (lambda: decoder().bfloat16(), {}, TorchEngine),
        (lambda: decoder().bfloat16(), {"precision": "int8"}, DecoderEngine),
        (lambda: decoder("Gemma2"), {}, TorchEngine),
        (lambda: decoder(hidden_act="gelu"), {}, TorchEngine),
        (lambda: decoder(head_dim=8), {}, TorchEngine),
        (lambda: decoder(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}), {}, TorchEngine),
        (lambda: decoder("GraniteMoeHybrid", **GRANITE_4 | {"num_local_experts": 2}), {}, TorchEngine),
        (lambda: decoder("GraniteMoeHybrid", **GRANITE_4 | {"layer_types": ["mamba", "attention"]}), {}, TorchEngine),
        (lambda: decoder("GraniteMoeHybrid", **GRANITE_4 | {"position_embedding_type": "nope"}), {}, TorchEngine),
        (with_lora, {}, TorchEngine),
    ],
)
def test_which_engine_is_chosen(build, settings, engine):
    assert engine_for(build(), **settings) is engine


def test_a_conversion_that_would_not_fit_in_memory_is_left_to_torch(monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 1000)
    assert engine_for(decoder()) is TorchEngine
