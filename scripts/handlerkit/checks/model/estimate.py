"""What a model will need, told from its files before there is a manifest to check."""

import math
from pathlib import Path

from ...common.loading import precision
from ...common.source import Source, Unreachable, first_line
from .headers import read_shapes
from .needs import BITSANDBYTES, QUANTIZERS, Config, quantization_method
from .own_repo import OwnRepo

PICKLE_INDEX = "pytorch_model.bin.index.json"


def count_weights(base: Source) -> int:
    names = [name for name in base.weight_files if name.endswith(".safetensors")]
    if not names:
        return _count_pickled(base)
    shapes = read_shapes(base, names, OwnRepo(Path(base.location)))
    return sum(map(math.prod, shapes.values()))


def packages_for(config: Config) -> list[str]:
    """Beyond transformers and PEFT."""
    method = quantization_method(config)
    packages = QUANTIZERS.get(method or "", [])[:1]
    if method == "bitsandbytes":
        packages = [BITSANDBYTES]
    elif method == "gptq":
        packages.append("optimum")
    if _uses_timm(config):
        packages.append("timm")
    return packages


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


def _uses_timm(config: Config) -> bool:
    backbone = config.get("backbone_config")
    if isinstance(backbone, dict):
        return backbone.get("model_type") == "timm_backbone"
    named_in_timm = bool(config.get("backbone")) and config.get("use_timm_backbone", True)
    return named_in_timm or config.get("model_type") == "timm_wrapper"
