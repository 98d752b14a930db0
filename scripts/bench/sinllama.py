"""sinllama_mcq on SmolLM2-135M with two LoRAs, greedy, through the bundle's own server."""

import argparse
import functools
import tempfile
from contextlib import ExitStack
from pathlib import Path

from handlerkit.local import LocalEndpoint
from handlerkit.workspace.shipped import describe

from .clients import CLIENTS, Ask, Client, Written
from .measure import BASELINE, handler, scaled
from .samples import prose, smollm_stack
from .servers import ENGINES, label, served, start
from .throughput import Side, compare

PENALTY = {"repetition_penalty": 1.1}
PASSAGE_SENTENCES, NEW_TOKENS = 6, 64
NO_PREFIXES = {"PREFIX_CACHE_TOKENS": "0"}  # Requests are sent more than once, which must not help.


def run(args: argparse.Namespace) -> None:
    sinllama = handler("sinllama_mcq")
    interface = describe(sinllama)
    assert interface
    template = interface["settings"]["PROMPT_TEMPLATE"]["default"]
    with ExitStack() as stack:
        weights = smollm_stack(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        plain = stack.enter_context(LocalEndpoint(BASELINE, variables={"BASELINE": "adapters", **weights}))
        variables = {label(engine): ENGINES[engine] | weights | NO_PREFIXES for engine in args.engine or ENGINES}
        servers = start(stack, {name: served(sinllama.folder, each) for name, each in variables.items()})
        sides: dict[str, Side] = {name: functools.partial(_write, server) for name, server in servers.items()}
        passages = [prose(PASSAGE_SENTENCES, seed) for seed in range(scaled(CLIENTS, args.size))]
        work = [Ask(passage, scaled(NEW_TOKENS, args.size)) for passage in passages]
        compare(functools.partial(_write_plainly, plain, template), sides, work, args.rounds)


def _write(client: Client, ask: Ask) -> Written:
    # Random adapters never write a valid question, so the default would generate everything twice.
    parameters = {**PENALTY, "max_new_tokens": ask.most_tokens, "temperature": 0, "constrain": "never"}
    (reply,) = client.post("/", {"inputs": ask.text, "parameters": parameters})
    return Written(reply["generated_text"], reply["usage"]["completion_tokens"], reply["usage"]["prompt_tokens"])


def _write_plainly(plain: LocalEndpoint, template: str, ask: Ask) -> Written:
    parameters = {**PENALTY, "max_new_tokens": ask.most_tokens}
    return Written(**plain({"inputs": template.replace("{passage}", ask.text), "parameters": parameters}))
