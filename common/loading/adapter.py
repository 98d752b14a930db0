"""One PEFT adapter: its LoRA layers, and the whole tensors that come with them."""

import dataclasses
import pickle
import re
import warnings
from collections.abc import Mapping
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import get_pattern_key
from safetensors import SafetensorError
from safetensors.torch import load_file

from ..source import BAD_FILE
from ..sources import ADAPTER_CONFIG, PlannedAdapter
from . import keys
from .experts import Fused, fuse_experts, neutral_alpha, stacked_parameters
from .pickles import read_pickle
from .weights import Rows, Tensors, Weights, make_room, match_rows

TOKEN_AXIS = {"embedding_A": 1, "B.weight": 0}  # Of a LoRA on the embedding, and of one on the head.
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


class Adapter:
    """PEFT computes the LoRA layers. Its loader only warns of keys that do not fit, so the tensors are placed here."""

    def __init__(self, plan: PlannedAdapter, renames: Mapping[str, str]) -> None:
        self.name, self.source, self.renames = plan.name, plan.source, renames
        self.slot = f"adapter_{plan.name}"  # PEFT makes the name an attribute, so it must not be one such as `train`.
        self.config = self.source.read_json(ADAPTER_CONFIG)
        keys.require_supported(self.source, self.config)
        self.lora: Tensors = {}
        self.whole: Tensors = {}
        self.originals: Tensors = {}  # What each of `modules_to_save` was copied from.
        self.token_rows: Tensors = {}
        for name in plan.weight_files:
            tensors = self._read(name)
            keys.require_tensors(self.source, name, {key: tensor.shape for key, tensor in tensors.items()})
            self._sort_in(tensors)

    def rows(self, weights: Weights) -> list[Rows]:
        """The single rows that it replaces, to be written once `replacements` are in."""
        rows, faults = match_rows(_renamed(self.token_rows, weights), self.config, weights)
        self._require_fit(**faults)
        return rows

    def adapted_parameters(self, weights: Weights) -> set[str]:
        """The tensors that it adapts directly, and not through the module that holds them."""
        targets = self.config.get("target_parameters") or ()
        listed = {key for key in weights.parameters if keys.ends_with(key, targets)}
        return listed | stacked_parameters(_renamed(self.lora, weights), weights)

    def replacements(self, weights: Weights) -> Tensors:
        """The model's tensors that this adapter replaces, ready to be put in. The embedding may have more rows."""
        whole = _renamed(self.whole, weights)
        unused = [key for key in whole if key not in weights]
        self._require_fit(unused=unused, misshapen=weights.misfits(whole))

        restated = self._restated(weights)
        saved_modules = [restated.module(name) for name in self.config.get("modules_to_save") or ()]
        copied = [key for key in weights.parameters if keys.is_inside(key, saved_modules)]
        whole = self._for_tied_tensors(whole, copied, weights) | whole
        self._require_fit(missing=[key for key in copied if key not in whole])
        return weights.fitted(make_room(self.rows(weights), whole, weights))

    def attach(self, weights: Weights) -> None:
        """Put the LoRA layers into the model."""
        restated = self._restated(weights)
        fused = fuse_experts(_renamed(self.lora, weights), restated.with_patterns(), weights)
        if fused.ranks:
            keys.require_plain_experts(self.source, self.config)
        self._require_fit(missing=fused.missing, misshapen=fused.misshapen)
        self._add_empty_layers(weights, restated.for_peft(fused))
        lora = fused.lora
        needed = self._parameters_by_saved_name(weights.model)
        found = {key: self._for_all_tokens(key, lora[key], needed[key], weights) for key in needed if key in lora}
        misshapen = []
        for key, tensor in found.items():
            if tensor.shape != needed[key].shape:
                misshapen.append((key, tensor.shape, needed[key].shape))
        self._require_fit(missing=needed.keys() - lora.keys(), unused=lora.keys() - needed.keys(), misshapen=misshapen)
        for key, parameter in needed.items():
            parameter.data = found[key].to(parameter.device, torch.float32)  # As PEFT keeps them, on any base.
        weights.model.requires_grad_(False).eval()

    def merge(self, weights: Weights) -> None:
        """Add the attached LoRA layers into the weights, and take them out of the model."""
        for name, layer in lora_layers(weights.model).items():
            weights.untie(f"{name}.weight")
            layer.merge(adapter_names=[self.slot])
            parent, _, child = name.rpartition(".")
            if child != "base_layer":  # Or it is nested in another, and has left with that one.
                setattr(weights.modules[parent], child, layer.get_base_layer())
        del weights.model.peft_config

    def _read(self, name: str) -> Tensors:
        path = self.source.file(name)
        try:
            if name.endswith(".safetensors"):
                return dict(load_file(path))
            return {key: tensor.detach() for key, tensor in read_pickle(path).items()}
        except (SafetensorError, pickle.UnpicklingError, AttributeError, OSError):
            problem = f"has a {name} that is cut short, is a Git LFS pointer, or holds more than tensors."
            raise self.source.error(problem, "Get it again.", kind=BAD_FILE) from None

    def _sort_in(self, tensors: Tensors) -> None:
        for saved_key, tensor in tensors.items():
            key = keys.model_key(saved_key, self.renames)
            if keys.lora_module(key):
                self.lora[key] = tensor
            elif key.endswith(keys.TOKEN_ROWS):
                self.token_rows[key] = tensor
            elif keys.is_original(saved_key):
                self.originals[key] = tensor
            elif not key.endswith(keys.OLD_TOKEN_ROWS):
                self.whole[key] = tensor

    def _for_tied_tensors(self, whole: Tensors, copied: list[str], weights: Weights) -> Tensors:
        """What the tensors that are tied to the replaced ones become.

        PEFT trains a copy of each of `modules_to_save`, so whatever was tied to such a module keeps the original.
        """
        originals = _renamed(self.originals, weights)
        twins: Tensors = {}
        for key, tensor in whole.items():
            tie_was_cut = key in copied and not self.config.get("ensure_weight_tying")
            for twin in weights.tied_to(key):
                if not tie_was_cut:
                    twins.setdefault(twin, tensor)
                elif key in originals and twin not in copied:
                    twins.setdefault(twin, originals[key])
        return twins

    def _add_empty_layers(self, weights: Weights, config: Any) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # About ties and second adapters, which are seen to here.
                peft.inject_adapter_in_model(config, weights.model, self.slot)
        except ValueError as error:
            problem = f"does not fit the base: {str(error)[:300]}"
            raise self.source.error(problem, keys.MISMATCH_FIX, kind=keys.MISFIT) from None

    def _restated(self, weights: Weights) -> "_RestatedConfig":
        return _RestatedConfig(self.config, self.renames, list(self.lora), weights)

    def _parameters_by_saved_name(self, model: Any) -> Tensors:
        parameters = {}
        for key, parameter in model.named_parameters(remove_duplicate=False):
            if self.slot in key.split("."):
                saved_key = key.replace(f".{self.slot}", "").replace("magnitude_vector.weight", "magnitude_vector")
                parameters[saved_key] = parameter
        return parameters

    def _for_all_tokens(self, key: str, tensor: Any, needed: Any, weights: Weights) -> Any:
        """A LoRA of a shorter embedding or head leaves the later tokens as they are."""
        module, _, part = key.partition(".lora_")
        if f"{module}.weight" not in weights.per_token or part not in TOKEN_AXIS:
            return tensor
        axis = TOKEN_AXIS[part]
        later_tokens = needed.shape[axis] - tensor.shape[axis]
        if later_tokens < 0:
            raise self.source.error(
                f"adapts {tensor.shape[axis]:,} rows of {module}, but no weights hold the last {-later_tokens:,}.",
                "Save it with save_embedding_layers=True, or set BASE_MODEL to the model with those rows.",
                kind=keys.UNTRAINED_ROWS,
            )
        zeros_shape = list(tensor.shape)
        zeros_shape[axis] = later_tokens
        return torch.cat([tensor, tensor.new_zeros(zeros_shape)], dim=axis)

    def _require_fit(self, **faults: Any) -> None:
        problems = keys.key_problems(**faults)
        if problems:
            problem = f"does not fit the base: it has {'; '.join(problems)}."
            raise self.source.error(problem, keys.MISMATCH_FIX, kind=keys.MISFIT)


class _RestatedConfig:
    """An adapter_config.json, restated for the names that the model's modules have in this version of transformers.

    `saved_keys` are those of the adapter's LoRA tensors, before any module that transformers moved is followed.
    """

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


def lora_layers(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)}


def _renamed(tensors: Tensors, weights: Weights) -> Tensors:
    return {weights.current_name(key): tensor for key, tensor in tensors.items()}
