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
from .batch import split_rows
from .past import Layer, Past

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
            storage.append(Layer(_zeros_like(layer.keys, cache_tokens), _zeros_like(layer.values, cache_tokens)))
        self.buckets = [
            Bucket(model, storage, sample.position, size, length, capture)
            for size, length in itertools.product(BATCH_SIZES, LENGTHS)
            if size * length <= cache_tokens
        ]

    def join(self, pasts: list[Past]) -> "Bucket | None":
        """Load them into the smallest bucket that fits. None if no bucket does."""
        width = max(past.length for past in pasts)
        for bucket in self.buckets:
            if bucket.size >= len(pasts) and bucket.length > width:
                bucket.load(pasts, width)
                return bucket
        return None


class Bucket:
    """The fixed tensors of one shape. It is also the cache object that the attention layers update."""

    def __init__(
        self, model: Any, storage: list[Layer], position: torch.Tensor, size: int, length: int, capture: Capture | None
    ) -> None:
        self.model, self.size, self.length = model, size, length
        self.layers = [Layer(_view(each.keys, size, length), _view(each.values, size, length)) for each in storage]
        self.slots = torch.arange(length, device=model.device)
        self.tokens = self.slots.new_zeros((size, 1))
        self.padding = self.slots.new_zeros((size, 1))  # How many slots of each row hold left padding.
        self.positions = position.new_zeros((*position.shape[:-2], size, 1))
        self.slot = self.slots.new_zeros(1)  # Where the next token goes.
        self.lengths: list[int] = []
        self.steps_left = 0
        self.replay = capture(self._step) if capture else self._step

    def load(self, pasts: list[Past], width: int) -> None:
        self.lengths = [past.length for past in pasts]
        self.steps_left = self.length - width
        self.slot.fill_(width)
        self.padding.zero_()
        self.padding[: len(pasts), 0] = torch.tensor([width - length for length in self.lengths])
        self.positions.zero_()
        self.positions[..., : len(pasts), :] = torch.cat([past.position for past in pasts], dim=-2)
        for number, layer in enumerate(self.layers):
            layer.keys.zero_()  # Masking does not hide an infinity that an earlier request left.
            layer.values.zero_()
            for row, past in enumerate(pasts):
                layer.keys[row, :, width - past.length : width] = past.layers[number].keys[0]
                layer.values[row, :, width - past.length : width] = past.layers[number].values[0]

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
        rows, written = slice(len(self.lengths)), slice(self.length - self.steps_left)
        layers = [layer.part(rows, written).copy() for layer in self.layers]
        return split_rows(layers, self.lengths, self.positions.clone())

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, number: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        layer = self.layers[number]
        return layer.keys.index_copy_(2, self.slot, keys), layer.values.index_copy_(2, self.slot, values)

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
    if not sample.is_whole:
        raise Unsupported("it has sliding windows or an encoder.")
    if getattr(model, "is_quantized", False):
        raise Unsupported("it is quantised.")
    if len({tensor.device for tensor in model.parameters()}) > 1:
        raise Unsupported("it is spread over several devices.")
