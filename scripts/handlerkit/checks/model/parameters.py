"""Whether the LoRAs of `target_parameters` fit a base, whose files may hold each expert apart."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ...common.loading import keys
from .headers import Shapes

EXPERT_WEIGHT = re.compile(r"(?P<experts>.+\.experts)\.(?P<index>\d+)\.(?P<part>\w+)\.weight")
Misshapen = tuple[str, tuple[int, ...], tuple[int, ...]]


class TargetedParameters:
    """`neutral` gives the name that a module has both in the files and in memory."""

    def __init__(self, shapes: Shapes, config: Mapping[str, Any], neutral: Callable[[str], str]) -> None:
        self.config, self.neutral = config, neutral
        self.by_module: dict[str, list[tuple[int, ...]]] = {}
        targets = [neutral(target) for target in config.get("target_parameters") or ()]
        if not targets:
            return
        for key, shape in _stacked(shapes).items():
            if keys.ends_with(neutral(key), targets) and len(shape) in (2, 3):
                self.by_module.setdefault(neutral(key.rpartition(".")[0]), []).append(shape)

    def own(self, lora: Shapes) -> Shapes:
        """Those of an adapter's LoRA tensors that belong to a module with such a parameter."""
        return {key: shape for key, shape in lora.items() if self._module(key) in self.by_module}

    def missing(self, lora: Shapes) -> list[str]:
        found = [self._module(key) for key in lora if key.endswith(".lora_A.weight")]
        lacking = [module for module, shapes in self.by_module.items() if found.count(module) < len(shapes)]
        return [f"{module}.lora_A.weight" for module in lacking]

    def misfits(self, lora: Shapes) -> list[Misshapen]:
        """The files do not say which LoRA is for which of a module's parameters, so any of those will do."""
        misshapen = []
        for key, shape in lora.items():
            allowed = []
            for parameter in self.by_module[self._module(key)]:
                allowed += self._allowed(key, shape, parameter)
            if shape not in allowed:
                misshapen.append((key, shape, allowed[0]))
        return misshapen

    def _allowed(self, key: str, found: tuple[int, ...], parameter: tuple[int, ...]) -> list[tuple[int, ...]]:
        is_a = key.endswith(".lora_A.weight")
        ranks = found[0] if is_a else found[-1]
        if "r" in self.config and not self.config.get("rank_pattern"):
            ranks = self.config["r"]
            if len(parameter) == 3:
                ranks *= parameter[0]
        if is_a:
            return [(ranks, size) for size in parameter[-2:]]
        return [(size, ranks) for size in parameter[-2:]]

    def _module(self, lora_key: str) -> str:
        return self.neutral(str(keys.lora_module(lora_key)))


def adapted_parameters(saved: Shapes, config: Mapping[str, Any]) -> set[str]:
    """The short names of the parameters that an adapter adapts directly, once any experts are stacked."""
    names = {target.rpartition(".")[2] for target in config.get("target_parameters") or ()}
    for key in saved:
        match = keys.PER_EXPERT.fullmatch(key)
        if match:
            names.add(keys.EXPERT_PARTS[match["part"]])
    for fused, parts in keys.FUSED_PARTS.items():
        if names & set(parts):
            names = names - set(parts) | {fused}
    return names


def _stacked(shapes: Shapes) -> Shapes:
    """The shapes with the experts' stacked, as transformers 5 has them in memory."""
    stacked: Shapes = {}
    for key, shape in shapes.items():
        match = EXPERT_WEIGHT.fullmatch(key)
        if not match or match["part"] not in keys.EXPERT_PARTS:
            stacked[key] = shape
            continue
        name = f"{match['experts']}.{keys.EXPERT_PARTS[match['part']]}"
        count = max(int(match["index"]) + 1, stacked.get(name, (0,))[0])
        stacked[name] = (count, *shape)
    for gate in [key for key in stacked if key.endswith(".experts.gate_proj")]:
        count, outputs, inputs = stacked.pop(gate)
        stacked.pop(gate.replace(".gate_proj", ".up_proj"), None)
        stacked[gate.replace(".gate_proj", ".gate_up_proj")] = (count, 2 * outputs, inputs)
    return stacked
