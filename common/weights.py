"""A model's tensors by name, to be replaced, grown and untied without copying the rest."""

from collections.abc import Iterable
from typing import Any

import torch

Tensors = dict[str, Any]


class Weights:
    """Made before any LoRA layer wraps a module, so the names stay those of the plain model."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.trainable = [key for key, _ in model.named_parameters(remove_duplicate=False)]
        self.names = {*self.trainable, *(key for key, _ in model.named_buffers(remove_duplicate=False))}
        self.embedding, self.head = model.get_input_embeddings(), model.get_output_embeddings()
        ends = [tensor for end in (self.embedding, self.head) if end is not None for tensor in end.parameters()]
        self.per_token = {key for key in self.trainable if any(self[key] is tensor for tensor in ends)}

    def __contains__(self, key: str) -> bool:
        return key in self.names

    def __getitem__(self, key: str) -> Any:
        module, _, attribute = key.rpartition(".")
        return getattr(self.modules[module], attribute)

    def tied_to(self, key: str) -> list[str]:
        return [other for other in self.per_token if other != key and self[other] is self[key]]

    def misfits(self, tensors: Tensors) -> list[tuple[str, Iterable[int], Iterable[int]]]:
        """The tensors of another shape than the model's. The number of tokens may differ."""
        shapes = [(key, tensor.shape, self[key].shape) for key, tensor in tensors.items() if key in self]
        return [
            (key, found, needed)
            for key, found, needed in shapes
            if not _quantised(self[key]) and (found[1:] != needed[1:] if key in self.per_token else found != needed)
        ]

    def fitted(self, tensors: Tensors) -> Tensors:
        """The tensors ready for `put`: on the right device, as long as the model's at least, and tied where equal."""
        fitted: Tensors = {}
        for key, tensor in tensors.items():
            old = self[key]
            if _quantised(old):
                raise ValueError(f"replaces {key}, which is quantised in the base. Use a base that is not quantised.")
            if twins := [each for each in self.tied_to(key) if each in fitted and torch.equal(tensors[each], tensor)]:
                fitted[key] = fitted[twins[0]]
                continue
            new = tensor.to(old.device, old.dtype)
            if key in self.per_token and len(new) < len(old):
                new = torch.cat([new, old[len(new) :]])
            fitted[key] = torch.nn.Parameter(new, requires_grad=False) if isinstance(old, torch.nn.Parameter) else new
        return fitted

    def padded(self, key: str, tensor: Any, needed: Any) -> Any:
        """A LoRA of a shorter embedding or head leaves the later tokens as they are."""
        module, _, part = key.partition(".lora_")
        if needed is None or f"{module}.weight" not in self.per_token or part not in ("embedding_A", "B.weight"):
            return tensor
        axis = int(part == "embedding_A")
        more = max(0, needed.shape[axis] - tensor.shape[axis])
        return torch.nn.functional.pad(tensor, (0, more) if axis else (0, 0, 0, more))

    def put(self, tensors: Tensors) -> None:
        """Swap tensors in, and keep the sizes and ties that the model reports true."""
        config = self.model.config.get_text_config()
        was_tied, rows = self._tied(), self.rows()[-1]
        for key, tensor in tensors.items():
            module, _, attribute = key.rpartition(".")
            setattr(self.modules[module], attribute, tensor)
            for size in ("num_embeddings", "out_features"):
                if key in self.per_token and hasattr(self.modules[module], size):
                    setattr(self.modules[module], size, len(tensor))
        if self.rows()[-1] != rows:
            config.vocab_size = self.rows()[-1]
        if self._tied() != was_tied:
            self.model.config.tie_word_embeddings = config.tie_word_embeddings = not was_tied

    def untie(self, key: str) -> None:
        """Give a tensor its own memory, so that changing it in place leaves the other end of the model alone."""
        if key in self.per_token and self.tied_to(key):
            self.put({key: torch.nn.Parameter(self[key].clone(), requires_grad=False)})

    def rows(self) -> list[int]:
        """How many tokens the embedding has, then the head if there is one."""
        return [getattr(end, "out_features", len(end.weight)) for end in (self.embedding, self.head) if end is not None]

    def _tied(self) -> bool:
        return self.head is not None and self.head.weight is self.embedding.weight


def _quantised(tensor: Any) -> bool:
    return type(tensor).__module__.startswith("bitsandbytes")
