"""A checkpoint's sampling settings, as defaults of the chat starter's `Request`."""

from typing import Any

from ..common.chat_request import ChatRequest
from ..common.errors import Fault
from ..common.fields import specs
from ..common.loading import decoding
from ..common.sources import Plan

FIELDS = {spec.name: spec for spec in specs(ChatRequest)}
GREEDY = {"temperature": 0.0, "top_k": 0}  # Where the request's own defaults are not those of transformers.
Values = dict[str, Any]


def of_plan(plan: Plan) -> Values:
    """The fields that need another default, for a request to be answered as transformers would."""
    (first, values), *others = [(name, _defaults(applied)) for name, applied in _applied(plan).items()]
    for other, theirs in others:
        if theirs != values:
            raise Fault(
                f"The adapter {first!r} is to be sampled with {values or 'no settings'}, and {other!r} with "
                f"{theirs or 'none'}, but a handler has one set of defaults.",
                "Give them the same generation_config.json, or serve them apart.",
                kind="sampling-differs",
            )
    return values


def not_applied(plan: Plan) -> list[str]:
    """The keys that would change what transformers writes, and that a request has no field for."""
    changed: set[str] = set()
    for applied in _applied(plan).values():
        changed.update(key for key, value in applied.items() if value != decoding.UNSET[key])
    return sorted(changed - FIELDS.keys())


def add_to_interface(text: str, values: Values) -> str:
    """`text` is the chat starter's interface.py, which ends with the fields of its `Request`."""
    if not values:
        return text
    lines = [f"    {name}: {type(value).__name__} = {value!r}\n" for name, value in values.items()]
    return f"{text}\n    # From the model's generation_config.json.\n{''.join(lines)}"


def _applied(plan: Plan) -> dict[str, Values]:
    """What transformers would apply, under each adapter that a request may choose."""
    always_on = [plan.base, *(adapter.source for adapter in plan.adapters if adapter.merge is not False)]
    stacks = {adapter.name: [*always_on, adapter.source] for adapter in plan.adapters if adapter.merge is False}
    applied = {}
    for name, parts in (stacks or {"": always_on}).items():
        config = decoding.UNSET | decoding.saved_decoding(parts)
        samples = config["do_sample"] and config["temperature"]
        applied[name] = config if samples else {key: config[key] for key in decoding.ALWAYS}
    return applied


def _defaults(applied: Values) -> Values:
    values = {}
    for name, saved in applied.items():
        if name not in FIELDS or name == "do_sample":  # A temperature says that, and leaves a request free to send 0.
            continue
        if name == "top_k" and saved == -1:  # As checkpoints that were made for vLLM write "all".
            continue
        value = FIELDS[name].parse(saved, f"In the model's generation_config.json, {name}")
        if value != GREEDY.get(name, decoding.UNSET[name]):
            values[name] = value
    return values
