"""Linear layers for decoding on a CPU, with their weights laid out once for oneDNN's kernels.

torch's own layer lays the weights out again at every call, which does not pay when a batch has few rows.
"""

import logging
from collections.abc import Sequence
from typing import Any

import torch

log = logging.getLogger("handlerkit")

USUAL_ROWS = 8  # A hint for the layout. Any number works.
SAME_INPUT = {"q_proj": ("q_proj", "k_proj", "v_proj"), "gate_proj": ("gate_proj", "up_proj")}


class Product:
    """Layers that read the same input, computed in one call, since each call has a fixed cost."""

    def __init__(self, layers: Sequence[torch.nn.Linear]) -> None:
        self.widths = [layer.out_features for layer in layers]
        self.packed = torch.ops.mkldnn._reorder_linear_weight(
            torch.cat([layer.weight.detach() for layer in layers]), USUAL_ROWS
        )
        self.bias = None
        if layers[0].bias is not None:
            self.bias = torch.cat([layer.bias.detach() for layer in layers])
        self.unread: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # By layer: the input, and its output.

    def take(self, index: int, hidden: torch.Tensor) -> torch.Tensor:
        if index not in self.unread or self.unread[index][0] is not hidden:
            whole = torch.ops.mkldnn._linear_pointwise(hidden, self.packed, self.bias, "none", [], "")
            parts = [whole]
            if len(self.widths) > 1:
                parts = whole.split(self.widths, -1)
            self.unread = {number: (hidden, part) for number, part in enumerate(parts)}
        return self.unread.pop(index)[1]


class PackedLinear(torch.nn.Module):
    def __init__(self, product: Product, index: int) -> None:
        super().__init__()
        self.product, self.index = product, index

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.product.take(self.index, hidden)


def pack_linear_layers(model: Any) -> None:
    """Replace a float32 Llama's linear layers, a few at a time so that its memory is never doubled."""
    on_cpu = all(tensor.device.type == "cpu" for tensor in model.parameters())
    if not on_cpu or model.dtype != torch.float32 or model.config.model_type != "llama":
        return
    try:
        Product([torch.nn.Linear(8, 8)]).take(0, torch.zeros(1, 8))
    except (AttributeError, RuntimeError) as error:
        log.info("Keeping torch's own linear layers, since this build has no oneDNN: %s", error)
        return
    for name in [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]:
        path, _, child = name.rpartition(".")
        parent, group = model.get_submodule(path), SAME_INPUT.get(child, (child,))
        if type(getattr(parent, child)) is torch.nn.Linear:  # Else it was packed with its group.
            product = Product([getattr(parent, each) for each in group])
            for index, each in enumerate(group):
                setattr(parent, each, PackedLinear(product, index))
