"""The scores of every token of a prompt that must be read whole."""

from collections.abc import Iterator
from typing import Any

import torch

from ..engine import MOST_SCORED, Unsupported
from .solo import Solo


def prompt_scores(solo: Solo) -> Iterator[torch.Tensor]:
    """One pass keeps what goes into the LM head, which then gets it a part at a time.

    Each part goes in during a pass of one token, since many models scale or cap what comes out of the head.
    """
    model, head = solo.model, solo.model.get_output_embeddings()
    if head is None or model.config.is_encoder_decoder:
        raise Unsupported("Its LM head does not score the prompt.")
    kept = []

    def keep(_head: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        kept.append(inputs[0])
        return inputs[0][:, -1:]

    if "logits_to_keep" in solo.state:
        solo.state["logits_to_keep"] = 0  # All of them.
    with head.register_forward_pre_hook(keep):
        solo.prefill()
    if len(kept) != 1 or kept[0].shape[:2] != solo.ids.shape:
        raise Unsupported("Its LM head does not get one row for each token.")
    for part in kept[0].split(MOST_SCORED, dim=1):
        yield from _through_head(model, head, part, solo.ids[:, -1:])


def _through_head(model: Any, head: Any, hidden: torch.Tensor, any_token: torch.Tensor) -> torch.Tensor:
    with head.register_forward_pre_hook(lambda *_: hidden):
        return model(input_ids=any_token, use_cache=False, return_dict=True).logits[0].float()
