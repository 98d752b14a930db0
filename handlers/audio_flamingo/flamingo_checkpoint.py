"""Plans the checkpoint, and refuses one in the format of the llava-based handler that this one replaces."""

import dataclasses
import logging
import os
from pathlib import Path

from common import manifest
from common.errors import Fault
from common.machine import require_usable_gpu
from common.source import Source, SourceError
from common.sources import Plan, adapter_role, plan_stack
from interface import NATIVE_CHECKPOINT, Settings

log = logging.getLogger("handlerkit")

THINK = "think"  # The adapter's name in endpoint.toml, and the mode's.


def plan_checkpoint(model: manifest.Model, repo: Path, settings: Settings) -> tuple[manifest.Model, Plan]:
    require_usable_gpu(model.device_map)  # First, since checking the checkpoint's format downloads a file.
    if settings.af3_nv_code_repo_id or settings.af3_nv_code_repo_type:
        log.info("AF3_NV_CODE_REPO_ID and AF3_NV_CODE_REPO_TYPE are ignored: no code is downloaded.")
    model = dataclasses.replace(model, repo_type=settings.af3_nv_model_repo_type or model.repo_type)
    chosen, variable = settings.base_model or ".", settings.base_variable
    _refuse_llava(Source.parse(chosen, repo, os.environ, role="The model", fix=variable, repo_type=model.repo_type))
    try:
        return model, plan_stack(model, repo, settings=settings)
    except SourceError as error:
        if error.source.role != adapter_role(THINK):
            raise
        fix = f"{error.fix} To serve single mode alone, set AF3_NV_LOAD_THINK=false."
        raise Fault(error.problem, fix, kind=error.kind) from None


def _refuse_llava(source: Source) -> None:
    if "config.json" not in source.files:
        return
    config = source.read_json("config.json")
    if "llm_cfg" in config or str(config.get("model_type")).startswith("llava"):
        raise source.error(
            "is in llava's format, which only runs on downloaded code.",
            f"Set {source.fix} to {NATIVE_CHECKPOINT}, or convert your weights with convert_audioflamingo3_to_hf.py "
            "from the transformers repository.",
            kind="llava-format",
        )
