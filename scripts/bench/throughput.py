"""Tokens a second at one client and at many, against plain transformers taking the same requests one at a time."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from handlerkit import output

from .measure import interleave, table
from .servers import crowd

CLIENTS = 16
NEW_TOKENS = (32, 64, 96)
PLAIN = "Plain transformers"
VARIANTS = {
    "`exact`": {"PRECISION": "exact"},
    "`int8`": {"PRECISION": "int8"},
    "`ENGINE=torch`": {"ENGINE": "torch"},
}
NO_PREFIXES = {"PREFIX_CACHE_TOKENS": "0"}  # Some requests are sent twice, which must not help.


@dataclass(frozen=True)
class Ask:
    text: str
    most_tokens: int


@dataclass(frozen=True)
class Written:
    text: str
    tokens: int
    prompt_tokens: int


Side = Callable[[Ask], Written]


def asks(texts: Sequence[str]) -> list[Ask]:
    return [Ask(text, NEW_TOKENS[index % len(NEW_TOKENS)]) for index, text in enumerate(texts)]


def compare(plain: Side, sides: Mapping[str, Side], work: Sequence[Ask]) -> None:
    """One client sends the first quarter of the work, to each side in turn. The crowd sends all of it."""
    few = max(1, len(work) // 4)
    alone = interleave({PLAIN: plain, **sides}, work[:few])
    one_client = {name: _rate(side.replies, sum(side.seconds)) for name, side in alone.items()}
    rest = interleave({PLAIN: plain}, work[few:], warm=False)[PLAIN]
    reference = alone[PLAIN].replies + rest.replies
    plain_rate = _rate(reference, sum(alone[PLAIN].seconds + rest.seconds))

    rows = [(PLAIN, f"{one_client[PLAIN]:.1f}", f"{plain_rate:.1f}, one at a time", "", "")]
    for name, side in sides.items():
        together = crowd(side, work, CLIENTS)
        same = sum(ours.text == theirs.text for ours, theirs in zip(together.replies, reference, strict=True))
        speeds = (
            _against(one_client[name], one_client[PLAIN]),
            _against(_rate(together.replies, together.seconds), plain_rate),
        )
        rows.append((name, *speeds, f"{statistics.median(together.waits):.1f} s", f"{same} of {len(work)}"))
    table(("Tokens a second", "One client", f"{CLIENTS} clients", "Their median wait", "Same text"), rows)
    read = statistics.mean(each.prompt_tokens for each in reference)
    written = statistics.mean(each.tokens for each in reference)
    output.result(f"Prompts average {read:.0f} tokens, and replies {written:.0f}.")


def _rate(replies: Sequence[Written], seconds: float) -> float:
    return sum(each.tokens for each in replies) / seconds


def _against(rate: float, plain_rate: float) -> str:
    return f"{rate:.1f} ({rate / plain_rate:.2f}x)"
