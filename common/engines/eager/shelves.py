"""Where each sequence's KV cache is. Those of like length share a shelf: one padded batch, kept from step to step."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..engine import Prompt
from .graphs import Bucket, Graphs
from .past import Past

MOST_APART = 3  # So few sequences get a shelf each. Drafts make them miss steps, and every regrouping is a copy.
SHORT = 255  # Up to this length all share a shelf. Beyond it, those within one power of two do.


@dataclass(eq=False)
class _Shelf:
    prompts: list[Prompt]  # One for each row. Some may have left since.
    cache: Past | Bucket


class Shelves:
    """A failure harms only the caches of the prompts that the call was about."""

    def __init__(self) -> None:
        self.is_ragged = False  # Whether one pass of the model can take several shelves.
        self._shelves: dict[Prompt, _Shelf] = {}

    def put(self, prompts: list[Prompt], cache: Past | Bucket) -> None:
        self._shelves |= dict.fromkeys(prompts, _Shelf(prompts, cache))

    def remove(self, prompt: Prompt) -> None:
        self._shelves.pop(prompt, None)

    def footprint(self, lengths: list[int]) -> int:
        groups = self._groups(lengths)
        return sum(len(group) * max(lengths[index] for index in group) for group in groups)

    def alone(self, prompt: Prompt) -> Past:
        """Its own cache, which breaks up a shelf that it shares."""
        shelf = self._shelves[prompt]
        if isinstance(shelf.cache, Past) and len(shelf.prompts) == 1:
            return shelf.cache
        for member, past in zip(shelf.prompts, shelf.cache.split(), strict=True):
            if self._shelves.get(member) is shelf:
                self.put([member], past)
        return self.alone(prompt)

    def arrange(self, lengths: Mapping[Prompt, int]) -> tuple[list[Prompt], list[Past]]:
        """Shelves that hold just these prompts, and the order of their rows."""
        prompts = list(lengths)
        rows, pasts = [], []
        for group in self._groups(list(lengths.values())):
            members = [prompts[index] for index in group]
            past = self._holding(members)
            if not isinstance(past, Past):
                past = Past.join([self.alone(member) for member in members])
                self.put(members, past)
            rows += members
            pasts.append(past)
        return rows, pasts

    def in_bucket(self, lengths: Mapping[Prompt, int], graphs: Graphs) -> Bucket | None:
        """A bucket that holds just these prompts, in this order. None if they fit in none."""
        prompts = list(lengths)
        held = self._holding(prompts)
        if isinstance(held, Bucket) and held.steps_left:
            return held
        bucket = graphs.smallest(len(prompts), max(lengths.values()))
        if bucket:
            for prompt in list(self._shelves):
                if isinstance(self._shelves[prompt].cache, Bucket):  # All buckets have the same memory.
                    self.alone(prompt)
            bucket.load([self.alone(prompt) for prompt in prompts])
            self.put(prompts, bucket)
        return bucket

    def _holding(self, prompts: list[Prompt]) -> Past | Bucket | None:
        shelf = self._shelves[prompts[0]]
        if shelf.prompts == prompts and all(self._shelves[prompt] is shelf for prompt in prompts):
            return shelf.cache
        return None

    def _groups(self, lengths: list[int]) -> Iterable[list[int]]:
        """The indices of the sequences on each shelf."""
        groups: dict[int, list[int]] = {}
        for index, length in enumerate(lengths):
            if not self.is_ragged:
                shelf = 0
            elif len(lengths) <= MOST_APART:
                shelf = index
            else:
                shelf = max(length, SHORT).bit_length()
            groups.setdefault(shelf, []).append(index)
        return groups.values()
