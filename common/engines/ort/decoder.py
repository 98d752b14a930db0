"""The ONNX Runtime engine for Llama, Mistral, Qwen and Granite."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..engine import Prompt, Unsupported
from ..prefixes import BLOCK, Prefixes
from . import llama, lora
from .cache import load_graphs
from .graph import Session, require_memory, require_plain
from .slots import SLOTS, Slots


class DecoderEngine:
    """Raises `Unsupported` for a model that it cannot run. It keeps no reference to the torch model."""

    chunk_tokens = 2 * BLOCK

    def __init__(
        self, model: Any, precision: str, prefix_cache_tokens: int = 0, adapters: lora.Adapters | None = None
    ) -> None:
        llama.require_supported(model)
        if adapters is None:
            require_plain(model)
        if precision == "exact" and model.dtype != torch.float32:
            raise Unsupported(f"it is in {model.dtype}, and `exact` means float32.")
        require_memory(model.num_parameters(), 2 * lora.table_bytes(model))
        config = model.config
        tensors = 2 * config.num_hidden_layers
        self._slots = Slots(tensors, config.num_key_value_heads, llama.head_width(model), llama.positions(model))
        self._session = Session(*load_graphs(model, llama.build_graphs, quantized=precision == "int8"))
        self._embeddings = _compact_copy(model.get_input_embeddings().weight.detach())
        self._heads, self._adapters = llama.heads(model), adapters
        self._prefixes = Prefixes[np.ndarray](prefix_cache_tokens)
        self._resolved: dict[Prompt, Prompt] = {}  # Each prompt, with the adapters that it really runs with.
        self.appends_exactly = precision == "exact" or self._appends_as_it_steps()

    def has_room(self) -> bool:
        return len(self._resolved) < SLOTS

    def footprint(self, lengths: list[int]) -> int:
        return sum(length + -length % self._slots.page_tokens for length in lengths)

    def open(self, prompt: Prompt) -> int:
        names = self._adapters.resolve(prompt.adapters) if self._adapters else ()
        resolved = Prompt(prompt.ids, prompt.most_tokens, adapters=names, cache_scope=prompt.cache_scope)
        blocks = self._prefixes.find(resolved)
        self._slots.add(prompt)
        for index, block in enumerate(blocks):
            self._slots.part(prompt, slice(index * BLOCK, (index + 1) * BLOCK))[:] = block
        self._resolved[prompt], self._slots.length[prompt] = resolved, len(blocks) * BLOCK
        return len(blocks) * BLOCK

    def append(self, prompt: Prompt, ids: list[int], scored: int) -> torch.Tensor:
        start = self._slots.length[prompt]
        scores = self._run([prompt], np.array([ids]), max(scored, 1))  # The graph cannot score none.
        if start < len(prompt.ids):
            cached = start + len(ids)
            self._prefixes.keep(self._resolved[prompt], lambda tokens: self._slots.part(prompt, tokens).copy(), cached)
        return scores[:scored]

    def rewind(self, prompt: Prompt, count: int) -> None:
        self._slots.length[prompt] -= count

    def admit(self, prompt: Prompt) -> torch.Tensor:
        restored = self.open(prompt)
        try:
            for start in range(restored, len(prompt.ids), self.chunk_tokens):
                prompt.check()
                (scores,) = self.append(prompt, prompt.ids[start : start + self.chunk_tokens], 1)
        except BaseException:
            self.release(prompt)
            raise
        return scores

    def step(self, tokens: Mapping[Prompt, int]) -> dict[Prompt, torch.Tensor]:
        scores = self._run(list(tokens), np.array(list(tokens.values()))[:, None], 1)
        return dict(zip(tokens, scores, strict=True))

    def release(self, prompt: Prompt) -> None:
        del self._resolved[prompt]
        self._slots.remove(prompt)

    def _run(self, prompts: list[Prompt], ids: np.ndarray, scored: int) -> torch.Tensor:
        """Append a row of ids to each prompt, and return the scores after each row's last `scored`."""
        count = ids.shape[1]
        slots = np.array([self._slots.slot[prompt] for prompt in prompts])
        lengths = np.array([self._slots.length[prompt] for prompt in prompts])
        groups, *choice = self._group(prompts, count)
        embeddings = self._embeddings[torch.from_numpy(ids.ravel()[groups])].float().numpy()
        first = slots.min()
        layout = self._heads.lay_out(groups, slots - first, lengths, count, scored)
        cache = self._slots.array[:, first : slots.max() + 1]
        logits = self._session.run_in_place([embeddings, *layout, *choice], cache)
        for prompt in prompts:
            self._slots.length[prompt] += count
        return torch.from_numpy(logits)

    def _group(self, prompts: list[Prompt], count: int) -> tuple[np.ndarray, ...]:
        """The tokens by group and, if the graph has adapters, their choice of those."""
        if self._adapters is None:
            return (np.arange(len(prompts) * count)[None],)
        return self._adapters.arrange([self._resolved[prompt].adapters or () for prompt in prompts], count)

    def _appends_as_it_steps(self) -> bool:
        """Whether this CPU's kernels give the same bits either way. Any difference may tip one of int8's levels."""
        ids = list(range(7))
        whole, stepped = (Prompt(ids, len(ids), adapters=()) for _ in range(2))
        appended = self.admit(whole)
        self.open(stepped)
        for token in ids:
            scores = self.step({stepped: token})[stepped]
        self.release(whole)
        self.release(stepped)
        return torch.equal(appended, scores)


def _compact_copy(weight: torch.Tensor) -> torch.Tensor:
    """Most checkpoints are saved in 16 bits, which then hold the same numbers. A view would keep the file mapped."""
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(rows.to(dtype).to(rows.dtype), rows) for rows in weight.split(1024)):
            return weight.to(dtype, copy=True)
    return weight.clone()
