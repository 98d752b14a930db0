"""The chat starter on SmolLM2-135M-Instruct writes free stories, beside plain transformers and llama.cpp."""

import argparse
import functools

from handlerkit.local import LocalEndpoint

from .clients import CLIENTS, Ask
from .measure import BASELINE, scaled
from .samples import downloaded, story
from .servers import ENGINES
from .throughput import compare, write_plainly

NEW_TOKENS = 64


def run(args: argparse.Namespace) -> None:
    servers = args.fleet.chat(args.engine or ENGINES) | args.fleet.peer()
    sides = {name: server.write for name, server in servers.items()}
    work = [Ask(story(number), scaled(NEW_TOKENS, args.size)) for number in range(scaled(CLIENTS, args.size))]
    with LocalEndpoint(BASELINE, variables={"BASELINE": "causal", "BASE_MODEL": downloaded()}) as plain:
        compare(functools.partial(write_plainly, plain), sides, work, args.rounds)
