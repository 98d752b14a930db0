"""Whether a tokenizer and a model agree. Pure functions, shared by start-up and `handlerkit check`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any


def row_problems(vocab: Mapping[str, int], rows: int, config_size: int | None = None) -> list[str]:
    """Every token id needs an embedding row. Spare rows are fine: stock T5 has 32,128 for 32,100 tokens."""
    problems = []
    if beyond := sorted((index, token) for token, index in vocab.items() if index >= rows):
        problems.append(
            f"The tokenizer has ids up to {beyond[-1][0]:,}, but the model has {rows:,} embedding rows, so "
            f"{len(beyond):,} token(s) have none, the first being {beyond[0][1]!r}. Use the tokenizer that the weights "
            "were trained with, or save the weights with their resized embeddings."
        )
    if config_size is not None and config_size != rows:
        problems.append(
            f"config.json has vocab_size {config_size:,}, but the weights have {rows:,} embedding rows. "
            f"Set vocab_size to {rows}, or use the config that was saved with these weights."
        )
    return problems


def special_token_problems(
    vocab: Mapping[str, int], tokens: Mapping[str, str | None], config: Mapping[str, Any] | None = None
) -> list[str]:
    """`tokens` maps each role that is needed, such as "eos", to its token. The ids must be those in `config`."""
    problems = []
    for role, token in tokens.items():
        expected = (config or {}).get(f"{role}_token_id")
        if token is None:
            problems.append(f"The tokenizer has no {role} token. Set {role}_token in tokenizer_config.json.")
        elif token not in vocab:
            problems.append(
                f"The {role} token {token!r} is not in the vocabulary. Correct {role}_token in tokenizer_config.json."
            )
        elif expected is not None and vocab[token] not in (expected if isinstance(expected, list) else [expected]):
            problems.append(
                f"The {role} token {token!r} has id {vocab[token]}, but config.json has {role}_token_id {expected}. "
                "Use the tokenizer that the weights were trained with."
            )
    return problems


def sentencepiece_problems(pieces: Sequence[str], vocab: Mapping[str, int]) -> list[str]:
    """`pieces` are those of spiece.model in order, `vocab` that of tokenizer.json, which may add more after them."""
    differing = [(index, piece) for index, piece in enumerate(pieces) if vocab.get(piece) != index]
    if not differing:
        return []
    index, piece = differing[0]
    return [
        f"spiece.model and tokenizer.json disagree on {len(differing):,} token(s): {piece!r} is {index} in the first "
        f"and {vocab.get(piece, 'absent')} in the second. Delete the stale file, or save the tokenizer again."
    ]


def require_none(problems: Sequence[str]) -> None:
    if problems:
        raise ValueError("\n".join(problems))


def encode_text(tokenizer: Any, text: str, control_ids: Collection[int] | None = None) -> list[int]:
    """The ids of a user's text, with none added, in which a control token such as `</s>` is only text."""
    if control_ids is None:
        control_ids = control_token_ids(tokenizer)
    ids: list[int] = tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
    if not any(index in control_ids for index in ids):
        return ids
    # SentencePiece vocabularies also hold control tokens as ordinary pieces. Those are spelled in two parts.
    spelled: list[int] = []
    for index in ids:
        token = tokenizer.convert_ids_to_tokens(index) if index in control_ids else ""
        parts = (token[:1], token[1:]) if len(token) > 1 else ()
        spelled += [each for part in parts for each in encode_text(tokenizer, part, control_ids)] or [index]
    return spelled


def control_token_ids(tokenizer: Any) -> frozenset[int]:
    added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return frozenset((added | set(tokenizer.all_special_ids)) - {tokenizer.unk_token_id})
