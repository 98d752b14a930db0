"""A model's tensors by name, to be replaced, grown and untied without copying the rest."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from ..errors import Fault
from . import keys

Tensors = dict[str, Any]


class Weights:
    """Made before any LoRA layer wraps a module, so the names stay those of the plain model."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.parameters = [key for key, _ in model.named_parameters(remove_duplicate=False)]
        buffers = [key for key, _ in model.named_buffers(remove_duplicate=False)]
        self.names = {*self.parameters, *buffers}
        self._moves = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
        self.embedding, self.head = token_embedding(model), None
        if self.embedding is not None:
            self.head = model.get_output_embeddings()
        self._ends = [end for end in (self.embedding, self.head) if end is not None]
        in_ends = {id(tensor) for tensor in torch.nn.ModuleList(self._ends).parameters()}
        # The embedding's and the head's tensors, under all their names. They have a row for each token.
        self.per_token = {key for key in self.parameters if id(self[key]) in in_ends}

    def __contains__(self, key: str) -> bool:
        return key in self.names

    def __getitem__(self, key: str) -> Any:
        module, _, attribute = key.rpartition(".")
        return getattr(self.modules[module], attribute)

    def current_name(self, key: str) -> str:
        """Follows a module that transformers has moved since the key was saved."""
        module = keys.lora_module(key) or key.rpartition(".")[0]
        if module in self.modules:
            return key
        return str(rename_source_key(key, self._moves, [])[0])

    def tied_to(self, key: str) -> list[str]:
        return [other for other in sorted(self.per_token) if other != key and self[other] is self[key]]

    def misfits(self, tensors: Tensors) -> list[tuple[str, Iterable[int], Iterable[int]]]:
        """The tensors of another shape than the model's. The number of tokens may differ."""
        misfits: list[tuple[str, Iterable[int], Iterable[int]]] = []
        for key, tensor in tensors.items():
            if key not in self or _quantised(self[key]):
                continue
            found, needed = tensor.shape, self[key].shape
            first_axis = 1 if key in self.per_token else 0
            if found[first_axis:] != needed[first_axis:]:
                misfits.append((key, found, needed))
        return misfits

    def fitted(self, tensors: Tensors) -> Tensors:
        """The tensors ready for `put`: on the right device, as long as the model's at least, and tied where equal."""
        fitted: Tensors = {}
        for key, tensor in tensors.items():
            equal_twins = [twin for twin in self.tied_to(key) if twin in fitted and torch.equal(tensors[twin], tensor)]
            if equal_twins:
                fitted[key] = fitted[equal_twins[0]]
            else:
                fitted[key] = self._like_the_models(key, tensor)
        return fitted

    def put(self, tensors: Tensors) -> None:
        """Swap tensors in, and keep the sizes and ties that the model reports true."""
        was_tied, rows_before = self._tied(), self.tokens()
        for key, tensor in tensors.items():
            self._set(key, tensor)
        text_config = self.model.config.get_text_config()
        if self.tokens() != rows_before:
            text_config.vocab_size = self.tokens()
        if self._tied() != was_tied:
            self.model.config.tie_word_embeddings = self._tied()
            text_config.tie_word_embeddings = self._tied()

    def untie(self, key: str) -> None:
        """Give a tensor its own memory, so that changing it in place leaves the other end of the model alone."""
        if key in self.per_token and self.tied_to(key):
            self.put({key: torch.nn.Parameter(self[key].clone(), requires_grad=False)})

    def rows(self) -> list[int]:
        """How many tokens the embedding has, then the head if there is one."""
        return [getattr(end, "out_features", len(end.weight)) for end in self._ends]

    def tokens(self) -> int:
        """How many tokens the model can write, or else read: 0 for one that has only images or sound."""
        if not self._ends:
            return 0
        return self.rows()[-1]

    def _like_the_models(self, key: str, tensor: Any) -> Any:
        old = self[key]
        if _quantised(old):
            problem = f"An adapter replaces {key}, which is quantised."
            raise Fault(problem, "Set BASE_MODEL to an unquantised base.", kind="quantised-tensor")
        new = tensor.to(old.device, old.dtype)
        if key in self.per_token and len(new) < len(old):
            new = torch.cat([new, old[len(new) :]])
        if isinstance(old, torch.nn.Parameter):
            return torch.nn.Parameter(new, requires_grad=False)
        return new

    def _set(self, key: str, tensor: Any) -> None:
        name, _, attribute = key.rpartition(".")
        module = self.modules[name]
        setattr(module, attribute, tensor)
        if key in self.per_token:
            for size in ("num_embeddings", "out_features"):
                if hasattr(module, size):
                    setattr(module, size, len(tensor))

    def _tied(self) -> bool:
        return self.head is not None and self.head.weight is self.embedding.weight


