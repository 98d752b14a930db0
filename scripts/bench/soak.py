"""1,000 mixed good and bad requests of varying size to each handler's demo, with its memory along the way."""

import argparse
import base64
import random
import statistics
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from handlerkit.errors import RequestFailed
from handlerkit.local import LocalEndpoint

from .measure import example, handler, memory_mb, table
from .samples import prose, tone

REQUESTS, PARTS = 1000, 4

# A good `inputs` of a size from 1 to 40, and the share of requests that are good: lower where one takes seconds.
GOOD: dict[str, tuple[Callable[[int], Any], float]] = {
    "teapot": (
        lambda size: [{"context": prose(size, n), "question": "Who built it?"} for n in range(1 + size % 2)],
        0.5,
    ),
    "sinllama_mcq": (lambda size: {"passage": prose(size), "max_new_tokens": 40}, 0.5),
    "vision_chat": (lambda size: {**example("vision_chat")["inputs"], "text": prose(1 + size // 10)}, 0.1),
    "audio_flamingo": (lambda size: {"audio_base64": tone(size / 8), "think_mode": size % 2 == 1}, 0.5),
    "nemotron_voicechat": (lambda size: {"audio_base64": tone(size / 40), "max_reply_seconds": 0.5}, 0.2),
}


def run(args: argparse.Namespace) -> None:
    header = ("Handler", "Good answered", "Bad refused", "Median memory in each quarter, MB")
    table(header, map(_soak, args.handler or GOOD))


def _soak(name: str) -> list[str]:
    chance, (make, share) = random.Random(0), GOOD[name]
    outcomes: dict[bool, list[bool]] = {True: [], False: []}
    memory = []
    with LocalEndpoint(handler(name), demo=True, variables={"MAX_NEW_TOKENS": "8"}) as endpoint:
        pid = endpoint.child.pid
        for _ in tqdm(range(REQUESTS), name, leave=False, disable=None):
            good, inputs = chance.random() < share, make(chance.randint(1, 40))
            try:
                endpoint({"inputs": inputs} if good else _spoil(inputs, chance))
                outcomes[good].append(good)
            except RequestFailed as error:
                outcomes[good].append(not good and isinstance(error.__cause__, ValueError))
            memory.append(memory_mb(endpoint.child.pid))
        assert endpoint.child.pid == pid, "The handler was restarted, which would hide a leak."
    size = REQUESTS // PARTS
    quarters = [f"{statistics.median(memory[at : at + size]):,.0f}" for at in range(0, REQUESTS, size)]
    return [name, *(f"{sum(each)} of {len(each)}" for each in outcomes.values()), " / ".join(quarters)]


def _spoil(inputs: Any, chance: random.Random) -> Any:
    item, noise = inputs[0] if isinstance(inputs, list) else inputs, base64.b64encode(chance.randbytes(50_000)).decode()
    bad: list[Any] = [
        ["inputs"],
        {"inputs": None},
        {"inputs": [item, 7]},
        {"inputs": [item] * 257} if len(str(item)) < 10_000 else {"inputs": [{}] * 257},
        {"inputs": item, "parameters": {"temperature": "hot"}},
        {"inputs": item, "parameters": {"max_new_tokens": 10**6}},
    ]
    bad += [{"inputs": {**item, media: noise}} for media in ("image", "audio_base64") if media in item]
    return chance.choice(bad)
