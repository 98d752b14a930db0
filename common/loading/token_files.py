"""A tokenizer's vocabulary as its files give it, and which of a stack's tokenizers has every adapter's tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import Fault
from ..files import read_text
from ..source import Source

Vocab = dict[str, int]
# What reading JSON of another layout raises.
MALFORMED = (KeyError, TypeError, AttributeError, IndexError)


def covering_tokenizer(base: Source, adapters: Sequence[Source]) -> Source:
    """The last adapter whose tokenizer has every token that any of them added; the base if none has a tokenizer."""
    candidates = [adapter for adapter in reversed(adapters) if adapter.has_tokenizer]
    if not candidates:
        return base
    if len(candidates) == 1:
        return candidates[0]
    original = _known_tokens(base)
    vocabs = [_known_tokens(candidate) for candidate in candidates]
    added = [_beyond(vocab, original) for vocab in vocabs]
    for candidate, vocab in zip(candidates, vocabs, strict=True):
        if not any(_beyond(tokens, vocab) for tokens in added):
            return candidate
    raise _no_cover(candidates, vocabs, added)


def extends(source: Source, other: Source) -> bool:
    """Whether the first has all the tokens of the second, and more."""
    if not source.has_tokenizer:
        return False
    return _known_tokens(source).items() > _known_tokens(other).items()


def stored_vocab(source: Source) -> dict[str, Any] | None:
    """None where it takes more than JSON or text to read."""
    if "tokenizer.json" in source.files:
        table = source.read_json("tokenizer.json")
        vocab = table["model"]["vocab"]
        if not isinstance(vocab, dict):  # Unigram's is a list of tokens with their scores.
            vocab = {entry[0]: index for index, entry in enumerate(vocab)}
        return vocab | {token["content"]: token["id"] for token in table.get("added_tokens") or ()}
    if "vocab.json" in source.files:
        return source.read_json("vocab.json")
    if "vocab.txt" in source.files:
        return {token: index for index, token in enumerate(read_text(source.file("vocab.txt")).split("\n")) if token}
    return None


def added_tokens(source: Source) -> dict[str, Any]:
    """Those that are listed beside the vocabulary."""
    listed = optional_json(source, "tokenizer_config.json").get("added_tokens_decoder") or {}
    tokens = {token["content"]: int(index) for index, token in listed.items()}
    return tokens | optional_json(source, "added_tokens.json")


def special_token(source: Source, role: str) -> Any:
    """The token that tokenizer_config.json gives a role such as "eos", or None."""
    token = optional_json(source, "tokenizer_config.json").get(f"{role}_token")
    if isinstance(token, dict):
        return token.get("content")
    return token


def optional_json(source: Source, name: str) -> dict[str, Any]:
    if name not in source.files:
        return {}
    return source.read_json(name)


def _known_tokens(source: Source) -> Vocab:
    try:
        return added_tokens(source) | (stored_vocab(source) or {})
    except MALFORMED:
        return {}  # Loading it says what is wrong.


def _beyond(tokens: Mapping[str, int], vocab: Mapping[str, int]) -> Vocab:
    return {token: index for token, index in tokens.items() if vocab.get(token) != index}


def _no_cover(candidates: list[Source], vocabs: list[Vocab], added: list[Vocab]) -> Fault:
    lacking = [_beyond(tokens, vocabs[0]) for tokens in added]
    other, tokens = max(zip(candidates, lacking, strict=True), key=lambda pair: len(pair[1]))
    token = min(tokens, key=tokens.__getitem__)
    return Fault(
        f"No adapter's tokenizer has the tokens of all the others: {other} added {token!r} as id {tokens[token]}, "
        f"and {candidates[0]} did not.",
        "Train them with one tokenizer, or serve them apart. TOKENIZER chooses one as it is.",
        kind="tokenizers-differ",
    )
