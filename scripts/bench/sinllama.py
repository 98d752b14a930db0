"""sinllama_mcq on SmolLM2-135M with two LoRAs, 64 greedy tokens, against bfloat16 with the last adapter unmerged."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from handlerkit import output
from handlerkit.local import LocalEndpoint
from handlerkit.workspace.interface import describe

from .measure import BASELINE, example, handler, interleave, peak_mb, reset_peak, table
from .samples import smollm_stack

BATCH, TOKENS = 8, 64
PARAMETERS = {"max_new_tokens": TOKENS, "repetition_penalty": 1.1}


def run(args: argparse.Namespace) -> None:
    interface = describe(handler("sinllama_mcq"))
    assert interface
    template = interface["settings"]["PROMPT_TEMPLATE"]["default"]
    with tempfile.TemporaryDirectory() as folder:
        variables = smollm_stack(Path(folder))
        with (
            LocalEndpoint(BASELINE, variables={"BASELINE": "adapters", **variables}) as plain,
            LocalEndpoint(handler("sinllama_mcq"), variables=variables) as ours,
        ):

            def write_plainly(passage: str) -> Any:
                parameters = {**PARAMETERS, "min_new_tokens": TOKENS}
                return [plain({"inputs": template.replace("{passage}", passage), "parameters": parameters})]

            passages = _passages_that_take_every_token(ours)
            reset_peak(ours)
            sides: dict[str, Callable[[str], Any]] = {
                "plain transformers and PEFT": write_plainly,
                "sinllama_mcq": lambda passage: _write(ours, passage),
                f"sinllama_mcq, batch of {BATCH}": lambda _: _write(ours, passages),
            }
            timings = interleave(sides, passages, warm=False)
            peaks = [peak_mb(endpoint) for endpoint in (plain, ours, ours)]
    seconds = [side.median / len(side.replies[0]) for side in timings.values()]
    table(
        ("Side", "A passage", "Speed", "Peak"),
        [
            (name, f"{each:.2f} s", f"{seconds[0] / each:.2f}x", f"{peak:,.0f} MB")
            for name, each, peak in zip(timings, seconds, peaks, strict=True)
        ],
    )
    _, alone, batch = timings.values()
    same = sum(single == [item] for single, item in zip(alone.replies, batch.replies[0], strict=True))
    output.result(f"{same} of {BATCH} replies are the same in the batch as alone.")


def _write(endpoint: LocalEndpoint, inputs: str | list[str]) -> Any:
    # Random adapters never write a valid question, so the default would generate everything twice.
    return endpoint({"inputs": inputs, "parameters": {**PARAMETERS, "temperature": 0, "constrain": "never"}})


def _passages_that_take_every_token(endpoint: LocalEndpoint) -> list[str]:
    """The handler has no `min_new_tokens`, and a reply that ends early would flatter it."""
    tried = [f"{number}. {example('sinllama_mcq')['inputs']}" for number in range(1, 4 * BATCH)]
    replies = _write(endpoint, tried)
    found = [passage for passage, reply in zip(tried, replies, strict=True) if reply["finish_reason"] == "length"]
    assert len(found) >= BATCH, f"Only {len(found)} passages take {TOKENS} tokens."
    return found[:BATCH]
