"""A job's tokens do not depend on who joins, leaves or is cancelled beside it, on any engine."""

from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.engines.eager.engine import TorchEngine
from common.engines.ort.decoder import DecoderEngine
from common.engines.ort.t5 import T5Engine
from common.generate import Job
from common.manifest import Adapter, Model
from common.request import GenerationRequest
from common.stack import load_stack
from support import stacks
from support.engines import decoder, random_ids, scheduler_of
from support.tiny import t5

pytestmark = pytest.mark.slow


@dataclass
class Plan:
    text: int  # Prompts of one text open alike, so they share prefixes.
    length: int
    new_tokens: int
    seed: int | None  # None is greedy.
    adapters: tuple
    next_joins_at: int
    cancelled_at: int | None


PLANS = st.builds(
    Plan,
    text=st.integers(0, 1),
    length=st.sampled_from([1, 2, 7, 30, 64, 65, 66, 140]),
    new_tokens=st.sampled_from([1, 2, 5, 12, 20]),
    seed=st.none() | st.integers(0, 9),
    adapters=st.sampled_from([(), ("a",), ("b",), ("a", "b")]),
    next_joins_at=st.integers(1, 6),
    cancelled_at=st.none() | st.integers(1, 8),
)


def with_adapters(folder):
    base = stacks.llama(folder / "base")
    stacks.train(base, folder / "a", seed=1, lora_alpha=64)
    stacks.train(base, folder / "b", seed=2, lora_alpha=64, modules_to_save=["lm_head"])
    declared = [Adapter(name=name, source=str(folder / name), merge=False) for name in "ab"]
    stack = load_stack(Model(base=str(folder / "base"), adapters=declared, device_map="cpu"), folder, {})
    return stack.model, lambda prefixes: TorchEngine(stack.model, stack.switch, prefixes)


def with_graphs(model, prefixes):
    engine = TorchEngine(model, None, prefixes)
    engine.capture_graphs(512)
    return engine


KINDS = {
    "torch": (decoder, lambda model, prefixes: TorchEngine(model, None, prefixes)),
    "torch-window": (lambda: decoder("Mistral", sliding_window=8), lambda model, _: TorchEngine(model)),
    "torch-graphs": (decoder, with_graphs),
    "torch-t5": (t5, lambda model, _: TorchEngine(model)),
    "ort-exact": (decoder, lambda model, prefixes: DecoderEngine(model, "exact", prefixes)),
    "ort-int8": (decoder, lambda model, prefixes: DecoderEngine(model, "int8", prefixes)),
    "ort-t5": (t5, lambda model, _: T5Engine(model, int8=False)),
}


@pytest.fixture(scope="module", params=[*KINDS, "adapters"])
def schedulers(request, tmp_path_factory):
    """One that is shared, one that only ever has one job and keeps no prefixes, and whether they take adapters."""
    folder = tmp_path_factory.mktemp("engines")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HANDLER_CACHE", str(folder))
        if request.param == "adapters":
            model, build = with_adapters(folder)
            engines = [build(256), build(0)]
        else:
            build_model, build = KINDS[request.param]
            model = build_model()
            engines = [build(model, 256), build(model, 0)]
    return *(scheduler_of(engine, model, 512) for engine in engines), request.param == "adapters"


def job_of(plan, takes_adapters):
    temperature = 0 if plan.seed is None else 1.5
    request = GenerationRequest(max_new_tokens=plan.new_tokens, temperature=temperature, seed=plan.seed)
    job = Job(request, random_ids(140, plan.text)[: plan.length])
    if takes_adapters:
        job.adapters = plan.adapters
    return job


def play(scheduler, plans, takes_adapters):
    """Each job brings in the next, and cancels itself, from the scheduler's thread: so at exactly the planned step."""
    writings = {}

    def submit(index):
        def at_each_token(ids):
            if len(ids) == plans[index].next_joins_at:
                submit(index + 1)
            if len(ids) == plans[index].cancelled_at and index in writings:
                writings[index].cancel()

        if index < len(plans) and index not in writings:
            job = job_of(plans[index], takes_adapters)
            job.stop = at_each_token
            writings[index] = scheduler.submit(job)

    for index in range(len(plans)):
        submit(index)  # If the one before ended too early to.
        tokens = []
        with suppress(CancelledError):
            for written in writings[index]:
                tokens.append(written.token)
        yield tokens


@settings(max_examples=25)
@given(plans=st.lists(PLANS, min_size=2, max_size=6))
def test_a_job_writes_what_it_would_alone(schedulers, plans):
    shared, alone, takes_adapters = schedulers
    together = list(play(shared, plans, takes_adapters))
    for plan, tokens in zip(plans, together, strict=True):
        expected = [written.token for written in alone.submit(job_of(plan, takes_adapters))]
        if plan.cancelled_at:
            expected = expected[: max(plan.cancelled_at, len(tokens))]
        assert tokens == expected
