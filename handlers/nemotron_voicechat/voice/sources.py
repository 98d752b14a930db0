"""Where the checkpoint comes from, and the LLM's config and tokenizer, which it does not hold."""

import dataclasses
import os
from pathlib import Path

from common.machine import require_usable_gpu
from common.manifest import Manifest, Model
from common.source import Source
from common.sources import select_base


def checkpoint_source(manifest: Manifest, repo: Path, base_model: str | None) -> Source:
    model = manifest.model or Model()
    require_usable_gpu(model.device_map)  # Loading starts here, so nothing has been downloaded yet.
    base = select_base(model, repo, {**os.environ, "BASE_MODEL": base_model or ""})
    return dataclasses.replace(base, role="The checkpoint")


def llm_source(location: str, repo: Path) -> Source:
    return Source.parse(location, repo, os.environ, role="The LLM", fix="LLM_REPO")
