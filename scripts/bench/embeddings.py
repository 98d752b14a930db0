"""The embeddings starter on all-MiniLM-L6-v2: one-sentence requests under `serve`, on each of the two servers."""

import argparse
import functools
import statistics

from .clients import Crowd, crowd
from .measure import table
from .samples import prose
from .servers import EMBEDDINGS_STARTER, served

REQUESTS, ROUNDS = 400, 3


def run(args: argparse.Namespace) -> None:
    work = [{"inputs": prose(1, seed)} for seed in range(REQUESTS)]
    rows = []
    with served(EMBEDDINGS_STARTER, {}, "platform") as platform, served(EMBEDDINGS_STARTER, {}) as own:
        calls = [functools.partial(server.post, "/") for server in (platform, own)]
        for clients in (1, 32):
            rounds = [[crowd(call, work, clients) for call in calls] for _ in range(ROUNDS)]
            slow, fast = (_rate(side) for side in zip(*rounds, strict=True))
            rows.append((clients, f"{slow:.0f}", f"{fast:.0f}", f"{fast / slow:.2f}x"))
    table(("Clients", "Platform's, requests a second", "Ours", "Ratio"), rows)


def _rate(rounds: tuple[Crowd, ...]) -> float:
    return REQUESTS / statistics.median(each.seconds for each in rounds)
