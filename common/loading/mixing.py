"""LoRA layers that give each row of a batch its own adapters, for the passes of one thread."""

import itertools
from collections.abc import Iterable
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.nn.functional import linear

from ..errors import Refusal
from ..fields import show

LINEAR_LAYERS = ("Linear", "Linear4bit", "Linear8bitLt")  # PEFT's classes that only add to their base layer's output.

Layout = tuple[tuple[str, int, float], ...]  # The slot, rank and scale of each of a layer's LoRAs.


class Choice:
    """The slots of each row's adapters. Rows with the same ones are a group, and groups are padded to one size."""

    def __init__(self, rows: list[tuple[str, ...]]) -> None:
        self.rows = rows
        self.groups: dict[tuple[str, ...], list[int]] = {}
        for index, slots in enumerate(rows):
            self.groups.setdefault(slots, []).append(index)
        self._picks: dict[tuple[Layout, torch.device], _Picks] = {}

    def picks(self, layout: Layout, device: torch.device) -> "_Picks":
        if (layout, device) not in self._picks:
            self._picks[layout, device] = self._pick(layout, device)
        return self._picks[layout, device]

    def _pick(self, layout: Layout, device: torch.device) -> "_Picks":
        stacked = [(slot, scale) for slot, rank, scale in layout for _ in range(rank)]
        own = [[index for index, (slot, _) in enumerate(stacked) if slot in slots] for slots in self.groups]
        ranks = torch.tensor(_padded(own, len(stacked)), dtype=torch.long, device=device)  # With the row of zeros.
        scales = torch.tensor([*(scale for _, scale in stacked), 0.0], device=device)
        grouped = list(itertools.chain(*_padded(list(self.groups.values()), -1)))
        places = [grouped.index(row) for row in range(len(self.rows))]
        in_the_batch = ranks.new_tensor(grouped).clamp(min=0)
        return _Picks(ranks.flatten(), scales[ranks][:, None], in_the_batch, ranks.new_tensor(places))


class _Picks(NamedTuple):
    ranks: torch.Tensor  # Each group's rows of a layer's stacked matrices.
    scales: torch.Tensor  # [groups, 1, ranks]
    grouped: torch.Tensor  # Each group's rows of the batch. Any row serves as padding.
    places: torch.Tensor  # Where each row of the batch is in `grouped`.


CHOICE: ContextVar[Choice | None] = ContextVar("choice", default=None)


class MixedLora:
    """Stands in for a PEFT layer's `forward`, and calls it unless there is a `CHOICE`."""

    def __init__(self, layer: Any, slots: list[str]) -> None:
        self._base, self._peft_forward = layer.base_layer, layer.forward
        self._loras = {slot: (layer.lora_A[slot].weight, layer.lora_B[slot].weight) for slot in slots}
        self._scales = layer.scaling
        self._is_quantised = type(layer).__name__ != "Linear"

    def __call__(self, x: torch.Tensor, *args: Any, **options: Any) -> Any:
        choice = CHOICE.get()
        if choice is None:
            return self._peft_forward(x, *args, **options)
        output = self._base(x, *args, **options)
        if not self._loras:
            return output
        if len(choice.groups) > 1:
            return self._add_each_rows_own(output, x, choice)
        for slot in choice.rows[0]:
            if slot in self._loras:
                down, up = self._loras[slot]
                output = self._add(output, linear(linear(x.to(down.dtype), down), up) * self._scales[slot])
        return output

    def _add_each_rows_own(self, output: torch.Tensor, x: torch.Tensor, choice: Choice) -> torch.Tensor:
        """Each group gathers its matrices, so an adapter that no row uses costs nothing."""
        rows, groups = len(choice.rows), len(choice.groups)
        if len(x) != rows:
            raise ValueError(f"A LoRA layer got {len(x)} rows in a batch of {rows}, so their adapters are unknown.")
        layout, downs, ups = self._stacked
        picks = choice.picks(layout, downs.device)
        if not len(picks.ranks):
            return output
        down, up = (each.index_select(0, picks.ranks).view(groups, -1, each.shape[1]) for each in (downs, ups))
        grouped = x.index_select(0, picks.grouped).reshape(groups, -1, x.shape[-1]).to(down.dtype)
        change = torch.bmm(torch.bmm(grouped, down.mT) * picks.scales, up)
        return self._add(output, change.view(-1, *output.shape[1:]).index_select(0, picks.places))

    def _add(self, output: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
        """It rounds where PEFT does."""
        if self._is_quantised:
            change = change.to(output.dtype)
        return (output + change).to(output.dtype)

    @cached_property
    def _stacked(self) -> tuple[Layout, torch.Tensor, torch.Tensor]:
        """All A and all B matrices, with a row for each rank. PEFT's become views of these, so none is held twice."""
        layout = tuple((slot, len(down), self._scales[slot]) for slot, (down, _) in self._loras.items())
        with torch.inference_mode(False), torch.no_grad():  # Parameters cannot hold inference tensors.
            downs = _above_zeros([down for down, _ in self._loras.values()])
            ups = _above_zeros([up.T for _, up in self._loras.values()])
            start = 0
            for down, up in self._loras.values():
                own = slice(start, start + len(down))
                down.data, up.data = downs[own], ups[own].T
                start = own.stop
        return layout, downs, ups


def require_attached(names: Iterable[str], attached: list[str]) -> None:
    for name in names:
        if name not in attached:
            problem = f"There is no attached adapter {show(name)}."
            raise Refusal(problem, f"Choose among {attached}.", kind="unknown-adapter")


def mix(layers: dict[str, Any]) -> dict[str, str]:
    """Make PEFT's layers heed `CHOICE`. Returns the slots that only PEFT can compute, each with the reason."""
    reasons: dict[str, str] = {}
    for name, layer in layers.items():
        slots = []
        for slot in layer.r:
            if reason := _why_not(name, layer, slot):
                reasons.setdefault(slot, reason)
            else:
                slots.append(slot)
        if type(layer).__name__ in LINEAR_LAYERS:
            layer.forward = MixedLora(layer, slots)
    return reasons


def _why_not(name: str, layer: Any, slot: str) -> str | None:
    if type(layer).__name__ not in LINEAR_LAYERS:
        return f"it adapts {name}, which is no plain linear layer"
    if "experts" in name.split("."):
        return "it adapts experts, each of which sees only some rows"
    if slot in layer.lora_variant:
        return "it is a DoRA, or another variant of LoRA"
    if layer.lora_B[slot].bias is not None:
        return "it has lora_bias"
    return None


def _padded(lists: list[list[int]], filler: int) -> list[list[int]]:
    width = max(map(len, lists))
    return [each + [filler] * (width - len(each)) for each in lists]


def _above_zeros(matrices: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([*matrices, torch.zeros_like(matrices[0][:1])])
