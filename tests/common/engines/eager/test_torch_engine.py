import logging

import pytest
import torch
import transformers

from common.engines.eager import engine as engine_module
from common.engines.eager.engine import TorchEngine
from support.engines import decoder, watch, written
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
