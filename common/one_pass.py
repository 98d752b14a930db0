"""What classifiers and embedders share: how much text the model reads, and which items run together."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from . import env
from .errors import Refusal
from .fields import Spec, specs
from .request import Request

__all__ = ["fit_tokenizer", "in_batches", "require_fit", "require_time_for_any"]

UNSTATED = 10**9  # A tokenizer with no limit reports one far above this.
DEFAULT_LIMIT = 8192  # For a model that states none, since attention's cost still grows with the square.
FREE_PADDING = 16  # Tokens. This much padding costs less than another forward pass.
TRUNCATE = Spec(name="truncate", type=bool, default=False)


class _Batchable(Protocol):
    @property
    def kind(self) -> Hashable: ...

    @property
    def length(self) -> int: ...


T = TypeVar("T", bound=_Batchable)


def fit_tokenizer(tokenizer: Any, model: Any) -> None:
    """Make the tokenizer cut text to what the model can read, and pad with the token that the model skips."""
    config = model.config.get_text_config()
    limit = min(tokenizer.model_max_length, position_limit(model))
    if limit >= UNSTATED:
        limit = DEFAULT_LIMIT
    tokenizer.model_max_length = limit
    if getattr(config, "pad_token_id", None) is not None:
        tokenizer.pad_token_id = config.pad_token_id
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    config.pad_token_id = tokenizer.pad_token_id


def position_limit(model: Any) -> int:
    """The most tokens that the model has positions for."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0:
        return UNSTATED
    embeddings = getattr(model.base_model, "embeddings", None)
    padding_index = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    if padding_index is None:
        return positions
    return positions - padding_index - 1  # RoBERTa and its kin number positions from after the padding's.


def require_fit(request: Request, label: str, tokens: int, limit: int, *, truncate: bool) -> None:
    """Refuse a text that the model cannot read whole, unless a cut was asked for.

    That takes `truncate` in the request, or the variable TRUNCATE: a field that merely defaults to true is not enough.
    Where the request has no such field, the argument decides, and a cut is a warning.
    """
    if tokens <= limit:
        return
    declared = next((spec for spec in specs(type(request)) if spec.name == TRUNCATE.name), None)
    if declared and not declared.env and TRUNCATE.name not in request.sent_fields:
        truncate = env.read_setting(TRUNCATE)
    if not truncate:
        problem = f"{label} has {tokens:,} tokens; the model reads {limit:,}."
        fix = "Shorten or split it. To have it cut, set truncate to true in the request, or the variable TRUNCATE."
        raise Refusal(problem, fix, kind="too-long")
    if not declared:
        request.warnings.append(f"Cut {label} from {tokens:,} tokens to the {limit:,} that the model reads.")


def in_batches(items: Sequence[T], run: Callable[[list[T]], Sequence[Any]], size: int) -> list[Any]:
    """`run`'s results, in the items' order. It gets up to `size` items of one `kind`, and of like `length`."""
    kinds: dict[Hashable, list[int]] = {}
    for index, item in sorted(enumerate(items), key=lambda each: each[1].length):
        kinds.setdefault(item.kind, []).append(index)
    results: dict[int, Any] = {}
    for indices in kinds.values():
        for batch in _split({index: items[index].length for index in indices}, size):
            results.update(zip(batch, run([items[index] for index in batch]), strict=True))
    return [results[index] for index in range(len(items))]


def require_time_for_any(requests: Iterable[Request], work: str) -> None:
    """For a batched step: raises only when every request in it has timed out or lost its client."""
    max(requests, key=lambda request: request.deadline).require_time(work)


def _split(lengths: dict[int, int], size: int) -> list[list[int]]:
    """`lengths` are sorted. A batch is padded to its longest item, so a long text must not join many short ones."""
    batches: list[list[int]] = []
    longest = -1  # The longest item that may still join the last batch.
    for index, length in lengths.items():
        if length > longest or len(batches[-1]) == size:
            batches.append([])
            longest = 2 * length + FREE_PADDING
        batches[-1].append(index)
    return batches
