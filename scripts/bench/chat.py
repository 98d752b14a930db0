"""The chat starter on SmolLM2-135M-Instruct, greedy, through OpenAI's route of the bundle's own server."""

import argparse
import functools
from contextlib import ExitStack

from handlerkit.local import LocalEndpoint

from .measure import BASELINE
from .samples import SMOLLM, essay_question
from .servers import CHAT_STARTER, Client, served
from .throughput import NO_PREFIXES, VARIANTS, Ask, Side, Written, asks, compare


def run(args: argparse.Namespace) -> None:
    with ExitStack() as stack:
        plain = stack.enter_context(LocalEndpoint(BASELINE, variables={"BASELINE": "causal", "BASE_MODEL": SMOLLM}))
        sides: dict[str, Side] = {}
        for name, variables in VARIANTS.items():
            server = stack.enter_context(served(CHAT_STARTER, **variables, **NO_PREFIXES))
            sides[name] = functools.partial(_complete, server, "/v1")
        for url in args.peer or ():
            sides[url] = functools.partial(_complete, Client(url), "")
        work = asks([essay_question(seed) for seed in range(args.requests)])
        compare(functools.partial(_write_plainly, plain), sides, work)


def _complete(client: Client, prefix: str, ask: Ask) -> Written:
    body = {"messages": _messages(ask), "max_tokens": ask.most_tokens, "temperature": 0}
    reply = client.post(f"{prefix}/chat/completions", body)
    text, usage = reply["choices"][0]["message"]["content"], reply["usage"]
    return Written(text.strip(), usage["completion_tokens"], usage["prompt_tokens"])


def _write_plainly(plain: LocalEndpoint, ask: Ask) -> Written:
    return Written(**plain({"inputs": _messages(ask), "parameters": {"max_new_tokens": ask.most_tokens}}))


def _messages(ask: Ask) -> list[dict[str, str]]:
    return [{"role": "user", "content": ask.text}]
