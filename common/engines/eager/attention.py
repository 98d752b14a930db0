"""The engine's attention: transformers' `sdpa`, with grouped-query heads that copy no cache, and ragged batches."""

import functools
import inspect
import re
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "handlerkit_sdpa"
MOST_FOLDED = 256  # Tokens. With more, a mask for each query head is larger than a KV cache for each.
ASKS_FOR_SDPA = re.compile(r"""_attn_implementation (==|!=|in|not in) .*["']sdpa["']""")

_lock = threading.Lock()
_passes: Counter[int] = Counter()  # Under way, by the id of the model, which several threads may be running.


class OwnAttention:
    """Finds the parts of a model that use `sdpa`, except those whose code takes another path under another name."""

    def __init__(self, model: Any) -> None:
        AttentionInterface.register(NAME, attend)
        AttentionMaskInterface.register(NAME, sdpa_mask)
        configs, asking = {}, set()
        for module in model.modules():
            config = vars(module).get("config")
            if getattr(config, "_attn_implementation", None) in ("sdpa", NAME):
                configs[id(config)] = config
                if _asks_for_sdpa(type(module).__module__):
                    asking.add(id(config))
        self._model = id(model)
        self._configs: list[Any] = [config for key, config in configs.items() if key not in asking]

    @contextmanager
    def on(self) -> Iterator[None]:
        """Outside this, the model is as it was."""
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with _lock:
            _passes[self._model] += change
            for config in self._configs:  # The public setter would also overwrite every sub-config's choice.
                config._attn_implementation_internal = NAME if _passes[self._model] else "sdpa"


def attend(
    module: Any, query: torch.Tensor, key: Any, value: Any, attention_mask: torch.Tensor | None, **options: Any
) -> tuple[torch.Tensor, None]:
    """From a `RaggedLayer`, `key` and `value` are lists, and the mask is that of all their rows, padded on the left."""
    if options.get("is_causal") is None:
        options["is_causal"] = getattr(module, "is_causal", True)
    if not isinstance(key, list):
        return _grouped(query, key, value, attention_mask, options), None
    parts, start = [], 0
    for keys, values in zip(key, value, strict=True):
        rows = slice(start, start + len(keys))
        mask = attention_mask
        if mask is not None:
            mask = mask.expand(len(query), -1, -1, -1)[rows, :, :, -keys.shape[2] :].contiguous()
        parts.append(_grouped(query[rows], keys, values, mask, options))
        start = rows.stop
    return torch.cat(parts), None


def _grouped(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, options: dict[str, Any]
) -> torch.Tensor:
    """Under a mask, transformers copies the KV cache for each query head. Without one it passes `enable_gqa`, which
    only flash attention takes, so a T4 or float32 gets the kernel whose memory is quadratic."""
    rows, heads, tokens, depth = query.shape
    group = heads // key.shape[1]
    if group == 1 or not _can_fold(tokens, mask, options):
        return _sdpa(query, repeat_kv(key, group), repeat_kv(value, group), mask, options)

    # Query heads that share a KV head are passed as more tokens of one head.
    if mask is not None and mask.shape[2] > 1:
        mask = mask.repeat(1, 1, group, 1)
    folded = query.reshape(rows, -1, group * tokens, depth)
    mixed = _sdpa(folded, key, value, mask, options | {"is_causal": False})
    return mixed.unflatten(1, (group, tokens)).permute(0, 2, 3, 1, 4).reshape(rows, tokens, heads, -1).contiguous()


def _can_fold(tokens: int, mask: torch.Tensor | None, options: dict[str, Any]) -> bool:
    if options.get("position_bias") is not None:
        return False
    if mask is None:
        return tokens == 1
    return tokens <= MOST_FOLDED and mask.ndim == 4 and mask.shape[1] == 1


def _sdpa(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, options: dict[str, Any]
) -> torch.Tensor:
    no_module: Any = None  # So that transformers sees no groups of heads.
    return sdpa_attention_forward(no_module, query, key, value, mask, **options)[0]


@functools.cache
def _asks_for_sdpa(module_name: str) -> bool:
    """Only the source can tell. transformers reads it too, before it changes a model's attention."""
    try:
        return bool(ASKS_FOR_SDPA.search(inspect.getsource(sys.modules[module_name])))
    except (KeyError, OSError, TypeError):
        return True
