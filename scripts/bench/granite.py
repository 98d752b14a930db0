"""The chat starter on granite-4.0-350m writes free stories for one client, beside plain transformers."""

import argparse
import functools
from contextlib import ExitStack

from handlerkit.local import LocalEndpoint

from .clients import Ask, same_texts
from .measure import BASELINE, against, scaled, table
from .samples import downloaded, story
from .servers import ONNX_RUNTIME, chat_server, label, start
from .throughput import PLAIN, Side, alone, describe, write_plainly

GRANITE = "ibm-granite/granite-4.0-350m"
REQUESTS, NEW_TOKENS = 6, 32


def run(args: argparse.Namespace) -> None:
    work = [Ask(story(number), scaled(NEW_TOKENS, args.size)) for number in range(scaled(REQUESTS, args.size))]
    model = downloaded(GRANITE)
    with ExitStack() as stack:
        plain = stack.enter_context(LocalEndpoint(BASELINE, variables={"BASELINE": "causal", "BASE_MODEL": model}))
        engines = args.engine or ONNX_RUNTIME
        servers = start(stack, {label(each): chat_server(each, BASE_MODEL=model) for each in engines})
        sides: dict[str, Side] = {name: server.write for name, server in servers.items()}
        speeds = alone({PLAIN: functools.partial(write_plainly, plain), **sides}, work, args.rounds)

    base = speeds.pop(PLAIN)
    rows = [(PLAIN, f"{base.rate:.1f}", "")]
    for name, speed in speeds.items():
        rows.append((name, against(speed.rate, base.rate), same_texts(speed.replies, base.replies)))
    table(("granite-4.0-350m", "Tokens a second", "Same text"), rows)
    describe(base.replies)
