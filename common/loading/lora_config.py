"""An adapter_config.json, restated for the names that the model's modules have in this version of transformers."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import peft
from peft.utils.other import get_pattern_key

from . import keys
from .experts import Fused, neutral_alpha
from .weights import Weights

# PEFT is asked for empty LoRA layers alone. Whole tensors, single rows and ties are seen to by `Adapter`.
ONLY_LORA_LAYERS = {
    "modules_to_save": None,
    "trainable_token_indices": None,
    "bias": "none",
    "ensure_weight_tying": False,
    "init_lora_weights": False,
    "lora_dropout": 0.0,
    "inference_mode": True,
}


class RestatedConfig:
    """`saved_keys` are those of the adapter's LoRA tensors, before any module that transformers moved is followed."""

    def __init__(
        self, config: Mapping[str, Any], renames: Mapping[str, str], saved_keys: list[str], weights: Weights
    ) -> None:
        self.saved, self.renames, self.weights = config, renames, weights
        self.moves = {}  # From each adapted module's saved name to the model's.
        for key in saved_keys:
            self.moves[str(keys.lora_module(key))] = str(keys.lora_module(weights.current_name(key)))
        options = {each.name for each in dataclasses.fields(peft.LoraConfig) if each.init} - {"runtime_config"}
        self.table = {"r": peft.LoraConfig.r, "lora_alpha": peft.LoraConfig.lora_alpha}
        self.table |= {key: value for key, value in config.items() if key in options}

    def with_patterns(self) -> dict[str, Any]:
        """The options, with the tables of ranks and alphas restated."""
        return self.table | {name: self._patterns(name) for name in ("rank_pattern", "alpha_pattern")}

    def for_peft(self, fused: Fused) -> Any:
        config = self.with_patterns()
        # By their full names, since PEFT compares the lists of attached adapters as they are written.
        listed = config.get("target_parameters") or ()
        parameters = [key for key in self.weights.parameters if key in fused.ranks or keys.ends_with(key, listed)]
        config["target_parameters"] = parameters or None
        config["target_modules"] = self._targets(fused, parameters)
        ranks = {re.escape(key): rank for key, rank in fused.ranks.items()}
        alphas = {key: neutral_alpha(rank, config) for key, rank in ranks.items()}
        config["rank_pattern"] = ranks | config["rank_pattern"]  # The first match wins.
        config["alpha_pattern"] = alphas | config["alpha_pattern"]
        return peft.LoraConfig(**config | ONLY_LORA_LAYERS)

    def module(self, saved: str) -> str:
        """The model's name for a module in the config. One without a path, such as `q_proj`, means all so named."""
        if "." not in saved:
            return saved
        key = keys.model_key(f"{saved}.weight", self.renames)
        return self.weights.current_name(key).removesuffix(".weight")

    def _patterns(self, table: str) -> dict[str, Any]:
        patterns = self.saved.get(table) or {}
        of_moved = {}
        for saved, current in self.moves.items():
            pattern = get_pattern_key(patterns, saved)
            if saved != current and pattern in patterns:
                of_moved[re.escape(current)] = patterns[pattern]
        return of_moved | {self.module(name): value for name, value in patterns.items()}

    def _targets(self, fused: Fused, parameters: list[str]) -> Any:
        """`target_modules`: a list, or a regular expression."""
        targets = self.saved.get("target_modules")
        holders = {key.rpartition(".")[0] for key in parameters}
        adapted = {str(keys.lora_module(key)) for key in fused.lora} - holders
        if not isinstance(targets, list):
            was_renamed = self.renames or any(saved != current for saved, current in self.moves.items())
            if was_renamed or fused.ranks:  # A regular expression cannot follow that.
                return sorted(adapted)
            return targets
        if fused.ranks:
            return sorted(adapted | self._listed_modules(targets))  # By a short name, PEFT would convert them again.
        names = self._followed(targets)
        if self.saved.get("ensure_weight_tying"):
            ends = {key.removesuffix(".weight") for key in self.weights.per_token}
            names += ends & adapted  # The other end is saved, but not listed.
        return names

    def _listed_modules(self, targets: list[str]) -> set[str]:
        if any(self.saved.get(option) for option in keys.SELECTS_LAYERS):
            return set()
        return {name for name in self.weights.modules if keys.ends_with(name, targets)}

    def _followed(self, targets: list[str]) -> list[str]:
        """With the full names of modules that a short name no longer finds, such as ViT's `query`."""
        names = [self.module(name) for name in targets]
        for saved, current in self.moves.items():
            was_moved = saved != current and keys.ends_with(saved, targets)
            if was_moved and not keys.ends_with(current, names):
                names.append(current)
        return names
