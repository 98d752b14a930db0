"""Which checkpoint the handler loads, given the variables of the llava-based handler that it replaces."""

import dataclasses
import logging
import os
from pathlib import Path

from common import manifest
from common.errors import Fault
from common.machine import require_usable_gpu
from common.source import Source, SourceError
from common.sources import Plan, adapter_role, plan_stack
from interface import Settings

log = logging.getLogger("handlerkit")

THINK = "think"  # The adapter's name in endpoint.toml, and the mode's.
LLAVA_CHECKPOINT = "nvidia/audio-flamingo-3"
NATIVE_CHECKPOINT = "nvidia/audio-flamingo-3-hf"


def plan_checkpoint(model: manifest.Model, repo: Path, settings: Settings) -> tuple[manifest.Model, Plan]:
    require_usable_gpu(model.device_map)  # Before the look at the checkpoint's format downloads anything.
    if settings.af3_nv_code_repo_id or settings.af3_nv_code_repo_type:
        log.info("AF3_NV_CODE_REPO_ID and AF3_NV_CODE_REPO_TYPE are ignored: no code is downloaded.")
    chosen, variable = settings.base_model, "BASE_MODEL"
    if not chosen and settings.af3_nv_model_repo_id:
        chosen, variable = settings.af3_nv_model_repo_id, "AF3_NV_MODEL_REPO_ID"
    repo_type = settings.af3_nv_model_repo_type or model.repo_type
    if chosen == LLAVA_CHECKPOINT:
        log.info("%s is in llava's format, so its conversion %s is loaded.", chosen, NATIVE_CHECKPOINT)
        chosen, repo_type = NATIVE_CHECKPOINT, "model"
    _refuse_llava(Source.parse(chosen or ".", repo, os.environ, role="The model", fix=variable, repo_type=repo_type))

    adapters = [each for each in model.adapters if settings.af3_nv_load_think or each.name != THINK]
    model = dataclasses.replace(model, repo_type=repo_type, adapters=adapters)
    try:
        return model, plan_stack(model, repo, settings=dataclasses.replace(settings, base_model=chosen))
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
