"""Converted graphs on disk, found by the content of what they were made from."""

import hashlib
import logging
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from common.machine import cache_folder

from .conversion import build_graphs
from .graph import Graph

log = logging.getLogger("handlerkit")

PARTS = ("encoder.safetensors", "decoder.safetensors")
CHECKSUMS = "checksums.txt"
CONVERTER = ("int8.py", "graph.py", "conversion.py")
KEPT_CONVERSIONS = 4


def load_graphs(model: Any, *, int8: bool) -> list[Graph]:
    """The encoder and the decoder. A cache that is damaged or cannot be written only costs the conversion."""
    if not int8:  # These hold the weights as they are, so reading them back would save nothing.
        return build_graphs(model, quantized=False)
    try:
        cache = cache_folder("t5")
    except ValueError:
        return build_graphs(model, quantized=True)
    folder = cache / _fingerprint(model)
    if _is_intact(folder):
        with suppress(OSError):  # Another replica may be clearing the cache.
            return [_read(folder / part) for part in PARTS]
    if folder.exists():
        log.warning("The cached conversion in %s is damaged, so it is made again.", folder)
        shutil.rmtree(folder, ignore_errors=True)
    graphs = build_graphs(model, quantized=True)
    try:
        _store(graphs, folder)
        log.info("Converted the model to int8, and cached that in %s", folder)
    except (OSError, SafetensorError) as error:
        log.warning("Converted the model to int8, but could not cache that: %s", error)
    return graphs


def _fingerprint(model: Any) -> str:
    # A name or a date would not do: two fine-tunes at one path must never share a conversion.
    config = {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}
    digest = hashlib.sha256(str(sorted(config.items())).encode())
    for source in CONVERTER:
        digest.update(Path(__file__).with_name(source).read_bytes())
    for weight in model.parameters():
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
    for part in PARTS:
        with (folder / part).open("rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {part}\n")
    return "".join(lines).encode()


def _read(path: Path) -> Graph:
    arrays = load_file(path)
    return Graph(arrays.pop("nodes").tobytes(), arrays)


def _store(graphs: list[Graph], folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".draft-") as scratch:
        draft = Path(scratch, "graphs")
        draft.mkdir()
        for graph, part in zip(graphs, PARTS, strict=True):
            save_file({"nodes": np.frombuffer(graph.nodes, np.uint8), **graph.weights}, draft / part)
        (draft / CHECKSUMS).write_bytes(_checksums(draft))
        draft.rename(folder)
    newest_first = sorted(folder.parent.glob("[!.]*"), key=lambda each: each.stat().st_mtime, reverse=True)
    for old in newest_first[KEPT_CONVERSIONS:]:
        shutil.rmtree(old, ignore_errors=True)
