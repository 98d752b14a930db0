"""PEFT's `trainable_token_indices`: single rows of the embedding or the head, which an adapter replaces."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from . import keys
from .weights import Tensors, Weights


@dataclass
class Rows:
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
