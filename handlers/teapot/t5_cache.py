"""Converted graphs on disk, found by the content of what they were made from."""

import hashlib
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

import t5_graph
from common.machine import cache_folder
from t5_graph import GraphBuilder, ov

log = logging.getLogger("handlerkit")

PARTS = ("encoder.xml", "decoder.xml")
KEPT_CONVERSIONS = 4


def load_graphs(model: Any, *, int8: bool) -> list[ov.Model]:
    """The encoder and the decoder. A cache that is damaged or cannot be written only costs the conversion."""
    builder = GraphBuilder(model, int8=int8)
    if not int8:  # These hold the weights as they are, so reading them back would save nothing.
        return [builder.encoder(), builder.decoder()]
    name = _fingerprint(model)
    try:
        folder = cache_folder("t5") / name
    except ValueError:
        return [builder.encoder(), builder.decoder()]
    if folder.is_dir():
        try:
            return [ov.Core().read_model(folder / part) for part in PARTS]
        except RuntimeError:
            shutil.rmtree(folder, ignore_errors=True)
    graphs = [builder.encoder(), builder.decoder()]
    try:
        _store(graphs, folder)
        log.info("Converted the model to int8, and cached that in %s", folder)
    except (OSError, RuntimeError) as error:
        log.warning("Converted the model to int8, but could not cache that: %s", error)
    return graphs


def _fingerprint(model: Any) -> str:
    # A name or a date would not do: two fine-tunes at one path must never share a conversion.
    config = {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}
    digest = hashlib.sha256(
        f"{ov.__version__} {sorted(config.items())}".encode() + Path(t5_graph.__file__).read_bytes()
    )
    for weight in model.parameters():
        digest.update(weight.detach().float().contiguous().numpy())
    return digest.hexdigest()[:32]


def _store(graphs: list[ov.Model], folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".draft-") as scratch:
        (draft := Path(scratch, "graphs")).mkdir()
        for graph, part in zip(graphs, PARTS, strict=True):
            ov.save_model(graph, draft / part, compress_to_fp16=False)
        draft.rename(folder)
    newest_first = sorted(folder.parent.glob("[!.]*"), key=lambda each: each.stat().st_mtime, reverse=True)
    for old in newest_first[KEPT_CONVERSIONS:]:
        shutil.rmtree(old, ignore_errors=True)
