"""An 8-token request alone, and behind another client's batch of 256."""

import argparse
import http.client
import json
import statistics
from contextlib import closing

from .clients import Ask, batch_body, crowd
from .measure import milliseconds, scaled, table
from .samples import question, story
from .servers import ONNX_RUNTIME, Server, wait_until

SHORT = Ask(question(0), 8)
BATCH_ITEMS, BATCH_TOKENS = 256, 64


def run(args: argparse.Namespace) -> None:
    batch = [Ask(story(number), BATCH_TOKENS) for number in range(scaled(BATCH_ITEMS, args.size))]
    rows = []
    for name, server in args.fleet.chat(args.engine or ONNX_RUNTIME).items():
        server.write(SHORT)
        rounds = [(_time_short(server), *_time_behind(server, batch)) for _ in range(args.rounds)]
        alone, *behind = map(statistics.median, zip(*rounds, strict=True))
        rows.append((name, milliseconds(alone), *(f"{milliseconds(each)} ({each / alone:.1f}x)" for each in behind)))
    table(("Engine", "Alone", "Sent as the batch starts", "Sent again after that"), rows)


def _time_short(server: Server) -> float:
    return crowd(server.write, [SHORT]).seconds


def _time_behind(server: Server, batch: list[Ask]) -> tuple[float, float]:
    """The batch's client leaves once both are measured."""
    url = server.http.base_url
    with closing(http.client.HTTPConnection(url.host, url.port)) as connection:
        connection.request("POST", "/", json.dumps(batch_body(batch)), {"Content-Type": "application/json"})
        wait_until(server.is_generating)
        seconds = _time_short(server), _time_short(server)
    wait_until(lambda: not server.is_generating())
    return seconds
