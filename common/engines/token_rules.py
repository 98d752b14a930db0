"""The token settings in a checkpoint's generation_config.json. Sampling settings come from the request instead."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import Fault
from ..generation.sampling import ban
from ..vocab import id_list

log = logging.getLogger("handlerkit")

# `Sequence` applies these, so that they hold on every engine.
RULE_KEYS = ("forced_bos_token_id", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids")
# transformers reads these itself, to start and pad a sequence and to build Whisper's prompt.
TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
WHISPER_KEYS = (
    "alignment_heads",
    "forced_decoder_ids",
    "is_multilingual",
    "lang_to_id",
    "language",
    "max_initial_timestamp_index",
    "no_timestamps_token_id",
    "prev_sot_token_id",
    "task",
    "task_to_id",
)
BOOKKEEPING_KEYS = (
    "transformers_version",
    "_from_model_config",
    "use_cache",
    "output_attentions",
    "output_hidden_states",
)


@dataclass(frozen=True)
class TokenRules:
    start: tuple[int, ...] = ()  # What an encoder-decoder's decoder reads first.
    forced_first: int | None = None  # What it must write first, such as mBART's language.
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()  # Only for the first token that the model is free to choose.
    bad_words: tuple[list[int], ...] = ()  # Sequences of tokens. The last may not follow the others.

    @classmethod
    def of(cls, model: Any) -> "TokenRules":
        config = model.generation_config
        ignored = set(config.to_diff_dict()) - {*RULE_KEYS, *TOKEN_KEYS, *WHISPER_KEYS, *BOOKKEEPING_KEYS}
        _log_once(tuple(sorted(ignored)))

        ends = id_list(config.eos_token_id)
        bad_tokens = [word[0] for word in config.bad_words_ids or [] if len(word) == 1 and word[0] not in ends]
        bad_words = tuple(list(word) for word in config.bad_words_ids or [] if len(word) > 1)
        suppressed = (*id_list(config.suppress_tokens), *bad_tokens)
        suppressed_first = tuple(id_list(config.begin_suppress_tokens))
        if not model.config.is_encoder_decoder:
            return cls((), None, suppressed, suppressed_first, bad_words)

        starts = id_list(config.decoder_start_token_id) or id_list(config.bos_token_id)
        if not starts:
            raise Fault(
                "The model does not say which token its decoder starts from.",
                "Set decoder_start_token_id in generation_config.json.",
                kind="no-start-token",
            )
        return cls((starts[0],), config.forced_bos_token_id, suppressed, suppressed_first, bad_words)

    def apply(self, scores: torch.Tensor, history: list[int], written: int) -> None:
        """Mask the next token's scores in place. The last `written` of `history` are the reply so far."""
        first_free = 0 if self.forced_first is None else 1
        if written < first_free:
            scores.fill_(-torch.inf)
            scores[self.forced_first] = 0
            return
        ban(scores, self.suppressed)
        ban(scores, [word[-1] for word in self.bad_words if history[1 - len(word) :] == word[:-1]])
        if written == first_free:
            ban(scores, self.suppressed_first)


def end_ids(model: Any, tokenizer: Any) -> set[int]:
    return {*id_list(model.generation_config.eos_token_id), *id_list(tokenizer.eos_token_id)}


@contextmanager
def tokens_only(model: Any) -> Iterator[None]:
    """Hide the rest of the model's generation config from `model.generate`.

    Passing a config would not do: transformers fills whatever that leaves unset from the model's own. A wrapper may
    hand the call to a model inside it, so those are covered too.
    """
    owners = [module for module in model.modules() if vars(module).get("generation_config") is not None]
    originals = [owner.generation_config for owner in owners]
    try:
        for owner, config in zip(owners, originals, strict=True):
            kept = {key: value for key, value in vars(config).items() if key in TOKEN_KEYS + WHISPER_KEYS}
            owner.generation_config = type(config)(**kept)
        yield
    finally:
        for owner, config in zip(owners, originals, strict=True):
            owner.generation_config = config


@functools.cache
def _log_once(ignored: tuple[str, ...]) -> None:
    if ignored:
        log.info(
            "Not read from generation_config.json: %s. The handler's Request holds the defaults.", ", ".join(ignored)
        )
