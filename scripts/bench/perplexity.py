"""What int8 costs SmolLM2-135M-Instruct, on the first 128 tokens of each of 64 passages."""

import argparse
import math

import torch
import transformers

from handlerkit import output
from handlerkit.common.engines.engine import Prompt
from handlerkit.common.engines.ort.decoder import DecoderEngine

from .measure import table
from .samples import SMOLLM
from .squad import NEEDS_A_FILE, read_questions

PASSAGES, TOKENS, BATCH = 64, 128, 8


@torch.inference_mode()
def run(args: argparse.Namespace) -> None:
    if not args.squad:
        output.result(NEEDS_A_FILE)
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    contexts = dict.fromkeys(question.context for question in read_questions(args.squad))
    passages = [ids[:TOKENS] for ids in map(tokenizer.encode, contexts) if len(ids) >= TOKENS][:PASSAGES]
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    engines = {f"`{each}`": DecoderEngine(model, each) for each in ("exact", "int8")}

    losses = dict.fromkeys(["torch, float32", *engines], 0.0)
    agreed = dict.fromkeys(losses, 0)
    for ids in torch.tensor(passages).split(BATCH):
        reference = model(ids).logits[:, :-1]
        scores = [reference, *(_scores(engine, ids) for engine in engines.values())]
        for name, logits in zip(losses, scores, strict=True):
            losses[name] -= float(logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).sum())
            agreed[name] += int((logits.argmax(-1) == reference.argmax(-1)).sum())

    count = len(passages) * (TOKENS - 1)
    perplexities = {name: math.exp(loss / count) for name, loss in losses.items()}
    base = perplexities["torch, float32"]
    rows = [
        (name, f"{value:.3f}", f"{value / base - 1:+.2%}", f"{agreed[name] / count:.1%}")
        for name, value in perplexities.items()
    ]
    table(("Engine", "Perplexity", "Change", "Same top token"), rows)


def _scores(engine: DecoderEngine, ids: torch.Tensor) -> torch.Tensor:
    """Token by token, as when it writes."""
    prompts = [Prompt([first], TOKENS) for first in ids[:, 0].tolist()]
    steps = [torch.stack([engine.admit(prompt) for prompt in prompts])]
    for tokens in ids[:, 1:-1].T.tolist():
        scores = engine.step(dict(zip(prompts, tokens, strict=True)))
        steps.append(torch.stack([scores[prompt] for prompt in prompts]))
    for prompt in prompts:
        engine.release(prompt)
    return torch.stack(steps, dim=1)
