"""Llama decoding on a static cache, with each step replayed as a CUDA graph.

Eager decoding launches about a thousand small kernels a token, and a fast GPU waits for Python between them. A graph
needs fixed shapes and addresses, so shapes are rounded up to a few buckets, all of which are captured at start-up.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from common.errors import Fault
from common.generate import Completion, Job, Row, batches, end_ids, generate
from common.generation.token_rules import TokenRules

BATCH_SIZES = (1, 2, 4, 8)
LENGTHS = (256, 512, 1024, 2048, 4096, 8192)
CACHE_TOKENS = 8192  # The buckets share one cache of this size: 1 GiB for Llama-3-8B.

Step = Callable[[], torch.Tensor]


class Unsupported(Fault, NotImplementedError):
    kind = "unsupported"


class GraphDecoder:
    """Stands in for `common.generate.generate`. Raises `Unsupported` for a model that it cannot run.

    On a CPU the same steps run without being captured.
    """

    @torch.inference_mode()
    def __init__(self, model: Any, tokenizer: Any, capture: Callable[[Step], Step] | None = None) -> None:
        _require_supported(model)
        self.model = model
        self.tokenizer = tokenizer
        self.ends = end_ids(model, tokenizer)
        self.rules = TokenRules.of(model)
        config = model.config
        shape = (config.num_hidden_layers, 2, CACHE_TOKENS * config.num_key_value_heads * config.head_dim)
        storage = torch.zeros(shape, dtype=model.dtype, device=model.device)
        if capture is None and model.device.type == "cuda":
            capture = functools.partial(_capture, device=model.device, pool=torch.cuda.graph_pool_handle())
        shapes = [
            (size, length) for size, length in itertools.product(BATCH_SIZES, LENGTHS) if size * length <= CACHE_TOKENS
        ]
        self.buckets = {shape: Bucket(model, storage, *shape, capture) for shape in shapes}

    @torch.inference_mode()
    def generate(self, jobs: Sequence[Job]) -> list[Completion]:
        done: dict[int, Completion] = {}
        for group in batches([job.most_tokens for job in jobs], CACHE_TOKENS):
            while group:
                size, bucket = self._largest_fit([jobs[index] for index in group])
                taken, group = group[:size], group[size:]
                completions = self._run([jobs[index] for index in taken], bucket)
                done.update(zip(taken, completions, strict=True))
        return [done[index] for index in range(len(jobs))]

    def _largest_fit(self, jobs: list[Job]) -> tuple[int, "Bucket | None"]:
        """How many of the first jobs to take, and the smallest bucket for them."""
        for size in range(min(len(jobs), BATCH_SIZES[-1]), 0, -1):
            width = max(len(job.prompt_ids) for job in jobs[:size])
            needed = width + max(job.request.max_new_tokens for job in jobs[:size])
            fitting = [(rows, length) for rows, length in self.buckets if rows >= size and length >= needed]
            if fitting:
                return size, self.buckets[min(fitting)]
        return 1, None

    def _run(self, jobs: list[Job], bucket: "Bucket | None") -> list[Completion]:
        if bucket is None:
            return generate(self.model, self.tokenizer, jobs)
        rows = [Row(job, self.ends, job.prompt_ids, self.rules) for job in jobs]
        live = [row for row in rows if not row.out_of_time()]
        if live:
            _decode(live, bucket)
        return [row.completion() for row in rows]


def _decode(rows: list[Row], bucket: "Bucket") -> None:
    logits = bucket.read([row.job.prompt_ids for row in rows])
    while True:
        tokens = [0] * len(rows)  # A finished row keeps its place, and what it writes is not read.
        for index, row in enumerate(rows):
            if not row.finish_reason:
                tokens[index] = row.advance(logits[index])
        if all(row.finish_reason for row in rows):
            return
        logits = bucket.write(tokens)


class Bucket:
    """The fixed tensors of one shape. It is also the cache object that the attention layers update."""

    def __init__(self, model: Any, storage: torch.Tensor, size: int, length: int, capture: Any) -> None:
        self.model, config = model, model.config
        shape = (size, config.num_key_value_heads, length, config.head_dim)
        self.cache = storage[..., : size * length * config.num_key_value_heads * config.head_dim].unflatten(-1, shape)
        self.slots = torch.arange(length, device=model.device)
        self.tokens = torch.zeros((size, 1), dtype=torch.long, device=model.device)
        self.padding = torch.zeros_like(self.tokens)  # How many slots of each row hold left padding.
        self.slot = torch.zeros(1, dtype=torch.long, device=model.device)  # Where the next token goes.
        self.step: Step = capture(self._step) if capture else self._step

    def read(self, prompts: list[list[int]]) -> torch.Tensor:
        """Run the prompts eagerly, since their lengths vary, and move their keys and values into the cache."""
        count, width = len(prompts), max(map(len, prompts))
        self.padding.zero_()
        self.padding[:count, 0] = torch.tensor([width - len(ids) for ids in prompts])
        positions = self.slots[:width] - self.padding[:count]
        output = self.model(
            input_ids=torch.tensor([[0] * (width - len(ids)) + ids for ids in prompts], device=self.model.device),
            attention_mask=(positions >= 0).long(),
            position_ids=positions.clamp(min=0),
            use_cache=True,
            logits_to_keep=1,
        )
        self.cache.zero_()  # Masking does not hide an infinity that an earlier request left.
        for cached, layer in zip(self.cache, output.past_key_values.layers, strict=True):
            cached[0, :count, :, :width] = layer.keys
            cached[1, :count, :, :width] = layer.values
        self.slot.fill_(width)
        return output.logits[:, -1].float()

    def write(self, tokens: list[int]) -> torch.Tensor:
        """Append a token to each row, and return the scores of the next."""
        self.tokens[: len(tokens), 0] = torch.tensor(tokens)
        logits = self.step()
        self.slot += 1
        return logits

    def update(self, key: torch.Tensor, value: torch.Tensor, layer: int, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self.cache[layer]
        return keys.index_copy_(2, self.slot, key), values.index_copy_(2, self.slot, value)

    def _step(self) -> torch.Tensor:
        """Everything that varies is read from a tensor, since a graph fixes whatever Python computed."""
        hidden = (self.slots < self.padding) | (self.slots > self.slot)
        mask = hidden[:, None, None].to(self.model.dtype) * torch.finfo(self.model.dtype).min
        output = self.model(
            input_ids=self.tokens, attention_mask=mask, position_ids=self.slot - self.padding, past_key_values=self
        )
        return output.logits[:, -1].float()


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


def _require_supported(model: Any) -> None:
    config = model.config
    fix = "Unset CUDA_GRAPHS."
    if config.model_type != "llama":
        raise Unsupported(f"its type is {config.model_type}, not llama.", fix)
    rope = config.rope_parameters["rope_type"]
    if rope in ("dynamic", "longrope"):
        raise Unsupported(f"its {rope} RoPE changes with the length.", fix)
    if getattr(model, "is_quantized", False):
        raise Unsupported("it is quantised.", fix)
    if len({tensor.device for tensor in model.parameters()}) > 1:
        raise Unsupported("it is spread over several devices.", fix)
