"""Moves a text encoder to ONNX Runtime if that supports it, under whatever head or pooling it has."""

import logging

from .env import EncoderSettings
from .stack import Stack

__all__ = ["convert_encoder"]

log = logging.getLogger("handlerkit")


def convert_encoder(stack: Stack, settings: EncoderSettings) -> bool:
    """Whether `stack.model` now runs on ONNX Runtime. It is called as before, and its torch layers are freed."""
    log.info("Engine: torch, because no graph is written for a %s.", type(stack.model).__name__)
    return False
