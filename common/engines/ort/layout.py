"""Where the heads of one pass are: by group in the linear layers, and by slot in attention.

Attention never gets one query alone. For that, ONNX Runtime has other kernels, which add up in another order, and int8
turns the difference into other text. So a chunk of odd length repeats its last token, and a step is *folded*: the query
heads that share a KV head go in as several tokens of one head, which also reads the cache only once. What either writes
past the sequence's end, the next pass overwrites.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

MASKED = np.float32(-1e30)

Input = TypeVar("Input")  # An array, or its name in the graph.


class Layout(NamedTuple, Generic[Input]):
    """The graph's inputs after the embeddings, in order."""

    to_slots: Input  # [slots, tokens, heads]: which of the projections' heads goes there.
    to_groups: Input  # [groups, rows, heads]: which of attention's.
    scored: Input  # The tokens that need scores.
    last_positions: Input  # By slot.
    longest: Input
    appended: Input  # By slot. 0 leaves a slot as it is.
    is_folded: Input
    positions: Input  # This and the next are read only if it is.
    mask: Input


@dataclass
class Heads:
    query: int
    kv: int
    can_fold: bool  # A sliding window would move on with each folded token.

    @property
    def folded_tokens(self) -> int:
        return max(2, self.query // self.kv)

    def lay_out(
        self, groups: np.ndarray, slots: np.ndarray, lengths: np.ndarray, count: int, scored: int
    ) -> Layout[np.ndarray]:
        """Each sequence gets `count` tokens. `groups` holds their numbers, which run sequence by sequence."""
        is_folded = count == 1 and self.can_fold
        sources, results = self._folded() if is_folded else self._padded(count)
        tokens, span = len(sources), slots.max() + 1

        places = np.empty((len(slots), count), np.int64)
        places.flat[groups] = np.arange(groups.size)
        repeated = places[:, np.arange(tokens).clip(max=count - 1), None]
        to_slots = np.zeros((span, *sources.shape), np.int64)
        to_slots[slots] = repeated * (self.query + 2 * self.kv) + sources
        heads_a_slot = tokens * (sources.shape[1] - 2 * self.kv)
        to_groups = slots[groups // count, None] * heads_a_slot + results[groups % count]

        last_positions, appended = np.zeros((2, span), np.int32)
        last_positions[slots], appended[slots] = lengths + tokens - 1, tokens
        longest = last_positions.max(keepdims=True) + 1
        positions = np.zeros((span, tokens if is_folded else 1), np.int64)
        positions[slots] = lengths[:, None]
        mask = (np.arange(longest[0]) > positions[:, None, :, None]) * MASKED
        lengths_by_slot = (last_positions, longest, appended)
        scored_places = places[:, -scored:].ravel()
        return Layout(to_slots, to_groups, scored_places, *lengths_by_slot, np.array([is_folded]), positions, mask)

    def _padded(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """For each token of a slot, the heads that it is made of; and for each real token, where its results are."""
        sources = np.tile(np.arange(self.query + 2 * self.kv), (count + count % 2, 1))
        return sources, np.arange(count * self.query).reshape(count, -1)

    def _folded(self) -> tuple[np.ndarray, np.ndarray]:
        """Like `_padded`. Token `n` has the `n`th query head of each KV head."""
        queries = np.resize(np.arange(self.query).reshape(self.kv, -1).T, (self.folded_tokens, self.kv))
        keys_and_values = np.tile(self.query + np.arange(2 * self.kv), (self.folded_tokens, 1))
        results = np.arange(self.query).reshape(-1, self.kv).T
        return np.hstack([queries, keys_and_values]), results.reshape(1, -1)
