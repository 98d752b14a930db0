"""Time, and memory above the idle handler's, at the usual size and at ten times that, on each handler's demo."""

import argparse
from collections.abc import Callable
from typing import Any

from handlerkit.local import LocalEndpoint

from .measure import handler, interleave, memory_mb, peak_mb, reset_peak, table
from .samples import prose, tone

ROUNDS = 3
QUESTION = "Who built the bridge?"

# For each handler: what grows from which usual size, and the request at a multiple of that.
CASES: dict[str, dict[str, Callable[[int], Any]]] = {
    "teapot": {
        "context, 30 sentences": lambda n: {"context": prose(30 * n), "question": QUESTION},
        "context, 1,500 sentences": lambda n: {"context": prose(1500 * n), "question": QUESTION},
        "batch, 8 items": lambda n: [{"context": prose(10, seed), "question": QUESTION} for seed in range(8 * n)],
    },
    "sinllama_mcq": {
        "passage, 10 sentences": lambda n: prose(10 * n),
        "batch, 8 items": lambda n: [prose(3, seed) for seed in range(8 * n)],
    },
    "audio_flamingo": {"audio, 30 s": lambda n: {"audio_base64": tone(30 * n)}},
    "nemotron_voicechat": {"audio, 5 s": lambda n: {"audio_base64": tone(5 * n), "max_reply_seconds": 0}},
}
VARIABLES = {
    "TEMPERATURE": "0",
    "CONSTRAIN": "never",
    "MALLOC_MMAP_THRESHOLD_": "131072",  # glibc then returns large blocks at once, so each case starts from idle.
}


def run(args: argparse.Namespace) -> None:
    rows = []
    for name in [each for each in CASES if each in (args.handler or CASES)]:
        length = {} if name == "nemotron_voicechat" else {"MAX_NEW_TOKENS": "16"}
        with LocalEndpoint(handler(name), demo=True, variables=VARIABLES | length) as endpoint:
            rows += [(name, case, *_grow(endpoint, make)) for case, make in CASES[name].items()]
    table(("Handler", "Usual size", "Time", "At 10x", "Ratio", "Memory", "At 10x"), rows)


def _grow(endpoint: LocalEndpoint, make: Callable[[int], Any]) -> list[str]:
    small, large = bodies = [{"inputs": make(multiple)} for multiple in (1, 10)]
    endpoint(small)
    idle, memory = memory_mb(endpoint.child.pid), []
    for body in bodies:
        reset_peak(endpoint.child.pid)
        endpoint(body)
        memory.append(f"{max(0, peak_mb(endpoint.child.pid) - idle):,.0f} MB")
    sides = {"usual": lambda _: endpoint(small), "tenfold": lambda _: endpoint(large)}
    usual, tenfold = (each.median for each in interleave(sides, range(ROUNDS), warm=False).values())
    return [f"{usual:.2f} s", f"{tenfold:.2f} s", f"{tenfold / usual:.1f}x", *memory]
