"""The first token of a second chat turn on a history of 1,000 tokens, with the prefix cache and without it."""

import argparse
import secrets
import statistics
from dataclasses import replace

from .clients import Ask, same_texts
from .measure import milliseconds, scaled, table
from .samples import document
from .servers import ENGINES, Server

HISTORY_TOKENS, NEW_TOKENS = 1000, 8


def run(args: argparse.Namespace) -> None:
    histories = [document(scaled(HISTORY_TOKENS, args.size), seed) for seed in range(args.rounds)]
    servers = args.fleet.chat(args.engine or ENGINES)
    header = ("Engine", "Prompt tokens", "Read again", "From the cache", "Same text")
    table(header, [(name, *_measure(server, histories)) for name, server in servers.items()])


def _measure(server: Server, histories: list[str]) -> list[str]:
    again, reused = [], []
    for history in histories:
        first = Ask(history, NEW_TOKENS, salt=secrets.token_hex())
        second = replace(first, text="Tell me more.", earlier=(history, server.write(first).text))
        reused.append(server.stream(second))
        again.append(server.stream(replace(second, salt=None)))
    slow, fast = (statistics.median(each.arrivals[0] for each in side) for side in (again, reused))
    sooner = f"{milliseconds(fast)} ({slow / fast:.1f}x)"
    return [f"{again[0].prompt_tokens:,}", milliseconds(slow), sooner, same_texts(reused, again)]
