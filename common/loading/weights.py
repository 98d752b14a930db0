"""A model's tensors by name, to be replaced, grown and untied without copying the rest."""

from collections.abc import Iterable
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


def _quantised(tensor: Any) -> bool:
    return type(tensor).__module__.startswith("bitsandbytes")
