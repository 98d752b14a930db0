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


def llm_source(checkpoint: Source, repo: Path, llm_repo: str | None) -> Source:
    return Source.parse(llm_repo or _named_llm(checkpoint), repo, os.environ, role="The LLM", fix="LLM_REPO")


def _named_llm(checkpoint: Source) -> str:
    table = checkpoint.read_json("config.json")
    section: Any = table
    for key in ("model", "stt", "model"):
        section = section.get(key) or {}
    name = str(section.get("pretrained_llm") or DEFAULT_LLM)
    if "${" not in name:
        return name
    from omegaconf import OmegaConf  # Only for a reference to another key, since `lock` may run without it.

    return OmegaConf.create(table).model.stt.model.pretrained_llm or DEFAULT_LLM
