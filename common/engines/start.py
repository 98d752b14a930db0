"""A stack's scheduler, which all of a handler's requests share."""

import logging

from .. import machine
from ..env import EngineSettings
from ..stack import Stack
from .eager.engine import TorchEngine
from .engine import Engine, Unsupported
from .meter import METERS
from .scheduler import Scheduler
from .token_rules import TokenRules, end_ids

__all__ = ["start_scheduler"]

log = logging.getLogger("handlerkit")


def start_scheduler(stack: Stack, settings: EngineSettings, engine: Engine | None = None) -> Scheduler:
    """On torch, unless another `engine` is given."""
    model = stack.model
    engine = engine or _torch_engine(stack, settings)
    ends = end_ids(model, stack.tokenizer)
    scheduler = Scheduler(engine, ends, TokenRules.of(model), settings.max_batch_tokens, settings.drafts)
    scheduler.meter.adapters = tuple(adapter.name for adapter in stack.plan.adapters if adapter.merge is False)
    METERS.add(scheduler.meter)
    return scheduler


def _torch_engine(stack: Stack, settings: EngineSettings) -> TorchEngine:
    engine = TorchEngine(stack.model, stack.switch, settings.prefix_cache_tokens)
    if stack.switch:
        stack.switch.log_those_apart()
    if settings.cuda_graphs:
        try:
            engine.capture_graphs(settings.max_batch_tokens)
            log.info("Decoding on a static cache (CUDA_GRAPHS).")
        except Unsupported as reason:
            log.warning("CUDA_GRAPHS is on, but this model runs without them: %s", reason.problem)
    machine.dismiss_torch_threads()
    return engine