def token_embedding(model: Any) -> Any:
    """None for a model that reads only images or sound."""
    try:
        embedding = model.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        return None
    if hasattr(embedding, "get_base_layer"):  # It has a LoRA.
        embedding = embedding.get_base_layer()
    if isinstance(embedding, torch.nn.Embedding):
        return embedding
    return None


@dataclass
class Rows:
    """PEFT's `trainable_token_indices`: single rows of the embedding or the head, which an adapter replaces."""

    key: str  # Of the model's tensor.
    indices: list[int]
    values: Any

    def write(self, weights: Weights) -> "Rows":
        """In place, since the tensor may take gigabytes. Returns the rows that undo it."""
        tensor = weights[self.key].data
        before = Rows(self.key, self.indices, tensor[self.indices])
        tensor[self.indices] = self.values.to(tensor.device, tensor.dtype)
        return before


def match_rows(saved: Tensors, config: Mapping[str, Any], weights: Weights) -> tuple[list[Rows], dict[str, Any]]:
    """The saved rows with their indices, and what does not fit, as `keys.key_problems` takes it."""
    embedding = [key for key in weights.per_token if weights.modules[key.rpartition(".")[0]] is weights.embedding]
    listed = keys.token_indices(config, weights.parameters, embedding)
    saved = {key.replace(keys.TOKEN_ROWS, ".weight"): values for key, values in saved.items()}
    rows: list[Rows] = []
    missing, misshapen = [], []
    for key in sorted(listed, key=lambda each: each not in embedding):
        indices = listed[key]
        if any(each.key in weights.tied_to(key) and each.indices == indices for each in rows):
            continue
        needed = (len(indices), *weights[key].shape[1:])
        if key not in saved:
            missing.append(key.removesuffix(".weight") + keys.TOKEN_ROWS)
        elif saved[key].shape != needed:
            misshapen.append((key, saved[key].shape, needed))
        else:
            rows.append(Rows(key, indices, saved[key]))
    covered = set(listed)
    for key in listed:
        covered.update(weights.tied_to(key))
    return rows, {"missing": missing, "unused": saved.keys() - covered, "misshapen": misshapen}


def make_room(rows: list[Rows], whole: Tensors, weights: Weights) -> Tensors:
    """`whole`, with longer tensors where the rows lie past the end. A head with rows of its own is untied."""
    whole = dict(whole)
    for each in rows:
        held = max(len(whole.get(each.key, ())), len(weights[each.key]))
        length = keys.rows_with_tokens(each.key, held, each.indices)
        if length == held:
            continue
        for key in (each.key, *weights.tied_to(each.key)):
            bias = key.removesuffix("weight") + "bias"
            for name in {key, bias} & weights.per_token:
                whole[name] = _padded(whole.get(name, weights[name]), weights[name], length)
    for each in rows:
        if weights.modules[each.key.rpartition(".")[0]] is weights.head and weights.tied_to(each.key):
            weights.untie(each.key)
            if each.key in whole:
                whole[each.key] = whole[each.key].clone()
    return whole


def _padded(tensor: Any, beneath: Any, length: int) -> Any:
    tensor = torch.cat([tensor.to(beneath), beneath[len(tensor) :]])
    return torch.cat([tensor, tensor.new_zeros(length - len(tensor), *tensor.shape[1:])])


def _quantised(tensor: Any) -> bool:
    return type(tensor).__module__.startswith("bitsandbytes")
