"""10,000 good, bad and abandoned requests from 64 clients to the bundle's own server, with its memory along the way."""

import argparse
import contextlib
import random
import statistics
from collections.abc import Callable
from typing import Any

import httpx2
import numpy as np

from .measure import table
from .samples import WORDS, prose
from .servers import CHAT_STARTER, EMBEDDINGS_STARTER, Server, crowd, served

REQUESTS, CLIENTS, PARTS = 10_000, 64, 4
KINDS = {"good": 5, "bad": 4, "abandoned": 1}  # By their share.
PATIENCE_SECONDS = 2.0  # A client that leaves does so at any time up to this: queued, being read, or being answered.


def run(args: argparse.Namespace) -> None:
    questions = [{"prompt": word, "system_prompt": "Repeat it.", "max_new_tokens": 4} for word in WORDS.split()]
    sentences = [{"text": prose(1, seed)} for seed in range(100)]
    with served(CHAT_STARTER, PRECISION="int8") as server:
        chat = _soak(server, questions, lambda one, other: one == other, endless={"max_new_tokens": 128})
    with served(EMBEDDINGS_STARTER) as server:
        embeddings = _soak(server, sentences, lambda one, other: np.allclose(one, other, atol=1e-4), endless={})
    header = ("Starter", "Got the reply that they get alone", "Bad refused", "Left", "Memory in each quarter, MB")
    table(header, [("chat, `int8`", *chat), ("embeddings", *embeddings)])


def _soak(server: Server, items: list[Any], same: Callable[[Any, Any], bool], endless: dict[str, Any]) -> list[str]:
    alone = [server.post("/", {"inputs": item}) for item in items]
    assert len(set(map(str, alone))) > len(items) / 2, "Replies this alike could be swapped unseen."
    outcomes: dict[str, list[bool]] = {kind: [] for kind in KINDS}
    memory = []

    def send(number: int) -> None:
        chance = random.Random(number)
        (kind,) = chance.choices(list(KINDS), list(KINDS.values()))
        index = chance.randrange(len(items))
        body = {"inputs": items[index]}
        if kind == "good":
            outcomes[kind].append(same(server.post("/", body), alone[index]))
        elif kind == "bad":
            outcomes[kind].append(server.http.post("/", json=_spoil(items[index], chance)).status_code == 400)
        else:
            leaving = body | {"parameters": endless, "stream": chance.random() < 0.5}
            outcomes[kind].append(_abandon(server, leaving, PATIENCE_SECONDS * chance.random() ** 3))
        if number % 50 == 0:
            memory.append(server.memory_mb())

    crowd(send, range(REQUESTS), CLIENTS)
    server.http.get("/health").raise_for_status()
    quarters = ", ".join(f"{statistics.median(part):,.0f}" for part in np.array_split(memory, PARTS))
    counts = [f"{sum(outcomes[kind]):,} of {len(outcomes[kind]):,}" for kind in KINDS]
    return [*counts, quarters]


def _abandon(server: Server, body: Any, seconds: float) -> bool:
    """Whether it left before the reply's end. Of a stream it reads only the first bytes."""
    timeout = httpx2.Timeout(60, read=seconds)
    with contextlib.suppress(httpx2.ReadTimeout), server.http.stream("POST", "/", json=body, timeout=timeout) as reply:
        next(reply.iter_raw())
        return "event-stream" in reply.headers["content-type"]
    return True


def _spoil(item: dict[str, Any], chance: random.Random) -> Any:
    return chance.choice(
        [
            ["inputs"],
            {"inputs": None},
            {"inputs": [item, {}]},
            {"inputs": [item] * 257},
            {"inputs": {key: [7] for key in item}},
            {"inputs": item, "parameters": {"adapter": "absent", "dimensions": 10**6}},
        ]
    )
