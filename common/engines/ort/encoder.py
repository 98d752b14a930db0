"""The ONNX Runtime engine for BERT, RoBERTa, XLM-R, DistilBERT and MPNet."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...errors import Fault
from . import bert
from .graph import Session, as_array, require_memory

PACKED_TOKENS = 128  # Shorter texts share a run, to read the weights once. Attention's cost grows with its square.
NO_BIAS = np.zeros((1, 1, 0, 0), np.float32)

Ids = Sequence[int] | np.ndarray


class EncoderEngine:
    """Stands in for the `forward` of a base model, whose embeddings and pooler it goes on using. It is thread-safe."""

    def __init__(self, base: Any, samples: bert.Samples | None = None) -> None:
        """In int8 if there are `samples`, else in float32."""
        body = getattr(base, bert.body_name(base))
        require_memory(sum(weight.numel() for weight in body.parameters()))
        self._session = Session(bert.build_graph(base, samples), optimize=False)  # It would fuse what is faster apart.
        self._embeddings, self._pooler = _Embeddings(base.embeddings), getattr(base, "pooler", None)
        self._most_packed = PACKED_TOKENS if samples is None else 0  # In int8, a run's texts would share their scales.
        self._distance_bias = _distance_bias(base) if bert.has_distance_bias(base) else None

    def __call__(
        self, input_ids: torch.Tensor, attention_mask: Any = None, token_type_ids: Any = None, **options: Any
    ) -> Any:
        """The hidden states of padding are zeros."""
        _refuse_options(options)
        ids = input_ids.numpy()
        kept = np.ones(ids.shape, bool) if attention_mask is None else attention_mask.numpy().astype(bool)
        if kept.shape != ids.shape or (kept[:, 1:] > kept[:, :-1]).any():
            raise Fault("On ONNX Runtime, attention_mask may hide only a row's end.", "Pad on the right.")
        type_ids = None if token_type_ids is None else _unpadded(token_type_ids.numpy(), kept)
        states = np.concatenate(self.hidden_states(_unpadded(ids, kept), type_ids))
        padded = np.zeros((*ids.shape, states.shape[-1]), np.float32)
        padded[kept] = states
        hidden = torch.from_numpy(padded)
        pooled = self._pooler(hidden) if self._pooler else None
        output = BaseModelOutputWithPooling(last_hidden_state=hidden, pooler_output=pooled)
        return output.to_tuple() if options.get("return_dict") is False else output

    def hidden_states(self, ids: Sequence[Ids], type_ids: Sequence[Ids] | None = None) -> list[np.ndarray]:
        """An array of [tokens, width] for each text's ids, which have no padding."""
        packs = self._pack([len(row) for row in ids])
        embedded = [self._embeddings.of(row, type_ids[index] if type_ids else 0) for index, row in enumerate(ids)]
        runs = (self._inputs([embedded[index] for index in pack]) for pack in packs)
        states = list(embedded)  # A text of no tokens is in no pack.
        for pack, hidden in zip(packs, self._session.run_each(runs), strict=True):
            start = 0
            for index in pack:
                states[index] = hidden[0, start : start + len(ids[index])]
                start += len(ids[index])
        return states

    def _pack(self, lengths: list[int]) -> list[list[int]]:
        """The texts of each run, the longest first."""
        packs: list[list[int]] = []
        room = 0
        for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
            if not lengths[index]:
                break
            if lengths[index] > room:
                packs.append([])
                room = self._most_packed
            packs[-1].append(index)
            room -= lengths[index]
        return packs

    def _inputs(self, texts: list[np.ndarray]) -> list[np.ndarray]:
        """Texts lie end to end, and the bias keeps each from attending to the others."""
        embeddings = np.concatenate(texts)
        tokens, bias = len(embeddings), NO_BIAS
        if len(texts) > 1 or self._distance_bias is not None:
            owners = np.repeat(range(len(texts)), [len(text) for text in texts])
            bias = np.where(owners[:, None] == owners, np.float32(0), np.float32(-np.inf))[None, None]
        if self._distance_bias is not None:
            bias = bias + self._distance_bias[:, :tokens, :tokens]
        return [embeddings[None], bias, np.array(bias is not NO_BIAS)]


class _Embeddings:
    """Views in NumPy. torch is slow to call, and its threads would go on spinning on the cores that the graph needs."""

    def __init__(self, module: Any) -> None:
        self._tables = {name: weight.detach().numpy() for name, weight in module.named_parameters()}
        self._padding = module.position_embeddings.padding_idx

    def of(self, row: Ids, type_ids: Ids | int) -> np.ndarray:
        ids = np.asarray(row, np.int64)
        if self._padding is None:
            positions = np.arange(len(ids))
        else:  # RoBERTa and MPNet count on from the padding's id, and skip that token.
            counted = ids != self._padding
            positions = counted.cumsum() * counted + self._padding
        summed = self._tables["word_embeddings.weight"].take(ids, axis=0)
        if "token_type_embeddings.weight" in self._tables:
            summed += self._tables["token_type_embeddings.weight"].take(type_ids, axis=0)
        summed += self._tables["position_embeddings.weight"].take(positions, axis=0)
        return summed


def _distance_bias(base: Any) -> np.ndarray:
    """MPNet's, as [heads, queries, keys]. It is a view of one row a head, since only the distance counts."""
    longest = max(base.config.max_position_embeddings, PACKED_TOKENS)
    buckets = base.encoder.relative_position_bucket(torch.arange(1 - longest, longest))
    by_distance = as_array(base.encoder.relative_attention_bias(buckets).T)
    return sliding_window_view(by_distance, longest, axis=1)[:, ::-1]


def _unpadded(rows: np.ndarray, kept: np.ndarray) -> list[np.ndarray]:
    return [row[mask] for row, mask in zip(rows, kept, strict=True)]


def _refuse_options(options: dict[str, Any]) -> None:
    """Those that would change the result. Like the model, it ignores the rest."""
    for name in ("position_ids", "inputs_embeds", "output_hidden_states", "output_attentions"):
        if options.get(name) is not None and options[name] is not False:
            raise Fault(f"On ONNX Runtime, an encoder does not take {name}.", "Set ENGINE to torch.")
