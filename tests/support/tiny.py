"""Real model classes with a few random weights."""

from types import SimpleNamespace

import torch
import transformers

from common.generate import Job
from common.request import GenerationRequest

TOKENIZER = SimpleNamespace(eos_token_id=1, pad_token_id=None)  # All that generation asks of one.
PROMPTS = [[5, 9, 3, 7, 7, 20], [11, 4], [8] * 19, [30, 2, 6]]


def llama(**changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.3, eos_token_id=1, **changes)
    return transformers.LlamaForCausalLM(config).eval()


def t5(seed=0, **changes):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 3}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, initializer_factor=3.0, **changes)
    return transformers.T5ForConditionalGeneration(config).eval()


def jobs(prompts=PROMPTS, **fields):
    return [Job(GenerationRequest(**{"max_new_tokens": 12, **fields}), list(prompt)) for prompt in prompts]


def reference_ids(model, prompt, **options):
    """What transformers' own greedy `generate` writes, without the end token."""
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **{"max_new_tokens": 12, **options})[0].tolist()
    return [token for token in output[1 if model.config.is_encoder_decoder else len(prompt) :] if token != 1]
