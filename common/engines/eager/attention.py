"""Grouped-query attention for a decode step of a padded batch."""

from typing import Any

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def share_cached_heads() -> None:
    """Under a mask, transformers copies the whole KV cache for each query head, at every step.

    This replaces `sdpa` for the whole process, since models choose their masks by name. The results are the same.
    """
    AttentionInterface.register("sdpa", _attend)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *args: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    rows, heads, tokens, depth = query.shape
    cached_heads = key.shape[1]
    has_one_mask = attention_mask is not None and attention_mask.ndim == 4 and attention_mask.shape[1] == 1
    heads_see_alike = has_one_mask and options.get("position_bias") is None
    if tokens > 1 or heads == cached_heads or not heads_see_alike:
        return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **options)

    # Query heads that share a KV head are passed as tokens of one head. Without the module, no KV is repeated.
    as_tokens = query.reshape(rows, cached_heads, -1, depth)
    no_module: Any = None
    mixed, _ = sdpa_attention_forward(no_module, as_tokens, key, value, attention_mask, *args, **options)
    return mixed.transpose(1, 2).reshape(rows, 1, heads, -1), None
