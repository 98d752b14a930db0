"""An estimate of the memory that a stack's weights take, against the manifest's hardware."""

import math
from collections.abc import Iterator

from ...common.loading import precision
from ...common.manifest import Manifest, Model
from ..finding import Finding
from .fit import LAYER
from .headers import Shapes
from .needs import Config

BYTES_PER_WEIGHT = {"4bit": 0.5625, "8bit": 1.0}  # NF4 keeps a float32 scale for every 64 weights.
NOT_QUANTIZED = ("visual", "vision_", "audio_tower", "connector", "multi_modal_projector")
HEADROOM = 0.85  # The rest is for activations and the cache of keys and values.
FIX = "Choose larger hardware and set hardware.memory_gb to match, or set model.quantization or a 16-bit model.dtype."


def check_memory(manifest: Manifest, base: Shapes, attached: int, bits: str, config: Config) -> Iterator[Finding]:
    """`attached` counts the weights of unmerged adapters, `bits` is the quantisation in effect, `config` the base's."""
    assert manifest.model
    limit = manifest.hardware.memory_gb
    float_bytes = float_bits(manifest.model, config, on_gpu=manifest.hardware.accelerator == "gpu") // 8
    base_bytes = sum(math.prod(shape) * _bytes_per_weight(key, shape, bits, float_bytes) for key, shape in base.items())
    needed = (base_bytes + attached * 4) / 1e9
    form = f"{float_bytes * 8}-bit floats" if bits == "none" else bits
    estimate = f"The weights take about {_amount(needed)} in {form}"
    if limit is None:
        fix = "Set hardware.memory_gb."
        yield Finding("unchecked", "memory", "endpoint.toml", f"{estimate}, and the hardware's memory is unknown.", fix)
    elif needed > limit:
        yield Finding("error", "memory", "endpoint.toml", f"{estimate}, but the hardware has {limit:g} GB.", FIX)
    elif needed > limit * HEADROOM:
        problem = f"{estimate}, which leaves little of the hardware's {limit:g} GB for requests."
        yield Finding("warning", "memory", "endpoint.toml", problem, FIX)
    else:
        yield Finding("info", "memory", "endpoint.toml", f"{estimate}, of the hardware's {limit:g} GB.")


def float_bits(model: Model, config: Config, *, on_gpu: bool) -> int:
    """Those of each weight that is not quantised. `config` is the base's."""
    dtype: str = model.dtype
    if dtype == "auto" and on_gpu and model.device_map != "cpu":
        dtype = precision.gpu_dtype(model.auto_class, config)
    return 16 if dtype in precision.HALF else 32


def _bytes_per_weight(key: str, shape: tuple[int, ...], bits: str, float_bytes: int) -> float:
    is_linear_layer = len(shape) == 2 and LAYER.search(f".{key}")
    if bits in BYTES_PER_WEIGHT and is_linear_layer and not any(part in key for part in NOT_QUANTIZED):
        return BYTES_PER_WEIGHT[bits]
    return float_bytes


def _amount(gigabytes: float) -> str:
    if gigabytes >= 1:
        return f"{gigabytes:,.1f} GB"
    return f"{math.ceil(gigabytes * 1000)} MB"
