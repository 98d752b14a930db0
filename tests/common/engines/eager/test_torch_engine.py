import logging

import pytest
import torch
import transformers

from common.engines.eager import engine as engine_module
from common.engines.eager.engine import TorchEngine
from common.errors import Refusal
from support.engines import decoder, random_ids, scheduler_of, watch, written
from support.tiny import PROMPTS, jobs, reference_ids, t5

pytestmark = pytest.mark.slow

SEQ2SEQ = {"vocab_size": 64, "d_model": 32, "decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1}


def other(name, **sizes):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**sizes)).eval()


JOINED = {
    "llama": decoder,
    "qwen3": lambda: decoder("Qwen3"),
    "gemma2": lambda: decoder("Gemma2", sliding_window=4),
    "mixtral": lambda: decoder("Mixtral", num_local_experts=2),
    "gpt2": lambda: other("GPT2LMHeadModel", vocab_size=64, n_embd=32, n_layer=1, n_head=2, eos_token_id=1),
    "t5": t5,
    "umt5": lambda: other("UMT5ForConditionalGeneration", **SEQ2SEQ, d_kv=8, d_ff=32, num_layers=2, num_heads=2),
}
ALONE = {
    "mamba": lambda: other("MambaForCausalLM", vocab_size=64, hidden_size=16, num_hidden_layers=1, eos_token_id=1),
    "bart": lambda: other(
        "BartForConditionalGeneration", **SEQ2SEQ, encoder_layers=1, decoder_layers=1, forced_eos_token_id=None
    ),
}


def run(model):
    """Jobs that leave at different steps, one of them after its batch has used up its spare room."""
    model.generation_config.suppress_tokens = [1]
    engine, batch = TorchEngine(model), jobs(repetition_penalty=1.5)
    steps, expected = watch(engine), []
    for job, count in zip(batch, (3, 75, 9, 6), strict=True):
        job.request.max_new_tokens = count
        expected.append(reference_ids(model, job.prompt_ids, max_new_tokens=count, repetition_penalty=1.5))
    assert written(engine, model, batch) == expected
    return max(steps.sizes)


@pytest.mark.parametrize("name", JOINED)
def test_jobs_are_decoded_together_and_write_what_transformers_does(name, device):
    assert run(JOINED[name]().to(device)) == len(PROMPTS)


@pytest.mark.parametrize("name", ALONE)
def test_a_cache_that_cannot_be_joined_runs_one_job_at_a_time_with_a_log_line(name, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("handlerkit"), "propagate", True)
    engine_module._log_once.cache_clear()
    with caplog.at_level(logging.INFO, "handlerkit"):
        assert run(ALONE[name]()) == 1
    assert caplog.text.count("writes one job at a time") == 1


SCORED = {
    "gemma2": lambda: decoder("Gemma2", sliding_window=4, final_logit_softcapping=2.0),
    "mamba": ALONE["mamba"],
    "lfm2": lambda: decoder("Lfm2", layer_types=["conv", "full_attention"]),
    "bloom": lambda: other("BloomForCausalLM", vocab_size=64, hidden_size=16, n_layer=1, n_head=2, eos_token_id=1),
}


@pytest.mark.parametrize("name", SCORED)
@pytest.mark.parametrize("media", [None, dict], ids=["text", "read-whole"])
def test_a_prompt_has_the_logprobs_of_a_plain_pass(name, media):
    model, ids = SCORED[name](), random_ids(140)
    (job,) = jobs([ids], max_new_tokens=2)
    job.prompt_logprobs, job.media = 0, media
    (done,) = scheduler_of(TorchEngine(model), model).generate([job])
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(139), ids[1:]]
    assert [choice.logprob for choice in done.prompt_choices] == pytest.approx(expected.tolist(), abs=1e-4)
    assert done.ids == reference_ids(model, ids, max_new_tokens=2)


def test_an_encoder_decoder_refuses_to_score_its_prompt():
    model, (job,) = t5(), jobs(PROMPTS[:1])
    job.prompt_logprobs = 0
    with pytest.raises(Refusal, match="log-probabilities"):
        written(TorchEngine(model), model, [job])
