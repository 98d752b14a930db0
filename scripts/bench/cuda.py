"""Decoding with CUDA graphs against eager `generate`, on random bfloat16 weights at Llama-3-8B's shapes."""

import argparse
import importlib
import sys
import time
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from handlerkit import output

from .measure import ROOT, handler, interleave, table

LLAMA_3_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 256, 128, 5


def run(args: argparse.Namespace) -> None:
    if torch.cuda.is_available():
        compare(LLAMA_3_8B, "cuda")
    else:
        output.result("Skipped: it needs a CUDA GPU with 20 GB.")


def compare(shapes: dict[str, int], device: str) -> None:
    sys.path[:0] = [str(ROOT), str(handler("sinllama_mcq").folder)]
    graphs, requests = importlib.import_module("cuda_graphs"), importlib.import_module("common.request")
    with torch.device(device):  # With no end token, both sides write every token.
        config = transformers.LlamaConfig(**shapes, max_position_embeddings=8192, eos_token_id=None, pad_token_id=0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    started = time.perf_counter()
    decoder = graphs.GraphDecoder(model, SimpleNamespace(eos_token_id=None, pad_token_id=0))
    output.result(f"Capturing {len(decoder.buckets)} graphs took {time.perf_counter() - started:.1f} s.\n")

    def eager(ids: torch.Tensor) -> Any:
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS).tolist()

    def replayed(ids: torch.Tensor) -> Any:
        request = requests.GenerationRequest(max_new_tokens=NEW_TOKENS)
        return decoder.generate([graphs.Job(request, prompt) for prompt in ids.tolist()])

    rows = []
    for size in (1, 8):
        prompts = torch.randint(config.vocab_size, (size, PROMPT_TOKENS), device=device)
        slow, fast = (
            each.median for each in interleave({"eager": eager, "graphs": replayed}, [prompts] * ROUNDS).values()
        )
        rows.append((size, *(f"{size * NEW_TOKENS / each:,.0f}" for each in (slow, fast)), f"{slow / fast:.2f}x"))
    table(("Batch", "Eager, tokens/s", "Graphs, tokens/s", "Speed"), rows)
