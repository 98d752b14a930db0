"""When a base is quantised, and what may then be merged into it. Pure functions, shared by start-up and `check`."""

from typing import get_args

from .. import manifest
from ..errors import Fault
from ..sources import Plan
from .trainer_folder import unquantised_name


def requested_bits(model: manifest.Model, plan: Plan, *, on_gpu: bool) -> str:
    """What to ask of bitsandbytes: "4bit", "8bit" or "none". The handler's setting comes before the manifest."""
    if is_saved_quantized(plan):
        return "none"
    choice: str = model.quantization
    if plan.quantization in get_args(manifest.Quantization):  # Any other value means something to the handler alone.
        choice = str(plan.quantization)
    if choice != "auto":
        return choice
    return "4bit" if on_gpu else "none"


def is_saved_quantized(plan: Plan) -> bool:
    return bool(plan.base.read_json("config.json").get("quantization_config"))


def adapters_to_merge(model: manifest.Model, plan: Plan, bits: str) -> list[str]:
    """Their names. An adapter with no `merge` stays attached to a quantised base, and is always on."""
    if bits == "none" and not is_saved_quantized(plan):
        return [adapter.name for adapter in plan.adapters if adapter.merge is not False]
    names = [adapter.name for adapter in plan.adapters if adapter.merge]
    if names and not model.merge_quantized:
        otherwise = "bake the stack and quantise the baked model"
        if is_saved_quantized(plan):
            otherwise = f"set {plan.base.fix} to {unquantised_name(plan.base) or 'the original'}"
        raise Fault(
            f"Merging the adapter {names[0]!r} into a quantised base changes the output.",
            f"In endpoint.toml, remove its merge = true or set model.merge_quantized = true; or {otherwise}.",
            kind="quantised-merge",
        )
    return names
