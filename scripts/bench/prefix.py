"""The first token of a second chat turn on a history of 1,000 tokens, with the prefix cache and without it."""

import argparse
import json
import statistics
import time
from typing import Any

from .measure import table
from .samples import prose
from .servers import CHAT_STARTER, Client, served
from .throughput import NO_PREFIXES, VARIANTS

CHAT = "/v1/chat/completions"
ROUNDS, HISTORY_SENTENCES, NEW_TOKENS = 5, 84, 16


def run(args: argparse.Namespace) -> None:
    header = ("Engine", "Prompt tokens", "Read again", "From the cache", "Sooner", "Same text")
    table(header, map(_row, VARIANTS, VARIANTS.values()))


def _row(name: str, variables: dict[str, str]) -> list[object]:
    with served(CHAT_STARTER, **variables) as cached, served(CHAT_STARTER, **variables, **NO_PREFIXES) as uncached:
        slow, fast, same = [], [], 0
        for seed in range(ROUNDS):
            messages = [{"role": "user", "content": f"{prose(HISTORY_SENTENCES, seed)}\nWhat is this about?"}]
            first = cached.post(CHAT, {"messages": messages, "max_tokens": NEW_TOKENS})
            messages.append({"role": "assistant", "content": first["choices"][0]["message"]["content"]})
            messages.append({"role": "user", "content": "Tell me more."})
            again, expected, tokens = _stream(uncached, messages)
            reused, text, _ = _stream(cached, messages)
            slow.append(again)
            fast.append(reused)
            same += text == expected
    medians = [statistics.median(slow), statistics.median(fast)]
    times = [f"{each * 1000:,.0f} ms" for each in medians]
    return [name, f"{tokens:,}", *times, f"{medians[0] / medians[1]:.1f}x", f"{same} of {ROUNDS}"]


def _stream(client: Client, messages: list[Any]) -> tuple[float, str, int]:
    """The seconds to the first text, all the text, and the prompt's tokens."""
    body = {"messages": messages, "max_tokens": NEW_TOKENS, "stream": True, "stream_options": {"include_usage": True}}
    times, texts = [], []
    started = time.perf_counter()
    with client.http.stream("POST", CHAT, json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if not line.startswith("data: {"):
                continue
            match chunk := json.loads(line.removeprefix("data: ")):
                case {"choices": [{"delta": {"content": text}}]} if text:
                    times.append(time.perf_counter() - started)
                    texts.append(text)
    return times[0], "".join(texts), chunk["usage"]["prompt_tokens"]
