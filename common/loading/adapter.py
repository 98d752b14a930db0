"""One PEFT adapter: its LoRA layers, and the whole tensors that come with them."""

import pickle
import warnings
from collections.abc import Mapping
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError
from safetensors.torch import load_file

from ..source import BAD_FILE
from ..sources import ADAPTER_CONFIG, PlannedAdapter
from . import keys, trained_tokens
from .experts import fuse_experts, stacked_parameters
from .keys import MISMATCH_FIX as MISMATCH_FIX
from .lora_config import RestatedConfig
from .pickles import read_pickle
from .weights import Tensors, Weights

TOKEN_AXIS = {"embedding_A": 1, "B.weight": 0}  # Of a LoRA on the embedding, and of one on the head.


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

    def rows(self, weights: Weights) -> list[trained_tokens.Rows]:
        """The single rows that it replaces, to be written once `replacements` are in."""
        rows, faults = trained_tokens.match_rows(_renamed(self.token_rows, weights), self.config, weights)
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
        return weights.fitted(trained_tokens.make_room(self.rows(weights), whole, weights))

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
            raise self.source.error(problem, MISMATCH_FIX, kind=keys.MISFIT) from None

    def _restated(self, weights: Weights) -> RestatedConfig:
        return RestatedConfig(self.config, self.renames, list(self.lora), weights)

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
            raise self.source.error(problem, MISMATCH_FIX, kind=keys.MISFIT)


def lora_layers(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)}


def _renamed(tensors: Tensors, weights: Weights) -> Tensors:
    return {weights.current_name(key): tensor for key, tensor in tensors.items()}
