"""What classifiers and embedders share: how much text the model reads, and which items run together."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

from .errors import Refusal
from .request import Request

__all__ = ["fit_tokenizer", "in_batches", "require_fit"]

UNSTATED = 10**9  # A tokenizer that knows no limit gives one far above this.
DEFAULT_LIMIT = 8192  # For a model that states none, since attention's cost still grows with the square.


class _Batchable(Protocol):
    @property
    def kind(self) -> Hashable: ...

    @property
    def length(self) -> int: ...


T = TypeVar("T", bound=_Batchable)


def fit_tokenizer(tokenizer: Any, model: Any) -> None:
    """Make the tokenizer cut text to what the model can read, and pad with the token that the model skips."""
    config = model.config.get_text_config()
    limit = min(tokenizer.model_max_length, _positions(model))
    if limit >= UNSTATED:
        limit = DEFAULT_LIMIT
    tokenizer.model_max_length = limit
    if getattr(config, "pad_token_id", None) is not None:
        tokenizer.pad_token_id = config.pad_token_id
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    config.pad_token_id = tokenizer.pad_token_id


def require_fit(request: Request, label: str, tokens: int, limit: int, *, truncate: bool) -> None:
    """Warn that a text will be cut, or refuse it."""
    if tokens <= limit:
        return
    if not truncate:
        problem = f"{label} has {tokens:,} tokens; the model reads {limit:,}."
        raise Refusal(problem, "Shorten it, or set truncate to true.", kind="too-long")
    request.warnings.append(f"Cut {label} from {tokens:,} tokens to the {limit:,} that the model reads.")


def in_batches(items: Sequence[T], run: Callable[[list[T]], Sequence[Any]], size: int) -> list[Any]:
    """`run`'s results, in the items' order. It gets up to `size` items of one `kind`, and of like `length`."""
    kinds: dict[Hashable, list[int]] = {}
    for index, item in sorted(enumerate(items), key=lambda each: each[1].length):
        kinds.setdefault(item.kind, []).append(index)
    results: dict[int, Any] = {}
    for indices in kinds.values():
        for start in range(0, len(indices), size):
            batch = indices[start : start + size]
            results.update(zip(batch, run([items[index] for index in batch]), strict=True))
    return [results[index] for index in range(len(items))]


def _positions(model: Any) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0:
        return UNSTATED
    embeddings = getattr(model.base_model, "embeddings", None)
    padding_index = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    if padding_index is None:
        return positions
    return positions - padding_index - 1  # RoBERTa and its kin number positions from after the padding's.
