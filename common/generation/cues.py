"""How an encoder-decoder is told its task and its languages: by a prefix, or by tokens around the text."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import Refusal
from ..fields import nearest, show

SAVED_PAIR = re.compile(r"translation_(\w+?_to_\w+)")  # T5's keys in `task_specific_params`.
LANGUAGE_TOKEN = re.compile(r"[a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3}|__[a-z]{2,3}__")  # mBART, NLLB and M2M100.
MOST_LISTED = 12


@dataclass(frozen=True)
class Cue:
    """The encoder reads `before`, the prefix and the text, and `after`."""

    before: list[int]
    after: list[int]
    prefix: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)  # For `generate`, as the checkpoint has them for the task.
    target: int | None = None  # The token of the language to write in.


class Cues:
    """`config` is config.json as it was saved."""

    def __init__(self, tokenizer: Any, config: Mapping[str, Any], generation: Any) -> None:
        self._tokenizer = tokenizer
        self._saved = config.get("task_specific_params") or {}
        is_marian = hasattr(tokenizer, "supported_language_codes")
        blank = " " if is_marian else ""  # It drops the space, and then cannot take a user's `>>fra<<` for a language.
        self._plain = Cue(*_special_tokens_around_text(tokenizer), config.get("prefix") or blank)
        self._pairs = {match[1]: match[0] for match in map(SAVED_PAIR.fullmatch, self._saved) if match}
        self._marian_targets = [token.strip("<>") for token in getattr(tokenizer, "supported_language_codes", ())]
        specials = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
        tokens = sorted(filter(LANGUAGE_TOKEN.fullmatch, specials))
        self._languages = {token.strip("_"): tokenizer.convert_tokens_to_ids(token) for token in tokens}
        self._start, self._forced = generation.decoder_start_token_id, generation.forced_bos_token_id

    def for_task(self, task: str) -> Cue:
        options = self._saved.get(task, {})
        return replace(self._plain, prefix=options.get("prefix", self._plain.prefix), options=options)

    def for_translation(self, source: str | None, target: str | None) -> Cue:
        cue = self.for_task("translation")
        if self._languages:
            return self._with_language_tokens(cue, source, target)
        if self._pairs:
            return self.for_task(self._saved_pair(source, target))
        if len(self._marian_targets) > 1:  # It tells the source language by itself.
            return replace(cue, prefix=f">>{_known('tgt_lang', target, self._marian_targets)}<< ")
        own_source, own_target = (getattr(self._tokenizer, name, None) for name in ("source_lang", "target_lang"))
        if source not in (None, own_source) or target not in (None, own_target):
            ability = f"translates only {own_source} to {own_target}" if own_target else "has no choice of language"
            raise _bad_pair(source, target, ability, "Leave them out.")
        return cue

    def _saved_pair(self, source: str | None, target: str | None) -> str:
        fitting = []
        for pair, key in self._pairs.items():
            own_source, _, own_target = pair.partition("_to_")
            if source in (None, own_source) and target in (None, own_target):
                fitting.append(key)
        if len(fitting) == 1:
            return fitting[0]
        pairs = ", ".join(self._pairs).replace("_to_", " to ")
        raise _bad_pair(source, target, f"translates {pairs}", "Send one of those pairs, or set SRC_LANG and TGT_LANG.")

    def _with_language_tokens(self, cue: Cue, source: str | None, target: str | None) -> Cue:
        """A tokenizer always has a source language, but only a model that was tuned on one pair means it."""
        codes = {token: code for code, token in self._languages.items()}
        own_target = codes.get(self._start) or codes.get(self._forced)
        own_source = next((codes[token] for token in cue.before + cue.after if token in codes), None)
        if source is None and own_target not in (None, own_source):
            source = own_source
        source_token = self._languages[_known("src_lang", source, self._languages)]

        def with_source(tokens: list[int]) -> list[int]:
            slots = (*codes, self._tokenizer.unk_token_id)  # Some tokenizer.json were saved with no language.
            return [source_token if token in slots else token for token in tokens]

        cue = replace(cue, before=with_source(cue.before), after=with_source(cue.after))
        if self._start in codes:  # The first mBART starts its decoder from the language.
            _known("tgt_lang", target or own_target, [codes[self._start]])
            return cue
        return replace(cue, target=self._languages[_known("tgt_lang", target or own_target, self._languages)])


def _special_tokens_around_text(tokenizer: Any) -> tuple[list[int], list[int]]:
    text = tokenizer.encode("a", add_special_tokens=False)
    whole = tokenizer.encode("a")
    start = whole.index(text[0])
    return whole[:start], whole[start + len(text) :]


def _bad_pair(source: str | None, target: str | None, ability: str, fix: str) -> Refusal:
    problem = f"src_lang is {show(source)} and tgt_lang is {show(target)}, but the model {ability}."
    return Refusal(problem, fix, kind="bad-language")


def _known(name: str, code: str | None, codes: Collection[str]) -> str:
    if code is not None and code in codes:
        return code
    listed = ", ".join(list(codes)[:MOST_LISTED])
    if len(codes) > MOST_LISTED:
        listed += f" and {len(codes) - MOST_LISTED} more"
    if code is None:
        problem = f"{name} is missing, and the model knows {listed}."
        raise Refusal(problem, f"Send one, or set {name.upper()}.", kind="bad-language")
    problem = f"{name} is {show(code)}, but the model knows {listed}."
    raise Refusal(problem, f"The nearest is {nearest(code, codes)!r}.", kind="bad-language")
