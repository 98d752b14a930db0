"""The scheduler of a model that reads and writes text alone."""

from ..env import DecoderSettings
from ..stack import Stack
from .scheduler import Scheduler
from .start import start_scheduler


def start_decoder(stack: Stack, settings: DecoderSettings) -> Scheduler:
    return start_scheduler(stack, settings)
