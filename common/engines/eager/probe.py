"""Tries a decoder on a few tokens, since nothing that it declares says whether it can be read in chunks."""

import logging
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from ... import machine
from ...errors import Fault
from ..engine import Prompt, Unsupported
from .cache import Layer
from .past import Past, forward
from .solo import Solo

log = logging.getLogger("handlerkit")

IDS = [5, 6, 7, 8]
ROUNDING = 0.05  # Of the scores' norm. It lets 16 bits pass, but no mask that looks ahead.


@dataclass
class Traits:
    takes_chunks: bool = False
    is_ragged: bool = False  # Its layers hand their cache straight to our attention.
    windows: list[int | None] = field(default_factory=list)  # Of each layer.
    first_position: torch.Tensor = field(default_factory=lambda: torch.zeros(1, 1))

    def empty(self, expected: int, device: torch.device) -> Past:
        return Past([Layer(window, expected) for window in self.windows], [0], self.first_position.to(device))


_known: weakref.WeakKeyDictionary[Any, dict[str, Traits]] = weakref.WeakKeyDictionary()


def traits_of(model: Any) -> Traits:
    """It is remembered, since every call of `generate` has an engine of its own."""
    if model.config.is_encoder_decoder:
        return Traits()
    by_attention = _known.setdefault(model, {})
    attention = model.config.get_text_config()._attn_implementation
    if attention not in by_attention:
        by_attention[attention] = _probe(model)
    return by_attention[attention]


def _probe(model: Any) -> Traits:
    traits = Traits()
    try:
        solo = Solo(model, Prompt(IDS, len(IDS) + 1), {})
        expected = solo.prefill()
        whole = Past.of(solo, model)
        traits.windows = [layer.window for layer in whole.layers]
        traits.first_position = whole.positions - len(IDS)

        chunked = traits.empty(len(IDS), model.device)
        forward(model, [chunked], [IDS[:2]], scored=0)
        scores = forward(model, [chunked], [IDS[2:]])[0, 0].to(expected.device)
        writable = expected > torch.finfo(model.dtype).min  # The others' squares would overflow.
        traits.takes_chunks = bool((scores - expected)[writable].norm() <= ROUNDING * expected[writable].norm())

        chunked.rewind(1)
        forward(model, [whole, chunked], [IDS[:1], IDS[:1]])
        traits.is_ragged = True
    except Exception as error:  # Whatever a model raises when it is called in a way that it was not written for.
        is_about_the_job = isinstance(error, Fault) and not isinstance(error, Unsupported)
        if is_about_the_job or machine.is_out_of_gpu_memory(error):
            raise  # That says nothing about the model.
        log.debug("%s failed a probe: %r", type(model).__name__, error)
    if not traits.takes_chunks:
        log.info("%s reads each prompt in one pass.", type(model).__name__)
    return traits
