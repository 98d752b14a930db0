"""Whether a tokenizer and a model agree. Pure functions, shared by start-up and `handlerkit check`."""

import copy
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from .errors import Fault
from .literal import LiteralText
from .literal import control_token_ids as control_token_ids

__all__ = ["require_none", "row_faults", "sentencepiece_faults", "special_token_faults"]


def row_faults(vocab: Mapping[str, int], rows: int, config_size: int | None = None) -> list[Fault]:
    """Every token id needs an embedding row. Spare rows are fine: stock T5 has 32,128 for 32,100 tokens."""
    faults = []
    beyond = sorted((index, token) for token, index in vocab.items() if index >= rows)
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


def row_problems(vocab: Mapping[str, int], rows: int, config_size: int | None = None) -> list[str]:
    return [str(fault) for fault in row_faults(vocab, rows, config_size)]


def special_token_problems(
    vocab: Mapping[str, int], tokens: Mapping[str, str | None], config: Mapping[str, Any] | None = None
) -> list[str]:
    return [str(fault) for fault in special_token_faults(vocab, tokens, config)]


def sentencepiece_problems(pieces: Sequence[str], vocab: Mapping[str, int]) -> list[str]:
    return [str(fault) for fault in sentencepiece_faults(pieces, vocab)]


def require_none(problems: Sequence[Fault | str]) -> None:
    """Raise one Fault that tells of them all."""
    if not problems:
        return
    *earlier, last = problems
    if not isinstance(last, Fault):
        last = Fault(last)
    lines = [*map(str, earlier), last.problem]
    raise Fault("\n".join(lines), last.fix, kind=last.kind)


def id_list(ids: int | Sequence[int] | None) -> list[int]:
    """A config gives a token's id as one number, several or none."""
    if ids is None:
        return []
    if isinstance(ids, int):
        return [ids]
    return list(ids)


def encode_text(tokenizer: Any, text: str, control_ids: Collection[int] | None = None) -> list[int]:
    """`LiteralText.encode` as one call, which leaves the tokenizer as it is."""
    if control_ids is None:
        control_ids = control_token_ids(tokenizer)
    return _literal_text(tokenizer, len(tokenizer), frozenset(control_ids)).encode(text)


@functools.lru_cache(maxsize=4)
def _literal_text(tokenizer: Any, _size: int, control_ids: frozenset[int]) -> LiteralText:
    """The size is in the cache's key, since a copy lacks the tokens that are added later."""
    return LiteralText(copy.deepcopy(tokenizer), also=tokenizer.convert_ids_to_tokens(sorted(control_ids)))
