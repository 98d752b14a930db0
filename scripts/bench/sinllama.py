"""sinllama_mcq on SmolLM2-135M with two LoRAs, greedy, through the bundle's own server."""

import argparse
import functools
import tempfile
from contextlib import ExitStack
from pathlib import Path

from handlerkit.local import LocalEndpoint
from handlerkit.workspace.shipped import describe

from .measure import BASELINE, handler
from .samples import prose, smollm_stack
from .servers import Client, served
from .throughput import NO_PREFIXES, VARIANTS, Ask, Side, Written, asks, compare

PENALTY = {"repetition_penalty": 1.1}
PASSAGE_SENTENCES = 6


def run(args: argparse.Namespace) -> None:
    sinllama = handler("sinllama_mcq")
    interface = describe(sinllama)
    assert interface
    template = interface["settings"]["PROMPT_TEMPLATE"]["default"]
    with ExitStack() as stack:
        weights = smollm_stack(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        plain = stack.enter_context(LocalEndpoint(BASELINE, variables={"BASELINE": "adapters", **weights}))
        sides: dict[str, Side] = {}
        for name, variables in VARIANTS.items():
            server = stack.enter_context(served(sinllama.folder, **weights, **variables, **NO_PREFIXES))
            sides[name] = functools.partial(_write, server)
        work = asks([prose(PASSAGE_SENTENCES, seed) for seed in range(args.requests)])
        compare(functools.partial(_write_plainly, plain, template), sides, work)


def _write(client: Client, ask: Ask) -> Written:
    # Random adapters never write a valid question, so the default would generate everything twice.
    parameters = {**PENALTY, "max_new_tokens": ask.most_tokens, "temperature": 0, "constrain": "never"}
    (reply,) = client.post("/", {"inputs": ask.text, "parameters": parameters})
    return Written(reply["generated_text"], reply["usage"]["completion_tokens"], reply["usage"]["prompt_tokens"])


def _write_plainly(plain: LocalEndpoint, template: str, ask: Ask) -> Written:
    parameters = {**PENALTY, "max_new_tokens": ask.most_tokens}
    return Written(**plain({"inputs": template.replace("{passage}", ask.text), "parameters": parameters}))
