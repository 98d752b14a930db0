"""Linear layers on integer kernels: weights have a scale a row, and activations a scale a token or a run."""

import math

import numpy as np
import torch

from .graph import GraphWriter, Value

__all__ = ["linears_of"]

ROTATED_BLOCK = 16


def linears_of(
    add: GraphWriter, hidden: Value, weights: list[torch.Tensor], *, quantized: bool, outliers: bool
) -> list[Value]:
    """In float32 or int8. With `outliers`, a few channels of `hidden` are huge, and would round the others away."""
    if not quantized:  # ONNX Runtime lays the weights out anew, so turning them here would be one more copy.
        return [add("FusedMatMul", hidden, add.matrix(weight), transB=1) for weight in weights]
    if outliers:
        hidden, weights = rotate(add, hidden, weights)
    return linears(add, hidden, weights)


def linears(add: GraphWriter, hidden: Value, weights: list[torch.Tensor]) -> list[Value]:
    """`hidden @ weight.T` for each weight. A token's result does not depend on the others in its batch."""
    largest = add("ReduceMax", add("Abs", hidden), axes=[-1])  # If it is 0, so is the result, whatever the levels.
    step, zero = np.float32(1 / 127), np.uint8(128)
    levels = add("QuantizeLinear", add("Div", hidden, largest), step, zero)
    return [
        add("Mul", add("MatMulIntegerToFloat", levels, integers.T, step, scales, zero), largest)
        for integers, scales in map(quantize, weights)
    ]


def linear_by_run(add: GraphWriter, hidden: Value, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Value:
    """One operator, with one scale for all of `hidden`. So a run must hold one text, and no channel may be huge."""
    integers, scales = quantize(weight)
    return add("DynamicQuantizeMatMul", hidden, integers.T, scales, None, bias)


def smoothing(sample: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A scale and a shift for each channel, such that `(hidden - shift) / scale` and `weight * scale` both round well.

    This is SmoothQuant, centred. Nothing is clipped, so a text unlike the sample only rounds more coarsely.
    """
    shift = sample.mean(0)
    reach = (sample - shift).abs().amax(0)
    strength = weight.square().mean(0).sqrt()
    return (_floored(reach) / _floored(strength)).sqrt(), shift


def mean_error(sample: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """What rounding the weight takes from an average token's product. Pooling would not average that away."""
    integers, scales = quantize(weight)
    return (weight - integers * scales[:, None]) @ sample.mean(0)


def rotate(add: GraphWriter, hidden: Value, weights: list[torch.Tensor]) -> tuple[Value, list[torch.Tensor]]:
    """Operands with the same product, in which a huge channel is spread over its block and no longer sets the scale."""
    width = weights[0].shape[1]
    rotation = _hadamard(math.gcd(ROTATED_BLOCK, width))
    blocks = add("MatMul", add("Reshape", hidden, [-1, len(rotation)]), rotation)
    rotated = [(weight.reshape(-1, len(rotation)) @ rotation).reshape(-1, width) for weight in weights]
    return add("Reshape", blocks, add("Shape", hidden)), rotated


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The levels and each row's scale. Without VNNI, x86 adds neighbouring products in 16 bits, and would clip them.

    So the scale also keeps each pair's sum within 128, which times an activation of 255 still fits.
    """
    pairs = weight[:, :-1:2] + weight[:, 1::2]
    scales = torch.cat([weight, pairs], 1).abs_().amax(1).clamp_min(1e-12) / 127
    return (weight / scales[:, None]).round_().to(torch.int8), scales


def _floored(sizes: torch.Tensor) -> torch.Tensor:
    """Or a channel that is next to dead would get an extreme scale."""
    return sizes.clamp_min(sizes.mean() / 10 + 1e-12)


def _hadamard(size: int) -> torch.Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return matrix / math.sqrt(size)
