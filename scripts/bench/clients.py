"""What the benchmarks send over HTTP, from one client or from many at once."""

import json
import math
import secrets
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

import httpx2

from .measure import tally

CHAT = "/v1/chat/completions"
CLIENTS = 16
TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Ask:
    """A greedy request. Without a `salt` it gets a new one each time, so the prefix cache never helps a repeat."""

    text: str
    most_tokens: int
    adapter: str | None = None
    stop: tuple[str, ...] = ()
    earlier: tuple[str, ...] = ()  # The turns before `text`, the user's first.
    salt: str | None = None

    def messages(self) -> list[dict[str, str]]:
        turns = enumerate([*self.earlier, self.text])
        return [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in turns]

    def for_openai(self) -> dict[str, Any]:
        return {
            "model": self.adapter or "default",
            "messages": self.messages(),
            "max_tokens": self.most_tokens,
            "temperature": 0,
            "stop": self.stop,
            "cache_salt": self.salt or secrets.token_hex(),
        }


@dataclass
class Written:
    text: str = ""
    tokens: int = 0
    prompt_tokens: int = 0
    arrivals: list[float] = field(default_factory=list)  # Of a stream's pieces, in seconds since it was sent.


class Client:
    """Threads may share it."""

    def __init__(self, url: str) -> None:
        # Idle connections are dropped before a server would drop them, so that none closes as it is reused.
        limits = httpx2.Limits(max_keepalive_connections=None, keepalive_expiry=2)
        self.http = httpx2.Client(base_url=url, timeout=TIMEOUT_SECONDS, limits=limits)

    def post(self, path: str, body: Any) -> Any:
        return self.http.post(path, json=body).raise_for_status().json()

    def write(self, ask: Ask) -> Written:
        reply = self.post(CHAT, ask.for_openai())
        text, usage = reply["choices"][0]["message"]["content"], reply["usage"]
        return Written(text, usage["completion_tokens"], usage["prompt_tokens"])

    def stream(self, ask: Ask, patience: float = math.inf) -> Written:
        """After `patience` seconds it disconnects, and the reply has the text so far and counts no tokens."""
        written = Written()
        timeout = min(patience, TIMEOUT_SECONDS)
        with suppress(httpx2.ReadTimeout), closing(self.follow(ask, written, timeout)) as arrivals:
            for seconds in arrivals:
                if seconds > patience:
                    break
        return written

    def follow(self, ask: Ask, written: Written, timeout: float = TIMEOUT_SECONDS) -> Generator[float, None, None]:
        """Stream into `written`, and yield each piece's arrival. Closing it disconnects."""
        body = ask.for_openai() | {"stream": True, "stream_options": {"include_usage": True}}
        sent = time.perf_counter()
        headers = {"Connection": "close"}  # llama.cpp may close it after a stream, just as it is reused.
        timeouts = httpx2.Timeout(60, read=timeout)
        with self.http.stream("POST", CHAT, json=body, headers=headers, timeout=timeouts) as response:
            for event in _events(response.raise_for_status()):
                match event:
                    case {"error": error}:
                        raise RuntimeError(f"The stream failed: {error}")
                    case {"choices": [{"delta": {"content": text}}]} if text:
                        written.text += text
                        written.arrivals.append(time.perf_counter() - sent)
                        yield written.arrivals[-1]
                    case {"usage": {"completion_tokens": tokens, "prompt_tokens": prompt_tokens}}:
                        written.tokens, written.prompt_tokens = tokens, prompt_tokens


def _events(response: httpx2.Response) -> Iterator[Any]:
    for line in response.iter_lines():
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))


def batch_body(asks: Sequence[Ask]) -> dict[str, Any]:
    """One request to the native route."""
    items = [{"prompt": ask.text, "max_new_tokens": ask.most_tokens, "adapter": ask.adapter} for ask in asks]
    return {"inputs": items, "parameters": {"temperature": 0, "cache_salt": secrets.token_hex()}}


def same_texts(ours: Sequence[Written], theirs: Sequence[Written]) -> str:
    return tally(one.text.strip() == other.text.strip() for one, other in zip(ours, theirs, strict=True))


@dataclass
class Crowd:
    replies: list[Any]
    seconds: float


def crowd(call: Callable[[Any], Any], work: Sequence[Any], clients: int = CLIENTS) -> Crowd:
    """Each client sends the next piece of work as soon as it has its last reply."""
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(call, work))
    return Crowd(replies, time.perf_counter() - started)
