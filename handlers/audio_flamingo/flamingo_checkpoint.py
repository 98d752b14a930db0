"""Which checkpoint the handler loads, given the variables of the llava-based handler that it replaces."""

import dataclasses
import logging
import os
from pathlib import Path

from common import manifest
from common.source import Source
from common.sources import Plan, plan_stack
from interface import Settings

log = logging.getLogger("handlerkit")

THINK = "think"  # The adapter's name in endpoint.toml, and the mode's.
LLAVA_CHECKPOINT = "nvidia/audio-flamingo-3"
NATIVE_CHECKPOINT = "nvidia/audio-flamingo-3-hf"


def plan_checkpoint(model: manifest.Model, repo: Path, settings: Settings) -> tuple[manifest.Model, Plan]:
    if settings.af3_nv_code_repo_id or settings.af3_nv_code_repo_type:
        log.info("AF3_NV_CODE_REPO_ID and AF3_NV_CODE_REPO_TYPE are ignored: no code is downloaded.")
    repo_type = settings.af3_nv_model_repo_type or model.repo_type
    chosen = settings.base_model or settings.af3_nv_model_repo_id
    if chosen == LLAVA_CHECKPOINT:
        log.info("%s is in llava's format, so its conversion %s is loaded.", chosen, NATIVE_CHECKPOINT)
        chosen, repo_type = NATIVE_CHECKPOINT, "model"
    environ = {**os.environ, "BASE_MODEL": chosen or ""}
    variable = "AF3_NV_MODEL_REPO_ID" if chosen and not settings.base_model else "BASE_MODEL"
    _refuse_llava(Source.parse(chosen or ".", repo, environ, role="The model", fix=variable, repo_type=repo_type))

    adapters = [each for each in model.adapters if settings.af3_nv_load_think or each.name != THINK]
    model = dataclasses.replace(model, repo_type=repo_type, adapters=adapters)
    try:
        return model, plan_stack(model, repo, environ)
    except ValueError as error:
        if f"adapter {THINK!r}" not in str(error):
            raise
        raise ValueError(f"{error} To serve single mode alone, set AF3_NV_LOAD_THINK=false.") from None


def _refuse_llava(source: Source) -> None:
    config = source.read_json("config.json") if "config.json" in source.files else {}
    if "llm_cfg" in config or str(config.get("model_type")).startswith("llava"):
        raise source.error(
            f"is in llava's format, which only runs on downloaded code. Set {source.fix} to {NATIVE_CHECKPOINT}, or "
            "convert your weights with convert_audioflamingo3_to_hf.py from the transformers repository."
        )
