"""What a start costs: a baked stack, teapot's conversion, and the private runtime. Models are already downloaded."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from handlerkit.errors import RequestFailed
from handlerkit.local import LocalEndpoint
from handlerkit.workspace.bundle import build_bundle

from .measure import ROOT, handler, interleave, table
from .samples import smollm_stack

ROUNDS, REQUESTS = 3, 2000
# The first request is included, since weights that are only mapped at start-up are read then.
TIME_START = """
import sys, time
import peft, torch, transformers.models.llama.modeling_llama, transformers.models.t5.modeling_t5
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer
import handler, model
started = time.perf_counter()
handler.EndpointHandler(".")({"inputs": "a", "max_new_tokens": 1, "constrain": "never"})
print(time.perf_counter() - started)
"""


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _baked(folder)
        _conversion(folder)
        _private_runtime(folder)


def _baked(folder: Path) -> None:
    stack = smollm_stack(folder)
    bake = [sys.executable, "-m", "handlerkit", "bake", "sinllama_mcq", "--out", str(folder / "baked")]
    subprocess.run(bake, cwd=ROOT, env={**os.environ, **stack}, stdout=2, check=True)
    sides = {"resize and merge at start": stack, "baked": {"BASE_MODEL": str(folder / "baked")}}
    _compare_starts("sinllama_mcq", "SmolLM2-135M and two LoRAs", sides)


def _conversion(folder: Path) -> None:
    model = {"BASE_MODEL": "google/flan-t5-base"}
    sides = {
        "`ENGINE=torch`": model | {"ENGINE": "torch"},
        "int8, converted at start": model | {"HANDLER_CACHE": str(folder / "cache-{round}")},
        "int8, from the cache": model | {"HANDLER_CACHE": str(folder / "cache-0")},
        "`PRECISION=exact`": model | {"PRECISION": "exact"},
    }
    LocalEndpoint(handler("teapot"), variables=sides["`ENGINE=torch`"]).close()  # The timed starts cannot download.
    _compare_starts("teapot", "flan-t5-base", sides)


def _compare_starts(name: str, title: str, sides: Mapping[str, Mapping[str, str]]) -> None:
    def start(variables: Mapping[str, str], number: int) -> float:
        # Offline, so that the Hub's latency is not counted.
        environ = {**os.environ, "HF_HUB_OFFLINE": "1"}
        environ |= {key: value.replace("{round}", str(number)) for key, value in variables.items()}
        return float(subprocess.check_output([sys.executable, "-c", TIME_START], cwd=bundle, env=environ))

    with build_bundle(handler(name)).staged() as bundle:
        timings = interleave({side: partial(start, each) for side, each in sides.items()}, range(ROUNDS), warm=False)
    seconds = {side: statistics.median(each.replies) for side, each in timings.items()}
    first = next(iter(seconds.values()))
    rows = [(side, f"{each:.2f} s", f"{first / each:.2f}x") for side, each in seconds.items()]
    table((title, "Start and first token, imports aside", "Speed"), rows)


def _private_runtime(folder: Path) -> None:
    def start(runtime: str, number: int) -> LocalEndpoint:
        cache = {"HANDLER_CACHE": str(folder / f"{runtime}-{number}")}
        return LocalEndpoint(handler("teapot"), demo=True, variables={"HANDLER_RUNTIME": runtime, **cache})

    def start_and_stop(runtime: str, number: int) -> None:
        start(runtime, number).close()

    runtimes = ("host", "private")
    cold = interleave({each: partial(start_and_stop, each) for each in runtimes}, range(ROUNDS), warm=False)
    with start("host", 0) as host, start("private", 0) as private:
        trips = [(_round_trip(host), _round_trip(private)) for _ in range(REQUESTS)]
    medians = [statistics.median(side) * 1000 for side in zip(*trips, strict=True)]
    table(
        ("teapot's demo", "Cold start, empty cache", "A request that the handler refuses at once"),
        [
            (f"`{each}`", f"{cold[each].median:.1f} s", f"{ms:.2f} ms")
            for each, ms in zip(runtimes, medians, strict=True)
        ],
    )


def _round_trip(endpoint: LocalEndpoint) -> float:
    """A 2 kB request that crosses to the handler and back with no model work, whose noise would hide the cost."""
    started = time.perf_counter()
    try:
        endpoint({"inputs": {"context": "x" * 2000, "question": "?", "top_p": 7}})
    except RequestFailed:
        return time.perf_counter() - started
    raise AssertionError("top_p 7 was accepted")
