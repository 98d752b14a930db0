"""Mixed traffic, all at once: streams, long prompts, batches, high limits, bad requests and clients that leave."""

import argparse
import functools
import itertools
import random
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from .clients import CHAT, CLIENTS, Ask, Written, batch_body, crowd
from .loras import Loras
from .measure import memory_mb, milliseconds, peak_mb, reset_peak, scaled, table, tally
from .samples import SENTENCE_ENDS, document, question, story
from .servers import Server, chat_server, label

ADAPTERS, MAX_BATCH_TOKENS, PARTS = 4, 2560, 4
# How many requests of each kind.
SOAK = {"long stream": 16, "stream": 48, "high limit": 16, "long prompt": 6, "leaves": 16, "batch": 6, "bad": 12}
SOAK_CLIENTS = CLIENTS + 2  # About two at a time are not streaming.
BESIDE_THE_PEER = {"stream": 32, "high limit": 8, "long prompt": 3, "leaves": 8}
PATIENCE_SECONDS = 8.0  # A client that leaves does so at any time up to this: queued, being read, or being answered.
SPOILERS: tuple[dict[str, object], ...] = (
    {"messages": []},
    {"max_tokens": -1},
    {"temperature": "hot"},
    {"messages": [{"role": "user"}]},
)


@dataclass
class Trial:
    """One server under the traffic. Each reply is checked against the one that the same request gets alone."""

    server: Server
    asks: dict[str, list[Ask]]
    alone: dict[Ask, str] = field(default_factory=dict)
    same: list[bool] = field(default_factory=list)
    refused: list[bool] = field(default_factory=list)
    left: list[bool] = field(default_factory=list)
    streams: list[Written] = field(default_factory=list)
    memory: list[float] = field(default_factory=list)

    def run(self, mix: dict[str, int], clients: int, size: float) -> list[str]:
        for ask in dict.fromkeys(ask for kind in mix for ask in self.asks[kind]):
            self.alone[ask] = self.server.write(ask).text.strip()
        assert len(set(self.alone.values())) > len(self.alone) / 2, "Replies this alike could be swapped unseen."
        plan = [(kind, number) for kind, count in mix.items() for number in range(scaled(count, size))]
        random.Random(0).shuffle(plan)
        plan.sort(key=lambda step: step[0] != "long stream")  # Started together, these outgrow the budget in mid-reply.
        seconds = crowd(lambda step: self._send(*step), plan, clients).seconds
        self.server.http.get("/health").raise_for_status()

        firsts = [each.arrivals[0] for each in self.streams if each.arrivals]
        gaps = np.concatenate([np.diff(each.arrivals) for each in self.streams])
        latencies = [milliseconds(value) for each in (firsts, gaps) for value in np.percentile(each, (50, 99))]
        return [f"{len(plan)} in {seconds:.0f} s", tally(self.same), *latencies]

    def _send(self, kind: str, number: int) -> None:
        asks = self.asks[kind]
        ask = asks[number % len(asks)]
        if kind == "batch":
            for item, reply in zip(asks, self.server.post("/", batch_body(asks)), strict=True):
                self.same.append(reply["generated_text"].strip() == self.alone[item])
        elif kind == "bad":
            body = ask.for_openai() | SPOILERS[number % len(SPOILERS)]
            self.refused.append(self.server.http.post(CHAT, json=body).status_code == 400)
        elif kind == "leaves":
            written = self.server.stream(ask, random.Random(number).uniform(0.01, PATIENCE_SECONDS))
            self.left.append(not written.tokens)
            if written.text:
                self.same.append(self.alone[ask].startswith(written.text.strip()))
        else:
            written = self.server.stream(ask)
            self.streams.append(written)
            self.same.append(written.text.strip() == self.alone[ask])
        self.memory.append(memory_mb(self.server.pid))


def run(args: argparse.Namespace) -> None:
    latencies = ("First token, median", "99th percentile", "Gap, median", "99th percentile")
    columns = ("Requests", "Same as alone", *latencies)
    with tempfile.TemporaryDirectory() as folder:
        loras = Loras(Path(folder), ADAPTERS)
        starter, asks = loras.starter(ADAPTERS), _asks(loras.names, args.size)
        for engine in args.engine or ["exact"]:
            budget = str(scaled(MAX_BATCH_TOKENS, args.size))
            with chat_server(engine, starter, MAX_BATCH_TOKENS=budget) as server:
                _soak(Trial(server, asks), label(engine), columns, args.size)

    if peer := args.fleet.peer():
        asks = _asks([None], args.size)
        servers = args.fleet.chat(args.engine or ["int8"]) | peer
        rows = [(name, *Trial(each, asks).run(BESIDE_THE_PEER, CLIENTS, args.size)) for name, each in servers.items()]
        table(("No adapters or batches", *columns), rows)


def _soak(trial: Trial, name: str, columns: Sequence[str], size: float) -> None:
    server = trial.server
    at_start_up = peak_mb(server.pid)
    reset_peak(server.pid)
    table(("Everything at once", *columns), [(name, *trial.run(SOAK, SOAK_CLIENTS, size))])

    quarters = ", ".join(f"{statistics.median(part):,.0f}" for part in np.array_split(trial.memory, PARTS))
    peaks = f"{peak_mb(server.pid):,.0f}", f"{at_start_up:,.0f}"
    table(("Median memory in each quarter, MB", "Peak", "Peak at start-up"), [(quarters, *peaks)])
    counts = tally(trial.refused), tally(trial.left), f"{server.metric('handlerkit_preempt'):,.0f}"
    table(("Invalid, refused", "Left before the end", "Preemptions"), [counts])


def _asks(adapters: Sequence[str | None], size: float) -> dict[str, list[Ask]]:
    """The different requests of each kind. They are few, since each must also be sent alone."""
    count = functools.partial(scaled, size=size)
    lengths = itertools.cycle((32, 64, 96))
    kinds = {
        "long stream": [Ask(story(number), count(160)) for number in range(count(4))],
        "stream": [Ask(story(4 + number), count(next(lengths))) for number in range(count(9))],
        "high limit": [Ask(question(number), 7000, stop=SENTENCE_ENDS) for number in range(count(4))],
        "long prompt": [Ask(document(count(1500), seed), count(16)) for seed in range(2)],
        "batch": [Ask(question(4 + number), 8) for number in range(count(16))],
    }
    in_turn = itertools.cycle(adapters)
    asks = {kind: [replace(ask, adapter=next(in_turn)) for ask in each] for kind, each in kinds.items()}
    return asks | {"leaves": asks["long prompt"] + asks["stream"], "bad": asks["stream"]}
