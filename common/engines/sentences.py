"""Runs a `SentenceTransformer` in two steps, so that a text is tokenised once and on its own request's thread.

The tokenizer is never asked to cut or pad. Those options are state that all threads would share.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

TOKENIZER_OPTIONS = ("chat_template", "common", "text")  # Where in `processing_kwargs` they may be saved.
AS_IT_IS = {key: {"truncation": False, "padding": False, "max_length": None} for key in TOKENIZER_OPTIONS}
AS_IT_IS["text"]["verbose"] = False
PROBE = " Caf\u00e9s, BEES and 12 \u8702.\n"
POOLS = {"mean": lambda states: states.mean(axis=0), "cls": lambda states: states[0]}

Features = dict[str, Any]  # Of one text. Each list in it has an entry for each token.


@dataclass(frozen=True)
class Prompt:
    """What a `prompt_name` selects."""

    prefix: str
    task: str | None  # Picks a Router's route and a saved length, and a chat template may read it.
    limit: int  # In tokens, with the prefix and any template.


class Modules:
    """Through the library's own preprocessing and modules, whatever those are."""

    def __init__(self, model: Any) -> None:
        self._model = model.eval()

    def tokenize(self, text: str, prompt: Prompt) -> Features:
        found = self._model.preprocess([text], prompt=prompt.prefix, task=prompt.task, processing_kwargs=AS_IT_IS)
        return {name: value[0].tolist() if torch.is_tensor(value) else value for name, value in found.items()}

    @torch.inference_mode()
    def embed(self, texts: list[Features], prompt: Prompt) -> np.ndarray:
        by_token = {name: [text[name] for text in texts] for name, first in texts[0].items() if isinstance(first, list)}
        padded = self._model.tokenizer.pad(by_token, padding_side="right", return_tensors="pt", verbose=False)
        features = {**texts[0], **padded.to(self._model.device)}
        vectors = self._model(features, task=prompt.task)["sentence_embedding"]
        return vectors[:, : self._model.truncate_dim].float().cpu().numpy()

    def frame(self, prompt: Prompt) -> tuple[int, int]:
        """How many tokens stand before and after any text, which a cut must keep."""
        one, other = (self.tokenize(text, prompt)["input_ids"] for text in ("a", "Hello."))
        before, after = _shared_start(one, other), _shared_start(one[::-1], other[::-1])
        if not self._model[0].processing_kwargs.get("chat_template", {}).get("restore_suffix", True):
            after = 0
        return before, after


class PooledGraph(Modules):
    """The usual model, from the tokenizer straight to ONNX Runtime and NumPy.

    On a short text, the library's Python costs a third as much as the graph, and torch's helpers spin on its cores.
    """

    def __init__(self, model: Any, graph: Any) -> None:
        super().__init__(model)
        self._graph, self._tokenizer = graph, model.tokenizer.backend_tokenizer
        self._pool, self._normalizes = POOLS[model[1].pooling_mode], len(model) > 2

    def tokenize(self, text: str, prompt: Prompt) -> Features:
        if self._tokenizer.truncation or self._tokenizer.padding:  # Left on by a handler's own call. This ends it.
            return super().tokenize(text, prompt)
        [encoding] = self._tokenizer.encode_batch_fast([prompt.prefix + text])  # Unlike `encode`, it frees the GIL.
        return {"input_ids": encoding.ids}

    def embed(self, texts: list[Features], prompt: Prompt) -> np.ndarray:
        states = self._graph.hidden_states([text["input_ids"] for text in texts])
        vectors = np.stack([self._pool(each) for each in states])
        if self._normalizes:
            vectors = normalized(vectors)
        return vectors[:, : self._model.truncate_dim]


def fastest(model: Any, graph: Any, prompts: set[Prompt]) -> Modules:
    """`graph` is None on torch. A saved option that `PooledGraph` would miss shows in a sample."""
    modules = Modules(model)
    if graph is None or not _only_pools(model):
        return modules
    pooled = PooledGraph(model, graph)
    for prompt in prompts:
        expected, found = modules.tokenize(PROBE, prompt), pooled.tokenize(PROBE, prompt)
        if found["input_ids"] != expected["input_ids"]:
            return modules
        if not np.allclose(pooled.embed([found], prompt), modules.embed([expected], prompt), atol=1e-5):
            return modules
    return pooled


def normalized(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


def _only_pools(model: Any) -> bool:
    transformer, *later = model
    if not transformer.tokenizer.is_fast or [type(each) for each in later] not in ([Pooling], [Pooling, Normalize]):
        return False
    return later[0].pooling_mode in POOLS


def _shared_start(one: list[int], other: list[int]) -> int:
    differences = (index for index, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs)
    return next(differences, 0)
