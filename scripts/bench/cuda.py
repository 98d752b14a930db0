"""The torch engine, eager and with CUDA graphs, on random bfloat16 weights at Llama-3-8B's shapes."""

import argparse
import functools
import time
from typing import Any

import torch
import transformers

from handlerkit import output
from handlerkit.common.engines.eager.engine import TorchEngine
from handlerkit.common.engines.scheduler import Scheduler
from handlerkit.common.engines.token_rules import TokenRules
from handlerkit.common.generate import Job
from handlerkit.common.request import GenerationRequest

from .measure import interleave, table

LLAMA_3_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
PROMPT_TOKENS, NEW_TOKENS, ROUNDS, MAX_BATCH_TOKENS = 256, 128, 3, 16_384


def run(args: argparse.Namespace) -> None:
    if torch.cuda.is_available():
        compare(LLAMA_3_8B, "cuda")
    else:
        output.result("Skipped: it needs a CUDA GPU with 24 GB.")


def compare(shapes: dict[str, int], device: str) -> None:
    with torch.device(device):  # With no end token, every side writes every token.
        config = transformers.LlamaConfig(**shapes, max_position_embeddings=8192, eos_token_id=None, pad_token_id=0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with_graphs = TorchEngine(model)
    started = time.perf_counter()
    with_graphs.capture_graphs(MAX_BATCH_TOKENS)
    output.result(f"Capturing the graphs took {time.perf_counter() - started:.1f} s.\n")

    def plain(ids: torch.Tensor) -> Any:
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS).tolist()

    def scheduled(engine: TorchEngine, ids: torch.Tensor) -> Any:
        jobs = [Job(GenerationRequest(max_new_tokens=NEW_TOKENS), prompt) for prompt in ids.tolist()]
        return Scheduler(engine, (), TokenRules(), MAX_BATCH_TOKENS).drain(jobs)

    sides: dict[str, Any] = {
        "Plain transformers, as one batch": plain,
        "Eager": functools.partial(scheduled, TorchEngine(model)),
        "Graphs": functools.partial(scheduled, with_graphs),
    }
    rows = []
    for clients in (1, 32):
        prompts = torch.randint(config.vocab_size, (clients, PROMPT_TOKENS), device=device)
        timings = interleave(sides, [prompts] * ROUNDS).values()
        rows.append((clients, *(f"{clients * NEW_TOKENS / each.median:,.0f}" for each in timings)))
    table(("Clients, tokens a second", *sides), rows)
