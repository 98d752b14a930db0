"""Tokens a second, from one client and from many."""

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from handlerkit import output
from handlerkit.local import LocalEndpoint

from .clients import CLIENTS, Ask, Written, crowd, same_texts
from .measure import against, interleave, table
from .servers import LLAMA_CPP, label

PLAIN = "Plain transformers"

Side = Callable[[Ask], Written]


@dataclass
class Speed:
    rates: list[float]  # Of each run.
    replies: list[Written]

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


def alone(sides: Mapping[str, Side], work: Sequence[Ask], rounds: int = 1) -> dict[str, Speed]:
    """One client gives each request to every side in turn. The work is divided among the rounds."""
    for side in sides.values():
        side(_warm_up(work[0]))
    rounds = min(rounds, len(work))
    speeds = {}
    for name, timings in interleave(sides, work, warm=False).items():
        runs = [slice(first, None, rounds) for first in range(rounds)]
        rates = [_tokens(timings.replies[run]) / sum(timings.seconds[run]) for run in runs]
        speeds[name] = Speed(rates, timings.replies)
    return speeds


def together(sides: Mapping[str, tuple[Side, Sequence[Ask]]], rounds: int) -> dict[str, Speed]:
    """In each round, a crowd sends all of a side's work, to every side in turn."""
    for side, work in sides.values():
        crowd(side, [_warm_up(ask) for ask in work[:2]])
    crowds = {name: functools.partial(_send_all, *each) for name, each in sides.items()}
    speeds = {}
    for name, timings in interleave(crowds, range(rounds), warm=False).items():
        rates = [_tokens(each) / seconds for each, seconds in zip(timings.replies, timings.seconds, strict=True)]
        speeds[name] = Speed(rates, timings.replies[-1])
    return speeds


def compare(plain: Side, sides: Mapping[str, Side], work: Sequence[Ask], rounds: int) -> None:
    """One client sends two requests a round. The crowd sends them all, and plain transformers the rest in a row."""
    few = 2 * rounds
    one = alone({PLAIN: plain, **sides}, work[:few], rounds)
    many = together({name: (side, work) for name, side in sides.items()}, rounds)
    reference = one[PLAIN].replies + [plain(ask) for ask in work[few:]]

    base = one[PLAIN].rate
    rows = [(PLAIN, f"{base:.1f}", "", "")]
    for name in sides:
        same = same_texts(many[name].replies, reference)
        rows.append((name, against(one[name].rate, base), against(many[name].rate, base), same))
    table(("Tokens a second", "One client", f"{CLIENTS} clients", "Same text"), rows)
    describe(reference)
    if {LLAMA_CPP, label("int8")} <= sides.keys():
        leads = [_lead("One client", one), _lead(f"{CLIENTS} clients", many)]
        table(("`int8` against llama.cpp", "Median", "Each run"), leads)


def describe(replies: Sequence[Written], prompts: str = "Prompts") -> None:
    read = statistics.mean(each.prompt_tokens for each in replies)
    output.result(f"{prompts} average {read:.0f} tokens, and replies {_tokens(replies) / len(replies):.0f}.\n")


def write_plainly(plain: LocalEndpoint, ask: Ask) -> Written:
    return Written(**plain({"inputs": ask.messages(), "parameters": {"max_new_tokens": ask.most_tokens}}))


def _lead(name: str, speeds: Mapping[str, Speed]) -> tuple[str, str, str]:
    runs = zip(speeds[label("int8")].rates, speeds[LLAMA_CPP].rates, strict=True)
    ratios = [ours / theirs for ours, theirs in runs]
    return name, f"{statistics.median(ratios):.2f}x", ", ".join(f"{ratio:.2f}x" for ratio in ratios)


def _warm_up(ask: Ask) -> Ask:
    return replace(ask, most_tokens=2)


def _send_all(side: Side, work: Sequence[Ask], _round: int) -> list[Written]:
    return crowd(side, work).replies


def _tokens(replies: Sequence[Written]) -> int:
    return sum(each.tokens for each in replies)
