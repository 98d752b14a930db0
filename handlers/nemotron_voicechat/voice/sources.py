"""Where the checkpoint comes from, and the LLM's config and tokenizer, which it does not hold."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from common.machine import require_usable_gpu
from common.manifest import Manifest, Model
from common.source import Source
from common.sources import select_base

DEFAULT_LLM = "nvidia/NVIDIA-Nemotron-Nano-9B-v2"


def checkpoint_source(manifest: Manifest, repo: Path, base_model: str | None) -> Source:
    model = manifest.model or Model()
    require_usable_gpu(model.device_map)  # Loading starts here, so nothing has been downloaded yet.
    base = select_base(model, repo, {**os.environ, "BASE_MODEL": base_model or ""})
    return dataclasses.replace(base, role="The checkpoint")


def llm_source(location: str, repo: Path) -> Source:
    return Source.parse(location, repo, os.environ, role="The LLM", fix="LLM_REPO")


def named_llm(checkpoint: Source) -> str:
    """`VoiceConfig.llm`, for `lock` and `check`, which may run where OmegaConf is not installed."""
    table = checkpoint.read_json("config.json")
    section: Any = table
    for key in ("model", "stt", "model"):
        section = section.get(key) or {}
    name = str(section.get("pretrained_llm") or DEFAULT_LLM)
    if "${" not in name:
        return name
    from .config import VoiceConfig  # Only OmegaConf resolves a reference to another key.

    return VoiceConfig.parse(table).llm
