"""Moves a text encoder to ONNX Runtime if that supports it, under whatever head or pooling it has."""

import logging
from typing import TYPE_CHECKING, Any

import torch

from .. import machine
from ..env import EncoderSettings
from ..one_pass import position_limit
from ..stack import Stack
from .engine import Unsupported

if TYPE_CHECKING:
    from .ort.encoder import EncoderEngine

log = logging.getLogger("handlerkit")

# int8 takes its scales from the first pair. The second is there to prove them, and is padded.
PROBES = (
    (
        "When did the harbour reopen, and who paid for it?",
        'After the storm of 1987, Dr. Ana Okafor (a Lisbon engineer) wrote: "We can\'t wait!" The city spent $4.2 '
        "million, or 15% of its budget, on a new sea wall; ships came back in May. I think it's a wonderful place, "
        "but my brother hated the food and never wants to go again. Cells turn sugar into energy, and x = f(y) + 2. "
        "Das Wetter ist schön. ¿Dónde está el museo? Это старый город. 东京是日本的首都。",
    ),
    ("Is the library open on Sundays?", "It closes for repairs in March, so return your books to the post office."),
)
MOST_ERROR = {"exact": 0.001, "int8": 0.25}  # Of the probes' hidden states, as a share of their norm.


def convert_encoder(stack: Stack, settings: EncoderSettings) -> bool:
    """Whether `stack.model` now runs on ONNX Runtime. It is called as before, and its torch layers are freed."""
    if graph_of(stack):
        return True
    reason = "ENGINE is torch."
    if settings.engine == "auto":
        try:
            _convert(stack, settings.precision)
            machine.release_memory()
            log.info("Engine: ONNX Runtime, %s", settings.precision)
            return True
        except (Unsupported, ImportError) as error:
            reason = f"ONNX Runtime cannot take this model: {error}"
    log.info("Engine: torch, because %s", reason)
    return False


def graph_of(stack: Stack) -> "EncoderEngine | None":
    """The engine of a converted model, for code that needs no tensors."""
    forward = stack.model.base_model.forward
    return forward if hasattr(forward, "hidden_states") else None


def _convert(stack: Stack, precision: str) -> None:
    from .ort import bert  # A handler for a GPU may leave ONNX Runtime out.
    from .ort.encoder import EncoderEngine

    bert.require_supported(stack.model)
    if stack.attached:
        raise Unsupported("it has an adapter that is not merged.")
    if stack.tokenizer.padding_side != "right":
        raise Unsupported("its tokenizer pads on the left.")
    base, probes = stack.model.base_model, _probes(stack)
    expected, samples = _run_on_torch(base, probes)
    body = bert.body_name(base)
    _unmap_all_but(stack.model, getattr(base, body))
    engine = EncoderEngine(base, samples if precision == "int8" else None)
    _require_close(engine(**probes).last_hidden_state, expected, probes["attention_mask"], precision)
    base.forward = engine
    delattr(base, body)


def _probes(stack: Stack) -> dict[str, torch.Tensor]:
    limit = position_limit(stack.model)
    encoded = [stack.tokenizer(*pair, return_attention_mask=True, verbose=False) for pair in PROBES]
    has_types = getattr(stack.model.config, "type_vocab_size", 0) > 1 and "token_type_ids" in encoded[0]
    names = ["input_ids", "attention_mask", "token_type_ids"] if has_types else ["input_ids", "attention_mask"]
    rows = {name: [torch.tensor(each[name][:limit]) for each in encoded] for name in names}
    return {name: torch.nn.utils.rnn.pad_sequence(each, batch_first=True) for name, each in rows.items()}


def _run_on_torch(base: Any, probes: dict[str, torch.Tensor]) -> tuple[torch.Tensor, dict[Any, torch.Tensor]]:
    """The hidden states, and what each linear layer read of the first probe."""
    samples = {}

    def keep(module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        samples[module] = inputs[0][0]

    hooks = [module.register_forward_pre_hook(keep) for module in base.modules() if type(module) is torch.nn.Linear]
    try:
        with torch.no_grad():
            return base(**probes, return_dict=True).last_hidden_state, samples
    finally:
        for hook in hooks:
            hook.remove()


def _require_close(found: torch.Tensor, expected: torch.Tensor, mask: torch.Tensor, precision: str) -> None:
    for row, kept in enumerate(mask.bool()):
        error = float((found[row, kept] - expected[row, kept]).norm() / expected[row, kept].norm())
        log.debug("Probe %d differs from torch by %.2g.", row, error)
        if not error <= MOST_ERROR[precision]:
            raise Unsupported(f"in {precision}, its hidden states for a test text are {error:.1%} off torch's.")


def _unmap_all_but(model: Any, layers: Any) -> None:
    """The checkpoint stays mapped while any weight is a view of it, so the rest is copied, unless it is the larger.

    Of a mapped table such as XLM-R's, only the rows in use take memory.
    """
    rest = set(model.parameters()) - set(layers.parameters())
    if sum(weight.numel() for weight in rest) < model.num_parameters() / 2:
        for weight in rest:
            weight.data = weight.data.clone()
