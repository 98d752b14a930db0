"""Decoding on a static cache, with each step replayed as a CUDA graph.

Eager decoding launches about a thousand small kernels a token, and a fast GPU waits for Python between them. A graph
needs fixed shapes and addresses, so shapes are rounded up to a few buckets, all of which are captured at start-up.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from ..engine import Unsupported
from .cache import KV, Layer
from .past import Past

BATCH_SIZES = (1, 2, 4, 8, 16, 32)
LENGTHS = (256, 512, 1024, 2048, 4096, 8192)

Step = Callable[[], torch.Tensor]
Capture = Callable[[Step], Step]


class Graphs:
    """`sample` shows the cache's shape. The buckets share one cache. On a CPU, their steps run without a capture."""

    def __init__(self, model: Any, sample: Past, cache_tokens: int, capture: Capture | None = None) -> None:
        _require_supported(model, sample)
        if capture is None and model.device.type == "cuda":
            capture = functools.partial(_capture, device=model.device, pool=torch.cuda.graph_pool_handle())
        storage = []
        for layer in sample.layers:
            storage.append((_zeros_like(layer.keys, cache_tokens), _zeros_like(layer.values, cache_tokens)))
        self.buckets = [
            Bucket(model, storage, sample.positions, size, length, capture)
            for size, length in itertools.product(BATCH_SIZES, LENGTHS)
            if size * length <= cache_tokens
        ]

    def smallest(self, rows: int, width: int) -> "Bucket | None":
        """The bucket for a step of that many sequences, of which the longest has `width` tokens."""
        return next((bucket for bucket in self.buckets if bucket.size >= rows and bucket.length > width), None)


class Bucket:
    """The fixed tensors of one shape. It is also the cache object that the attention layers update."""

    def __init__(
        self, model: Any, storage: list[KV], position: torch.Tensor, size: int, length: int, capture: Capture | None
    ) -> None:
        self.model, self.size, self.length = model, size, length
        self.layers = [(_view(keys, size, length), _view(values, size, length)) for keys, values in storage]
        self.slots = torch.arange(length, device=model.device)
        self.tokens = self.slots.new_zeros((size, 1))
        self.padding = self.slots.new_zeros((size, 1))  # How many slots of each row hold left padding.
        self.positions = position.new_zeros((*position.shape[:-2], size, 1))
        self.slot = self.slots.new_zeros(1)  # Where the next token goes.
        self.lengths: list[int] = []
        self.steps_left = 0
        self.replay = capture(self._step) if capture else self._step

    def load(self, pasts: list[Past]) -> None:
        self.lengths = [past.lengths[0] for past in pasts]
        width = max(self.lengths)
        self.steps_left = self.length - width
        self.slot.fill_(width)
        self.padding.zero_()
        self.padding[: len(pasts), 0] = torch.tensor([width - length for length in self.lengths])
        self.positions.zero_()
        self.positions[..., : len(pasts), :] = torch.cat([past.positions for past in pasts], dim=-2)
        for number, (keys, values) in enumerate(self.layers):
            keys.zero_()  # Masking does not hide an infinity that an earlier request left.
            values.zero_()
            for row, (past, length) in enumerate(zip(pasts, self.lengths, strict=True)):
                keys[row, :, width - length : width] = past.layers[number].keys[0]
                values[row, :, width - length : width] = past.layers[number].values[0]

    def step(self, tokens: list[int]) -> torch.Tensor:
        self.tokens[: len(tokens), 0] = torch.tensor(tokens)
        logits = self.replay()
        self.slot += 1
        self.positions[..., : len(tokens), :] += 1
        self.lengths = [length + 1 for length in self.lengths]
        self.steps_left -= 1
        return logits[: len(tokens)]

    def split(self) -> list[Past]:
        """Returns copies, since the next bucket reuses this one's memory."""
        rows, width = len(self.lengths), max(self.lengths)
        layers = []
        for keys, values in self.layers:
            written = keys[:rows, :, :width].clone(), values[:rows, :, :width].clone()
            layers.append(Layer(None).hold(written, width))
        return Past(layers, self.lengths, self.positions.clone()).split()

    def update(self, keys: torch.Tensor, values: torch.Tensor, number: int, *_: Any, **__: Any) -> KV:
        all_keys, all_values = self.layers[number]
        return all_keys.index_copy_(2, self.slot, keys), all_values.index_copy_(2, self.slot, values)

    def _step(self) -> torch.Tensor:
        """Everything that varies is read from a tensor, since a graph fixes whatever Python computed."""
        hidden = (self.slots < self.padding) | (self.slots > self.slot)
        mask = hidden[:, None, None].to(self.model.dtype) * torch.finfo(self.model.dtype).min
        inputs = {"input_ids": self.tokens, "position_ids": self.positions, "attention_mask": mask}
        return self.model(**inputs, past_key_values=self, use_cache=True).logits[:, -1].float()


def _zeros_like(cached: torch.Tensor, tokens: int) -> torch.Tensor:
    _, heads, _, depth = cached.shape
    return cached.new_zeros(1, heads, tokens, depth)


def _view(storage: torch.Tensor, size: int, length: int) -> torch.Tensor:
    _, heads, _, depth = storage.shape
    return storage.flatten()[: size * heads * length * depth].view(size, heads, length, depth)


def _capture(step: Step, device: torch.device, pool: Any) -> Step:
    with torch.cuda.device(device):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # Libraries set themselves up on first use, which cannot be captured.
            for _ in range(2):
                step()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            logits = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return logits

    return replay


def _require_supported(model: Any, sample: Past) -> None:
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):
        raise Unsupported(f"its {rope['rope_type']} RoPE changes with the length.")
    if sample.encoded or any(layer.window for layer in sample.layers):
        raise Unsupported("it has sliding windows or an encoder.")
    if getattr(model, "is_quantized", False):
        raise Unsupported("it is quantised.")
    if len({tensor.device for tensor in model.parameters()}) > 1:
        raise Unsupported("it is spread over several devices.")
