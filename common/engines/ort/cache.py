"""Converted graphs on disk, found by the content of what they were made from."""

import hashlib
import inspect
import logging
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from ...machine import cache_folder
from .graph import Graph

__all__ = ["load_graphs"]

log = logging.getLogger("handlerkit")

CHECKSUMS = "checksums.txt"
KEPT_CONVERSIONS = 4

Convert = Callable[[Any, bool], list[Graph]]  # Takes the model, and whether to quantise it.


def load_graphs(model: Any, convert: Convert, *, quantized: bool) -> list[Graph]:
    """A cache that is damaged or cannot be written only costs the conversion."""
    if not quantized:  # These hold the weights as they are, so reading them back would save nothing.
        return convert(model, False)
    try:
        cache = cache_folder("graphs")
    except ValueError:
        return convert(model, True)
    folder = cache / _fingerprint(model, convert)
    if _is_intact(folder):
        with suppress(OSError):  # Another replica may be clearing the cache.
            return [_read(part) for part in _parts(folder)]
    if folder.exists():
        log.warning("The cached conversion in %s is damaged, so it is made again.", folder)
        shutil.rmtree(folder, ignore_errors=True)
    graphs = convert(model, True)
    try:
        _store(graphs, folder)
        log.info("Converted the model to int8, and cached that in %s", folder)
    except (OSError, SafetensorError) as error:
        log.warning("Converted the model to int8, but could not cache that: %s", error)
    return graphs


def _fingerprint(model: Any, convert: Convert) -> str:
    # A name or a date would not do: two fine-tunes at one path must never share a conversion.
    config = {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}
    digest = hashlib.sha256(str(sorted(config.items())).encode())
    for code in (*sorted(Path(__file__).parent.glob("*.py")), Path(inspect.getfile(convert))):
        digest.update(code.read_bytes())
    for module in model.modules():
        digest.update(repr(getattr(module, "scaling", None)).encode())  # A LoRA's alpha is in no tensor.
    for name, weight in model.named_parameters():
        digest.update(f"{name} {weight.shape}".encode())
        digest.update(weight.detach().float().contiguous().numpy())
    return digest.hexdigest()[:32]


def _is_intact(folder: Path) -> bool:
    """safetensors checks only its header, and damaged weights would give wrong answers with no error."""
    try:
        return (folder / CHECKSUMS).read_bytes() == _checksums(folder)
    except OSError:
        return False


def _checksums(folder: Path) -> bytes:
    lines = []
    for part in _parts(folder):
        with part.open("rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {part.name}\n")
    return "".join(lines).encode()


def _parts(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"))


def _read(path: Path) -> Graph:
    arrays = load_file(path)
    return Graph(arrays.pop("nodes").tobytes(), arrays)


def _store(graphs: list[Graph], folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".draft-") as scratch:
        draft = Path(scratch, "graphs")
        draft.mkdir()
        for number, part in enumerate(graphs):
            save_file({"nodes": np.frombuffer(part.nodes, np.uint8), **part.weights}, draft / f"{number}.safetensors")
        (draft / CHECKSUMS).write_bytes(_checksums(draft))
        draft.rename(folder)
    newest_first = sorted(folder.parent.glob("[!.]*"), key=lambda each: each.stat().st_mtime, reverse=True)
    for old in newest_first[KEPT_CONVERSIONS:]:
        shutil.rmtree(old, ignore_errors=True)
