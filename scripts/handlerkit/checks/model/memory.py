"""An estimate of the memory that a handler's weights take, against the manifest's hardware."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...common.loading import precision
from ...common.manifest import Manifest, Model
from ...common.source import Source, Unreachable, first_line
from ..finding import Finding
from .fit import LAYER
from .headers import Shapes, read_shapes
from .needs import Config

BYTES_PER_WEIGHT = {"4bit": 0.5625, "8bit": 1.0}  # NF4 keeps a float32 scale for every 64 weights.
NOT_QUANTIZED = ("visual", "vision_", "audio_tower", "connector", "multi_modal_projector")
PICKLE_INDEX = "pytorch_model.bin.index.json"
HEADROOM = 0.85  # The rest is for activations and the KV cache.
FIX = "Choose larger hardware and set hardware.memory_gb to match, or set model.quantization or a 16-bit model.dtype."


@dataclass(frozen=True)
class Footprint:
    """What one stack's weights take."""

    name: str
    gigabytes: float
    form: str


def footprint(model: Model, base: Shapes, attached: int, bits: str, config: Config, *, on_gpu: bool) -> Footprint:
    """`attached` counts the weights of unmerged adapters, `bits` is the quantisation in effect, `config` the base's."""
    float_bytes = float_bits(model, config, on_gpu=on_gpu) // 8
    base_bytes = sum(math.prod(shape) * _bytes_per_weight(key, shape, bits, float_bytes) for key, shape in base.items())
    form = f"{float_bytes * 8}-bit floats" if bits == "none" else bits
    return Footprint(model.name or "model", (base_bytes + attached * 4) / 1e9, form)


def check_memory(manifest: Manifest, footprints: list[Footprint]) -> Iterator[Finding]:
    """The stacks share one instance."""
    if not footprints:
        return
    limit = manifest.hardware.memory_gb
    needed = sum(each.gigabytes for each in footprints)
    estimate = f"The weights take about {_amount(needed)} in {footprints[0].form}"
    if manifest.models:
        shares = ", ".join(f"{each.name} {_amount(each.gigabytes)} in {each.form}" for each in footprints)
        estimate = f"The weights take about {_amount(needed)} ({shares})"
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
    """The bits in each weight that is not quantised. `config` is the base's."""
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


def count_weights(base: Source) -> int:
    """For `new`, which chooses the hardware before there is a manifest to check."""
    names = [name for name in base.weight_files if name.endswith(".safetensors")]
    if not names:
        return _count_pickled(base)
    return sum(map(math.prod, read_shapes(base, names, {}).values()))


def _count_pickled(base: Source) -> int:
    """By their size, since a pickle has no header."""
    if PICKLE_INDEX in base.files:
        size = base.read_json(PICKLE_INDEX).get("metadata", {}).get("total_size", 0)
    elif base.local:
        size = sum(base.file(name).stat().st_size for name in base.weight_files)
    else:
        size = _size_on_hub(base)
    is_half = precision.saved_dtype(base.read_json("config.json")) in precision.HALF
    return size // (2 if is_half else 4)


def _size_on_hub(base: Source) -> int:
    import httpx2
    from huggingface_hub import get_paths_info

    paths = [Path(base.subfolder, name).as_posix() for name in base.weight_files]
    try:
        found = get_paths_info(base.location, paths, revision=base.commit, repo_type=base.repo_type, token=base.token)
    except (OSError, httpx2.HTTPError) as error:
        raise Unreachable(base, f"has weights whose size could not be read ({first_line(error)}).", "Retry.") from error
    return sum(getattr(each, "size", 0) for each in found)
