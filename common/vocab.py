"""A tokenizer's vocabulary, read from its files, and whether it agrees with a model. Shared with the tool."""

from collections.abc import Mapping, Sequence
from typing import Any

from .errors import Fault
from .files import read_text
from .source import Source

__all__ = ["require_none", "row_faults", "sentencepiece_faults", "special_token_faults"]

Vocab = dict[str, int]
# What reading JSON of another layout raises.
MALFORMED = (KeyError, TypeError, AttributeError, IndexError)


def row_faults(vocab: Mapping[str, int], rows: int, config_size: int | None = None) -> list[Fault]:
    """Every token id needs an embedding row. Spare rows are fine: stock T5 has 32,128 for 32,100 tokens."""
    faults = []
    beyond = sorted((index, token) for token, index in vocab.items() if index >= rows)
    if beyond == [(rows, "<mask>")]:  # As in bart-large-cnn, which dropped it. `LiteralText` keeps it out of any text.
        beyond = []
    if beyond:
        highest_id, first_token = beyond[-1][0], beyond[0][1]
        problem = (
            f"The tokenizer has ids up to {highest_id:,}, but the model has {rows:,} embedding rows, so "
            f"{len(beyond):,} token(s) have none, the first being {first_token!r}."
        )
        fix = "Use the tokenizer that the weights were trained with, or save the weights with their resized embeddings."
        faults.append(Fault(problem, fix, kind="missing-rows"))
    if config_size is not None and config_size != rows:
        problem = f"config.json has vocab_size {config_size:,}, but the weights have {rows:,} embedding rows."
        fix = f"Set vocab_size to {rows}, or use the config that was saved with these weights."
        faults.append(Fault(problem, fix, kind="vocab-size"))
    return faults


def special_token_faults(
    vocab: Mapping[str, int], tokens: Mapping[str, str | None], config: Mapping[str, Any] | None = None
) -> list[Fault]:
    """`tokens` maps each role that is needed, such as "eos", to its token. The ids must be those in `config`."""
    config = config or {}
    faults = []
    for role, token in tokens.items():
        expected = config.get(f"{role}_token_id")
        if token is None:
            problem = f"The tokenizer has no {role} token."
            fix = f"Set {role}_token in tokenizer_config.json."
        elif token not in vocab:
            problem = f"The {role} token {token!r} is not in the vocabulary."
            fix = f"Correct {role}_token in tokenizer_config.json."
        elif expected is not None and vocab[token] not in id_list(expected):
            problem = (
                f"The {role} token {token!r} has id {vocab[token]}, but config.json has {role}_token_id {expected}."
            )
            fix = "Use the tokenizer that the weights were trained with."
        else:
            continue
        faults.append(Fault(problem, fix, kind="special-token"))
    return faults


def sentencepiece_faults(pieces: Sequence[str], vocab: Mapping[str, int]) -> list[Fault]:
    """`pieces` are those of spiece.model in order, `vocab` that of tokenizer.json, which may add more after them."""
    differing = [(index, piece) for index, piece in enumerate(pieces) if vocab.get(piece) != index]
    if not differing:
        return []
    index, piece = differing[0]
    problem = (
        f"spiece.model and tokenizer.json disagree on {len(differing):,} token(s): {piece!r} is {index} in the first "
        f"and {vocab.get(piece, 'absent')} in the second."
    )
    return [Fault(problem, "Delete the stale file, or save the tokenizer again.", kind="stale-tokenizer")]


def require_none(faults: Sequence[Fault]) -> None:
    """Raise one Fault that tells of them all."""
    if faults:
        *earlier, last = faults
        raise Fault("\n".join([*map(str, earlier), last.problem]), last.fix, kind=last.kind)


def id_list(ids: int | Sequence[int] | None) -> list[int]:
    """A config gives a token's id as one number, several or none."""
    if ids is None:
        return []
    if isinstance(ids, int):
        return [ids]
    return list(ids)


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
    listed = source.optional_json("tokenizer_config.json").get("added_tokens_decoder") or {}
    tokens = {token["content"]: int(index) for index, token in listed.items()}
    return tokens | source.optional_json("added_tokens.json")


def special_token(source: Source, role: str) -> Any:
    """The token that tokenizer_config.json gives a role such as "eos", or None."""
    token = source.optional_json("tokenizer_config.json").get(f"{role}_token")
    if isinstance(token, dict):
        return token.get("content")
    return token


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
