"""A LoRA for each expert, as trained on transformers 4, turned into one for the tensors in which version 5 stacks them.

The result has the layout of PEFT's `target_parameters`. PEFT's own conversion refuses a LoRA on only one of two fused
projections, and scales rsLoRA wrongly.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from peft.utils.other import get_pattern_key

from . import keys
from .weights import Tensors, Weights

Pair = tuple[Any, Any]  # A and B.


@dataclass
class Fused:
    lora: Tensors  # All the adapter's LoRA tensors.
    ranks: dict[str, int] = field(default_factory=dict)  # For each stacked tensor that they adapt.
    missing: list[str] = field(default_factory=list)
    misshapen: list[tuple[str, Any, Any]] = field(default_factory=list)


def fuse_experts(lora: Tensors, config: Mapping[str, Any], weights: Weights) -> Fused:
    """Each expert's scale is multiplied into its B. A tensor that has no place keeps its name."""
    fuser = _Fuser(lora, config)
    for name, saved_names in _adapted_projections(lora, weights).items():
        fuser.fuse_module(name, saved_names, weights)
    return fuser.result


def stacked_parameters(lora: Tensors, weights: Weights) -> set[str]:
    """The model's tensors that hold the experts that `lora` adapts."""
    stacked: set[str] = set()
    for name, saved_names in _adapted_projections(lora, weights).items():
        stacked.update(f"{name}.{attribute}" for attribute in _holding(name, saved_names, weights))
    return stacked


def neutral_alpha(rank: int, config: Mapping[str, Any]) -> float:
    """The alpha with which PEFT scales a LoRA by 1."""
    if config.get("use_rslora"):
        return math.sqrt(rank)
    return rank


class _Fuser:
    def __init__(self, lora: Tensors, config: Mapping[str, Any]) -> None:
        self.config, self.result = config, Fused(dict(lora))

    def fuse_module(self, name: str, saved_names: dict[str, str], weights: Weights) -> None:
        pairs = []
        for attribute, projections in _holding(name, saved_names, weights).items():
            count, outputs, inputs = weights[f"{name}.{attribute}"].shape
            shape = (outputs // len(projections), inputs)
            parts = [saved_names.get(projection) for projection in projections]
            experts = [self._expert(f"{name}.{index}", parts, shape) for index in range(count)]
            pairs.append(_stacked(experts))
            self.result.ranks[f"{name}.{attribute}"] = len(pairs[-1][0]) // count
        for depth, (a, b) in enumerate(reversed(pairs)):  # PEFT wraps the module once for each, the first innermost.
            wrapper = name + ".base_layer" * depth
            self.result.lora |= {f"{wrapper}.lora_A.weight": a, f"{wrapper}.lora_B.weight": b}

    def _expert(self, name: str, parts: list[str | None], shape: tuple[int, int]) -> Pair:
        """The LoRAs of projections whose outputs lie end to end, as one."""
        pairs = [self._take(name, part, shape) for part in parts]
        return torch.cat([a for a, _ in pairs]), torch.block_diag(*(b for _, b in pairs))

    def _take(self, expert: str, part: str | None, shape: tuple[int, int]) -> Pair:
        outputs, inputs = shape
        nothing = torch.zeros(0, inputs), torch.zeros(outputs, 0)
        if part is None:
            return nothing
        module = f"{expert}.{part}"
        rank = self._setting(module, "rank_pattern", "r")
        needed = {f"{module}.lora_A.weight": (rank, inputs), f"{module}.lora_B.weight": (outputs, rank)}
        found = {key: self.result.lora.pop(key) for key in needed if key in self.result.lora}
        targets = self.config.get("target_modules")
        all_are_targets = isinstance(targets, list) and part in targets and not self.config.get("exclude_modules")
        if found or all_are_targets:
            self.result.missing += needed.keys() - found.keys()
        misshapen = [(key, each.shape, needed[key]) for key, each in found.items() if each.shape != needed[key]]
        self.result.misshapen += misshapen
        if misshapen or len(found) < len(needed):
            return nothing
        a, b = found.values()
        scale = self._setting(module, "alpha_pattern", "lora_alpha") / neutral_alpha(rank, self.config)
        return a.float(), b.float() * scale

    def _setting(self, module: str, table: str, default: str) -> Any:
        patterns = self.config.get(table) or {}
        return patterns.get(get_pattern_key(patterns, module), self.config[default])


def _adapted_projections(lora: Tensors, weights: Weights) -> dict[str, dict[str, str]]:
    """For each module of stacked experts, the projections that have a LoRA, and the names they were saved under."""
    modules: dict[str, dict[str, str]] = {}
    for key in lora:
        match = keys.PER_EXPERT.fullmatch(key)
        if match and match["experts"] in weights.modules and keys.lora_module(key) not in weights.modules:
            modules.setdefault(match["experts"], {})[keys.EXPERT_PARTS[match["part"]]] = match["part"]
    return modules


def _holding(module: str, adapted: Collection[str], weights: Weights) -> dict[str, tuple[str, ...]]:
    """The module's tensors that hold any of these projections, each with all that it holds."""
    holding: dict[str, tuple[str, ...]] = {}
    for attribute, _ in weights.modules[module].named_parameters(recurse=False):
        projections = keys.FUSED_PARTS.get(attribute, (attribute,))
        if any(projection in adapted for projection in projections):
            holding[attribute] = projections
    return holding


def _stacked(experts: list[Pair]) -> Pair:
    """A has one expert's ranks after another's, and B has them interleaved. Zeros fill up a lower rank."""
    rank = max(len(a) for a, _ in experts)
    pad = torch.nn.functional.pad
    all_a = [pad(a, (0, 0, 0, rank - len(a))) for a, _ in experts]
    all_b = [pad(b, (0, rank - len(a))) for a, b in experts]
    return torch.cat(all_a), torch.stack(all_b, dim=-1).flatten(1)
