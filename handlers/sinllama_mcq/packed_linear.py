"""Linear layers for decoding on a CPU, with their weights laid out once for oneDNN's kernels.

torch's own layer lays the weights out again at every call, which is most of a step's time when a batch has few rows.
"""

import logging
from typing import Any

import torch

log = logging.getLogger("handlerkit")

USUAL_ROWS = 8  # A hint for the layout. Any number works.


class PackedLinear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), USUAL_ROWS)
        self.bias = linear.bias

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(hidden, self.packed, self.bias, "none", [], "")


def pack_linear_layers(model: Any) -> None:
    """Replace a float32 Llama's linear layers, one at a time so that its memory is never doubled."""
    on_cpu = all(tensor.device.type == "cpu" for tensor in model.parameters())
    if not on_cpu or model.dtype != torch.float32 or model.config.model_type != "llama":
        return
    try:
        PackedLinear(torch.nn.Linear(8, 8).requires_grad_(False))(torch.zeros(1, 8))
    except (AttributeError, RuntimeError) as error:
        log.info("Keeping torch's own linear layers, since this build has no oneDNN: %s", error)
        return
    for name in [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]:
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, PackedLinear(model.get_submodule(name)))
