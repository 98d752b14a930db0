"""Where the checkpoint comes from, and the LLM's config and tokenizer, which it does not hold."""

import os
from pathlib import Path

from common.manifest import Manifest
from common.source import Source


def checkpoint_source(manifest: Manifest, repo: Path, base_model: str | None) -> Source:
    """BASE_MODEL, else weights in the handler's own repo, else the manifest's default."""
    default = manifest.model and manifest.model.base
    own = (repo / "model.safetensors").is_file() or not default
    location = base_model or ("." if own else str(default))
    return Source.parse(location, repo, os.environ, role="The checkpoint", fix="BASE_MODEL")


def llm_source(location: str, repo: Path) -> Source:
    return Source.parse(location, repo, os.environ, role="The LLM", fix="LLM_REPO")
