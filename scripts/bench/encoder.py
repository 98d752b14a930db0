"""Encoders in process: our graph beside plain ONNX Runtime on the Hub's files, and how far each is from torch."""

import argparse
import functools
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download

from handlerkit import output
from handlerkit.common.engines.encoders import convert_encoder, graph_of
from handlerkit.common.engines.ort.graph import onnxruntime  # type: ignore[attr-defined]  # With its telemetry off.
from handlerkit.common.env import EncoderSettings
from handlerkit.common.machine import cpu_threads
from handlerkit.common.manifest import Model
from handlerkit.common.stack import Stack, load_stack

from .measure import interleave, scaled, table, tally
from .samples import PASSAGES, prose
from .squad import NEEDS_A_FILE, Question, read_questions

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
HUB_REPO, HUB_FILES = "Xenova/all-MiniLM-L6-v2", {"exact": "model.onnx", "int8": "model_quantized.onnx"}
HUB_BATCHES = (1, 4, 32)  # The Hub's files are timed at each, and the best counts.
# Each model's prefixes for a question and for a passage. All three pool by the mean.
MODELS = {
    MINILM: ("", ""),
    "sentence-transformers/all-MiniLM-L12-v2": ("", ""),
    "intfloat/e5-small-v2": ("query: ", "passage: "),
}
MOST_TOKENS, TEXTS, ROUNDS = 256, 32, 9

Rows = list[list[int]]
Encode = Callable[[Rows], np.ndarray]  # From token ids to unit vectors.


def run(args: argparse.Namespace) -> None:
    speed(args.size)
    if args.squad:
        questions = read_questions(args.squad)
        accuracy(questions[: scaled(len(questions), args.size)])
    else:
        accuracy([Question(text, text.split(".")[0], []) for text in PASSAGES], retrieves=False)
        output.result(f"Retrieval: {NEEDS_A_FILE}")


def speed(size: float) -> None:
    tokenize = functools.partial(_tokenize, _load(MINILM))
    chance = random.Random(0)
    short = tokenize([prose(1, seed)[: chance.randint(20, 60)] for seed in range(TEXTS)])
    passages = tokenize([prose(chance.randint(8, 22), seed) for seed in range(scaled(TEXTS, size))])
    works = {
        "One short text at a time": ([[row] for row in short], (1,)),
        "Short texts in a batch": ([short], HUB_BATCHES),
        "Passages in a batch": ([passages], HUB_BATCHES),
    }
    rows = []
    for precision in HUB_FILES:
        ours, session = _ours(MINILM, precision), _hub_session(precision)
        for name, (calls, batches) in works.items():
            sides = {"ours": ours} | {str(batch): functools.partial(_hub, session, batch) for batch in batches}
            rates = _texts_a_second(sides, calls, scaled(ROUNDS, size))
            rate = rates.pop("ours")
            batch, best = max(rates.items(), key=lambda each: each[1])
            rows.append((name, f"`{precision}`", f"{best:.1f}", batch, f"{rate:.1f}", f"{rate / best:.2f}x"))
    table(("Work", "Precision", "The Hub's file, texts a second", "At its best batch size", "Ours", "Ratio"), rows)


def accuracy(questions: list[Question], *, retrieves: bool = True) -> None:
    passages = list(dict.fromkeys(question.context for question in questions))
    right = np.array([passages.index(question.context) for question in questions])
    rows = []
    for model, (asking, telling) in MODELS.items():
        stack = _load(model)
        texts = [telling + text for text in passages] + [asking + question.text for question in questions]
        ids = _tokenize(stack, texts)
        reference = _on_torch(stack, ids)
        sides = {f"`{precision}`": _ours(model, precision) for precision in HUB_FILES}
        if model == MINILM:
            sides["The Hub's quantised file"] = functools.partial(_hub, _hub_session("int8"), 1)
        for name, encode in sides.items():
            vectors = encode(ids)
            found = (vectors[len(passages) :] @ vectors[: len(passages)].T).argmax(1)
            least = (vectors * reference).sum(1).min()
            rows.append((model, name, f"{least:.6f}", tally(found == right) if retrieves else ""))
    table(("Model", "Engine", "Least cosine to torch", f"The right one of {len(passages)} passages is first"), rows)


def _texts_a_second(sides: dict[str, Encode], calls: list[Rows], rounds: int) -> dict[str, float]:
    def make_calls(encode: Encode, work: list[Rows]) -> None:
        for rows in work:
            encode(rows)

    timings = interleave({name: functools.partial(make_calls, side) for name, side in sides.items()}, [calls] * rounds)
    return {name: sum(map(len, calls)) / timing.median for name, timing in timings.items()}


def _load(model: str) -> Stack:
    return load_stack(Model(base=model, auto_class="AutoModel", device_map="cpu"), Path(__file__).parent, {})


def _tokenize(stack: Stack, texts: list[str]) -> Rows:
    return stack.tokenizer(texts, truncation=True, max_length=MOST_TOKENS)["input_ids"]


@torch.inference_mode()
def _on_torch(stack: Stack, rows: Rows) -> np.ndarray:
    return _pool([stack.model(torch.tensor([row])).last_hidden_state[0].numpy() for row in rows])


def _ours(model: str, precision: Any) -> Encode:
    stack = _load(model)
    convert_encoder(stack, EncoderSettings(precision=precision))
    engine = graph_of(stack)
    assert engine, f"{model} stayed on torch."
    return lambda rows: _pool(engine.hidden_states(rows))


def _hub_session(precision: str) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cpu_threads()
    return onnxruntime.InferenceSession(hf_hub_download(HUB_REPO, f"onnx/{HUB_FILES[precision]}"), options)


def _hub(session: Any, batch_size: int, rows: Rows) -> np.ndarray:
    """Sorted by length, so that it pads as little as it can."""
    order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
    states = {}
    for start in range(0, len(rows), batch_size):
        batch = order[start : start + batch_size]
        ids = np.zeros((len(batch), len(rows[batch[-1]])), np.int64)  # 0 is the padding's id.
        for place, index in enumerate(batch):
            ids[place, : len(rows[index])] = rows[index]
        inputs = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)}
        for index, hidden in zip(batch, session.run(None, inputs)[0], strict=True):
            states[index] = hidden[: len(rows[index])]
    return _pool([states[index] for index in range(len(rows))])


def _pool(states: list[np.ndarray]) -> np.ndarray:
    means = np.stack([hidden.mean(0, dtype=np.float64) for hidden in states])
    return means / np.linalg.norm(means, axis=1, keepdims=True)
