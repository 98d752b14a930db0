"""Where the tokens of one pass are: by group in the linear layers, and by slot in attention."""

from typing import NamedTuple

import numpy as np


class Layout(NamedTuple):
    """The graph's inputs after the embeddings, in order."""

    to_slots: np.ndarray  # [slots, tokens]: a group and a row for each.
    to_groups: np.ndarray  # [groups, rows]: a slot and a token for each.
    scored: np.ndarray  # The group and row of each token that needs scores.
    last_positions: np.ndarray  # By slot.
    longest: np.ndarray
    appended: np.ndarray  # By slot. 0 leaves a slot as it is.


def lay_out(groups: np.ndarray, slots: np.ndarray, lengths: np.ndarray, count: int, scored: int) -> Layout:
    """Each sequence gets `count` tokens. `groups` holds their numbers, which run sequence by sequence.

    Attention gets an even number of tokens, so an odd count repeats its last, which the next pass overwrites. For one
    token alone ONNX Runtime has other kernels, which add up in another order, and int8 turns that into other text.
    """
    padded = count + count % 2
    places = np.empty(len(slots) * count, np.int64)
    places[groups.ravel()] = np.arange(groups.size)
    places = _pairs(places, groups.shape[1]).reshape(len(slots), count, 2)

    span = slots.max() + 1
    to_slots = np.zeros((span, padded, 2), np.int64)
    to_slots[slots, :count], to_slots[slots, count:] = places, places[:, -1:]
    to_groups = _pairs(groups, count)
    to_groups[..., 0] = slots[to_groups[..., 0]]
    last_positions, appended = np.zeros((2, span), np.int32)
    last_positions[slots], appended[slots] = lengths + padded - 1, padded
    longest = last_positions.max(keepdims=True) + 1
    return Layout(to_slots, to_groups, places[:, -scored:].reshape(-1, 2), last_positions, longest, appended)


def _pairs(numbers: np.ndarray, width: int) -> np.ndarray:
    return np.stack(np.divmod(numbers, width), axis=-1)
