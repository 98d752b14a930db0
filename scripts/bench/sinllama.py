"""sinllama_mcq on SmolLM2-135M with two LoRAs, 64 greedy tokens, against bfloat16 with the last adapter unmerged."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from handlerkit import output
from handlerkit.interface import describe
from handlerkit.local import LocalEndpoint

from .measure import BASELINE, example, handler, interleave, peak_mb, table
from .samples import smollm_stack

BATCH, ROUNDS = 8, 8
PARAMETERS = {"max_new_tokens": 64, "repetition_penalty": 1.1}


def run(args: argparse.Namespace) -> None:
    interface = describe(handler("sinllama_mcq"))
    assert interface
    template = interface["settings"]["PROMPT_TEMPLATE"]["default"]
    passages = [f"{number}. {example('sinllama_mcq')['inputs']}" for number in range(1, BATCH + 1)]
    with tempfile.TemporaryDirectory() as folder:
        variables = smollm_stack(Path(folder))
        with (
            LocalEndpoint(BASELINE, variables={"BASELINE": "adapters", **variables}) as plain,
            LocalEndpoint(handler("sinllama_mcq"), variables=variables) as ours,
        ):

            def write(inputs: str | list[str]) -> Any:
                # Random adapters never write a valid question, so the default would generate everything twice.
                return ours({"inputs": inputs, "parameters": {**PARAMETERS, "temperature": 0, "constrain": "never"}})

            timings = interleave(
                {
                    "plain": lambda each: plain(
                        {"inputs": template.replace("{passage}", each), "parameters": PARAMETERS}
                    ),
                    "alone": write,
                    "batch": lambda _: write(passages),
                },
                passages[:ROUNDS],
            )
            peaks = {"plain": peak_mb(plain), "alone": peak_mb(ours), "batch": peak_mb(ours)}
    replies = {name: [item for reply in timings[name].replies for item in reply] for name in ("alone", "batch")}
    tokens = {name: [item["usage"]["completion_tokens"] for item in items] for name, items in replies.items()}
    tokens["plain"] = [reply["tokens"] for reply in timings["plain"].replies]
    per_token = {name: sum(side.seconds) / sum(tokens[name]) for name, side in timings.items()}
    labels = {"plain": "plain transformers and PEFT", "alone": "sinllama_mcq", "batch": f"in a batch of {BATCH}"}
    table(
        ("Side", "A passage", "Mean tokens", "Speed a token", "Peak"),
        [
            (
                label,
                f"{sum(timings[name].seconds) / len(tokens[name]):.2f} s",
                f"{sum(tokens[name]) / len(tokens[name]):.0f}",
                f"{per_token['plain'] / per_token[name]:.2f}x",
                f"{peaks[name]:,.0f} MB",
            )
            for name, label in labels.items()
        ],
    )
    same = sum(alone == batched for alone, batched in zip(replies["alone"], replies["batch"], strict=False))
    output.result(f"{same} of {len(replies['alone'])} replies are the same in the batch as alone.")
