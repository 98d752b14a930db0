"""Starts a text-only model's scheduler: on ONNX Runtime if that supports the model, otherwise on torch."""

import logging
from collections.abc import Callable
from typing import Any

from ..env import DecoderSettings
from ..stack import Stack
from .engine import Engine, Unsupported
from .scheduler import Scheduler
from .start import start_scheduler

__all__ = ["start_decoder"]

log = logging.getLogger("handlerkit")

Convert = Callable[[Any, DecoderSettings], Engine]


def start_decoder(stack: Stack, settings: DecoderSettings, convert: Convert | None = None) -> Scheduler:
    """For a model other than a Llama or a T5, `convert` builds its ONNX Runtime engine, or raises `Unsupported`."""
    reason = "ENGINE is torch."
    if settings.engine == "auto":
        try:
            engine = convert(stack.model, settings) if convert else _convert_decoder(stack, settings)
            log.info("Engine: ONNX Runtime, %s", settings.precision)
            scheduler = start_scheduler(stack, settings, engine)
            scheduler.spare_the_cores()
            return scheduler
        except (Unsupported, ImportError) as error:
            reason = f"ONNX Runtime cannot take this model: {error}"
    log.info("Engine: torch, because %s", reason)
    return start_scheduler(stack, settings)


def _convert_decoder(stack: Stack, settings: DecoderSettings) -> Engine:
    # These imports come late, since a handler for a GPU may leave ONNX Runtime out.
    if stack.model.config.is_encoder_decoder:
        from .ort.t5 import T5Engine

        return T5Engine(stack.model, int8=settings.precision == "int8")

    from .ort import llama
    from .ort.decoder import DecoderEngine
    from .ort.lora import Adapters

    llama.require_supported(stack.model)  # Before the adapters, which may be on layers that no Llama has.
    adapters = Adapters(stack) if stack.attached else None
    return DecoderEngine(stack.model, settings.precision, settings.prefix_cache_tokens, adapters)
