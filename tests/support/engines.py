"""Tiny decoders of each family, and schedulers over them."""

from types import SimpleNamespace

import torch
import transformers

from common.engines.scheduler import Scheduler
from common.engines.token_rules import TokenRules

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


def decoder(family="Llama", seed=0, **changes):
    torch.manual_seed(seed)
    kind = getattr(transformers, f"{family}ForCausalLM")
    tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 1}
    settings = SIZES | HEADS | tokens | {"initializer_range": 0.3, "max_position_embeddings": 1024}
    model = kind(kind.config_class(**settings | changes)).eval()
    for name, tensor in model.named_parameters():
        if "bias" in name or "norm" in name:  # They start as 0 and 1, which would hide one that is left out.
            tensor.data += 0.2 * torch.randn_like(tensor)
    return model


def scheduler_of(engine, model, max_batch_tokens=4096):
    return Scheduler(engine, {1}, TokenRules.of(model), max_batch_tokens)


def written(engine, model, jobs):
    return [each.ids for each in scheduler_of(engine, model).generate(jobs)]


def random_ids(count, seed=0):
    return torch.randint(2, 64, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def watch(engine):
    """Record how many prompts each of its steps takes."""
    seen, step = SimpleNamespace(sizes=[]), engine.step

    def counted(tokens):
        seen.sizes.append(len(tokens))
        return step(tokens)

    engine.step = counted
    return seen
