"""One PEFT adapter: its LoRA layers, and the whole tensors that come with them."""

import dataclasses
import pickle
import warnings
from collections.abc import Mapping
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError
from safetensors.torch import load_file

from . import keys
from .sources import ADAPTER_CONFIG, PlannedAdapter
from .weights import Tensors, Weights

MISMATCH_FIX = (
    "Set BASE_MODEL to the model that it was trained on. If only the names differ, add model.renames to endpoint.toml."
)
TOKEN_AXIS = {"embedding_A": 1, "B.weight": 0}  # Of a LoRA on the embedding, and of one on the head.


class Adapter:
    """PEFT computes the LoRA layers. Its loader only warns of keys that do not fit, so the tensors are placed here."""

    def __init__(self, plan: PlannedAdapter, renames: Mapping[str, str]) -> None:
        self.name, self.source, self.renames = plan.name, plan.source, renames
        self.slot = f"adapter_{plan.name}"  # PEFT makes the name an attribute, so it must not be one such as `train`.
        self.config = self.source.read_json(ADAPTER_CONFIG)
        if option := keys.unsupported(self.config):
            raise self.source.error(f"has {option}, which a stack cannot apply. Merge it into its base with PEFT.")
        self.lora: Tensors = {}
        self.whole: Tensors = {}
        self.originals: Tensors = {}  # What each of `modules_to_save` was copied from.
        for name in plan.weight_files:
            for saved, tensor in self._read(name).items():
                key = keys.model_key(saved, renames)
                whole = self.originals if ".original_module." in saved else self.whole
                (self.lora if keys.lora_module(key) else whole)[key] = tensor

    def replacements(self, weights: Weights) -> Tensors:
        """The model's tensors that this adapter replaces, ready to be put in. The embedding may have more rows."""
        whole, originals = _renamed(self.whole, weights), _renamed(self.originals, weights)
        saved_modules = [self._module(name, weights) for name in self.config.get("modules_to_save") or ()]
        copied = [key for key in weights.parameters if any(f".{name}." in f".{key}" for name in saved_modules)]
        self._require(unused=[key for key in whole if key not in weights], misshapen=weights.misfits(whole))
        for key in list(whole):
            # PEFT trains a copy of a saved module, so whatever was tied to that module keeps the original.
            shared = originals.get(key) if key in copied and not self.config.get("ensure_weight_tying") else whole[key]
            if shared is not None:
                whole = {
                    twin: shared for twin in weights.tied_to(key) if shared is whole[key] or twin not in copied
                } | whole
        self._require(missing=[key for key in copied if key not in whole])
        return weights.fitted(whole)

    def attach(self, weights: Weights) -> None:
        """Put the LoRA layers into the model."""
        model, lora = weights.model, _renamed(self.lora, weights)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # About ties and second adapters, which are seen to here.
                peft.inject_adapter_in_model(self._peft_config(weights, lora), model, self.slot)
        except ValueError as error:
            raise self.source.error(f"does not fit the base: {str(error)[:300]} {MISMATCH_FIX}") from None
        needed = {
            key.replace(f".{self.slot}", "").replace("magnitude_vector.weight", "magnitude_vector"): tensor
            for key, tensor in model.named_parameters(remove_duplicate=False)
            if self.slot in key.split(".")
        }
        found = {key: self._for_all_tokens(key, lora[key], needed[key], weights) for key in needed if key in lora}
        misshapen = [
            (key, each.shape, needed[key].shape) for key, each in found.items() if each.shape != needed[key].shape
        ]
        self._require(missing=needed.keys() - lora.keys(), unused=lora.keys() - needed.keys(), misshapen=misshapen)
        for key, tensor in needed.items():
            tensor.data = found[key].to(tensor.device, torch.float32)  # As PEFT keeps them, whatever the base's type.
        model.requires_grad_(False).eval()

    def merge(self, weights: Weights) -> None:
        """Add the attached LoRA layers into the weights, and take them out of the model."""
        for name, layer in lora_layers(weights.model).items():
            weights.untie(f"{name}.weight")
            layer.merge(adapter_names=[self.slot])
            parent, _, child = name.rpartition(".")
            setattr(weights.modules[parent], child, layer.get_base_layer())
        del weights.model.peft_config

    def _read(self, name: str) -> Tensors:
        path = self.source.file(name)
        try:
            if name.endswith(".safetensors"):
                return dict(load_file(path))
            return {key: each.detach() for key, each in torch.load(path, map_location="cpu", weights_only=True).items()}
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, OSError):
            raise self.source.error(
                f"has a {name} that is cut short, is a Git LFS pointer, or holds more than tensors. Get it again."
            ) from None

    def _module(self, saved: str, weights: Weights) -> str:
        """Today's name of a module in the config. One without a path, such as `q_proj`, stands for all so named."""
        key = keys.model_key(f"{saved}.weight", self.renames)
        return weights.current_name(key).removesuffix(".weight") if "." in saved else saved

    def _peft_config(self, weights: Weights, lora: Tensors) -> Any:
        known = {each.name for each in dataclasses.fields(peft.LoraConfig) if each.init} - {"runtime_config"}
        config = {key: value for key, value in self.config.items() if key in known}
        if isinstance(targets := config.get("target_modules"), list):
            config["target_modules"] = [self._module(name, weights) for name in targets]
        elif self.renames or lora.keys() != self.lora.keys():  # A regular expression cannot follow a renaming.
            config["target_modules"] = sorted({str(keys.lora_module(key)) for key in lora})
        for table in ("rank_pattern", "alpha_pattern"):
            config[table] = {self._module(name, weights): value for name, value in (config.get(table) or {}).items()}
        if config.get("ensure_weight_tying") and isinstance(config["target_modules"], list):
            ends = {key.removesuffix(".weight") for key in weights.per_token}
            config["target_modules"] += ends & {keys.lora_module(key) for key in lora}  # Saved, but not listed.
        plain = {"modules_to_save": None, "bias": "none", "ensure_weight_tying": False, "init_lora_weights": False}
        return peft.LoraConfig(**config | plain | {"inference_mode": True})

    def _for_all_tokens(self, key: str, tensor: Any, needed: Any, weights: Weights) -> Any:
        """A LoRA of a shorter embedding or head leaves the later tokens as they are."""
        module, _, part = key.partition(".lora_")
        if f"{module}.weight" not in weights.per_token or (axis := TOKEN_AXIS.get(part)) is None:
            return tensor
        if (more := needed.shape[axis] - tensor.shape[axis]) < 0:
            raise self.source.error(
                f"adapts {tensor.shape[axis]:,} rows of {module}, but no weights hold the last {-more:,}. "
                "Save it with save_embedding_layers=True, or set BASE_MODEL to the model with those rows."
            )
        return torch.nn.functional.pad(tensor, (0, more) if axis else (0, 0, 0, more))

    def _require(self, **faults: Any) -> None:
        if problems := keys.key_problems(**faults):
            raise self.source.error(f"does not fit the base: it has {'; '.join(problems)}. {MISMATCH_FIX}")


def lora_layers(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)}


def _renamed(tensors: Tensors, weights: Weights) -> Tensors:
    return {weights.current_name(key): tensor for key, tensor in tensors.items()}
