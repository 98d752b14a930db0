"""PEFT adapters on a loaded model: LoRA layers, and the whole tensors that come with them."""

import dataclasses
import pickle
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from . import keys
from .sources import ADAPTER_CONFIG, PlannedAdapter
from .weights import Tensors, Weights

MISMATCH_FIX = (
    "Set BASE_MODEL to the model that it was trained on. If only the names differ, add model.renames to endpoint.toml."
)


@dataclass
class Adapter:
    """An adapter's files, read."""

    plan: PlannedAdapter
    renames: Mapping[str, str]

    def __post_init__(self) -> None:
        source = self.plan.source
        self.config = source.read_json(ADAPTER_CONFIG)
        if (kind := self.config.get("peft_type")) != "LORA":
            raise source.error(f"is of type {kind}, but only LoRA and its variants load. Merge it with PEFT first.")
        self.lora: Tensors = {}
        self.whole: Tensors = {}
        self.originals: Tensors = {}  # What `modules_to_save` were copied from, which a tied module went on using.
        for name in self.plan.weight_files:
            for saved, tensor in self._read(name).items():
                key = keys.model_key(saved, self.renames)
                whole = self.originals if ".original_module." in saved else self.whole
                (self.lora if keys.lora_module(key) else whole)[key] = tensor

    def replacements(self, weights: Weights) -> Tensors:
        """The model's tensors as this adapter has them, by name. Embeddings may have more rows."""
        whole, originals = (self._in_model(each, weights) for each in (self.whole, self.originals))
        separate = tuple(f".{name}" for name in self.config.get("modules_to_save") or ())
        missing = [
            key
            for key in weights.trainable
            if any(f"{name}." in f".{key}" for name in [f"{each}" for each in separate if f"{each}." in f".{key}"])
            and key not in whole
        ]
        self._require(keys.key_problems(missing, [key for key in whole if key not in weights], weights.misfits(whole)))
        for key in list(whole):
            # PEFT trains a copy of each of `modules_to_save`, so a module tied to it keeps the original.
            copied = any(f"{name}." in f".{key}" for name in separate) and not self.config.get("ensure_weight_tying")
            for twin in weights.tied_to(key):
                if twin not in whole and (tensor := originals.get(key) if copied else whole[key]) is not None:
                    whole[twin] = tensor
        try:
            return weights.fitted(whole)
        except ValueError as error:
            raise self.plan.source.error(str(error)) from None

    def attach(self, weights: Weights, slot: str) -> None:
        """Put LoRA layers into the model, under PEFT's adapter name `slot`."""
        model, lora = weights.model, self._in_model(self.lora, weights)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # About ties and second adapters, which this module sees to.
                peft.inject_adapter_in_model(self._peft_config(weights, lora), model, slot)
        except ValueError as error:
            raise self.plan.source.error(f"does not fit the base: {str(error)[:300]} {MISMATCH_FIX}") from None
        needed = {
            key.replace(f".{slot}", "").replace("vector.weight", "vector"): tensor
            for key, tensor in model.named_parameters(remove_duplicate=False)
            if slot in key.split(".")
        }
        lora = {key: weights.padded(key, tensor, needed.get(key)) for key, tensor in lora.items()}
        shapes = [(key, lora[key].shape, needed[key].shape) for key in lora.keys() & needed.keys()]
        misshapen = [each for each in shapes if each[1] != each[2]]
        self._require(keys.key_problems(needed.keys() - lora.keys(), lora.keys() - needed.keys(), misshapen))
        for key, tensor in needed.items():
            tensor.data = lora[key].to(tensor.device, torch.float32)  # As PEFT keeps them, whatever the base's type.
        model.requires_grad_(False).eval()

    def merge(self, weights: Weights, slot: str) -> None:
        """Add the attached LoRA layers into the weights, and take them out of the model."""
        for name, layer in lora_layers(weights.model).items():
            weights.untie(f"{name}.weight")
            layer.merge(adapter_names=[slot])
            weights.model.set_submodule(name, layer.get_base_layer())
        del weights.model.peft_config

    def _read(self, name: str) -> Tensors:
        path = self.plan.source.file(name)
        try:
            if name.endswith(".safetensors"):
                return dict(load_file(path))
            return dict(torch.load(path, map_location="cpu", weights_only=True))
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, TypeError):
            raise self.plan.source.error(
                f"has a {name} that is cut short, is a Git LFS pointer, or holds more than tensors. Get it again."
            ) from None

    def _in_model(self, tensors: Tensors, weights: Weights) -> Tensors:
        """Follows the modules that transformers itself has moved since the adapter was saved."""
        rules = [each for each in get_model_conversion_mapping(weights.model) if isinstance(each, WeightRenaming)]

        def current(key: str) -> str:
            known = (keys.lora_module(key) or key.rpartition(".")[0]) in weights.modules
            return key if known else str(rename_source_key(key, rules, [])[0])

        return {current(key): tensor for key, tensor in tensors.items()}

    def _peft_config(self, weights: Weights, lora: Tensors) -> Any:
        known = {each.name for each in dataclasses.fields(peft.LoraConfig) if each.init} - {"runtime_config"}
        config = {key: value for key, value in self.config.items() if key in known}

        def moved(module: str) -> str:
            key = keys.model_key(f"{module}.weight", self.renames)
            return next(iter(self._in_model({key: None}, weights))).removesuffix(".weight") if "." in module else module

        if isinstance(targets := config.get("target_modules"), list):
            config["target_modules"] = [moved(module) for module in targets]
        for table in ("rank_pattern", "alpha_pattern"):
            config[table] = {moved(module): value for module, value in (config.get(table) or {}).items()}
        return peft.LoraConfig(**config | {"modules_to_save": None, "inference_mode": True, "bias": "none"})

    def _require(self, problems: list[str]) -> None:
        if problems:
            raise self.plan.source.error(f"does not fit the base: it has {'; '.join(problems)}. {MISMATCH_FIX}")


def lora_layers(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)}
