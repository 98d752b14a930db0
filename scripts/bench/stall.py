"""A stream's longest gap while another client's long prompt is read, and what the stream costs that read."""

import argparse
import functools
import itertools
import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from .clients import Ask, Written, crowd
from .measure import interleave, milliseconds, scaled, table
from .samples import document, story
from .servers import ONNX_RUNTIME, Server, wait_until

PROMPT_TOKENS = 3000
STREAM = Ask(story(0), 1000)


def run(args: argparse.Namespace) -> None:
    work = [Ask(document(scaled(PROMPT_TOKENS, args.size), seed), 1) for seed in range(args.rounds)]
    servers = args.fleet.chat(args.engine or ONNX_RUNTIME)
    header = ("Engine", "Prompt tokens", "Read alone", "Beside a stream", "Longest gap", "Of the read alone")
    table(header, [(name, *_measure(server, work)) for name, server in servers.items()])


def _measure(server: Server, work: list[Ask]) -> list[str]:
    read_beside = functools.partial(_read_beside_a_stream, server)
    timings = interleave({"alone": server.write, "beside": read_beside}, work, warm=False)
    alone = timings["alone"].median
    beside, gap = map(statistics.median, zip(*timings["beside"].replies, strict=True))
    tokens = timings["alone"].replies[0].prompt_tokens
    slowed = f"{beside:.2f} s ({beside / alone:.2f}x)"
    return [f"{tokens:,}", f"{alone:.2f} s", slowed, milliseconds(gap), f"{gap / alone:.1%}"]


def _read_beside_a_stream(server: Server, ask: Ask) -> tuple[float, float]:
    """The read's seconds, and the stream's longest gap."""
    stream = Written()
    with ThreadPoolExecutor(1) as pool, closing(server.follow(STREAM, stream)) as arrivals:
        next(arrivals)
        read = pool.submit(crowd, server.write, [ask])
        outlasted_the_read = any(read.done() for _ in arrivals)
    assert outlasted_the_read, "The stream ended before the read did."
    wait_until(lambda: not server.is_generating())
    return read.result().seconds, max(later - earlier for earlier, later in itertools.pairwise(stream.arrivals))
