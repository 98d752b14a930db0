"""The model that `new --model` names: a Hub repo, or a folder as a trainer left it."""

import os
import re
import tempfile
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from .. import output
from ..common import env, manifest
from ..common.source import HUB_ID, SMALL_FILES, Source
from ..common.sources import ADAPTER_CONFIG, Plan, plan_stack, variable_names
from ..errors import UsageError

MODULES = "modules.json"  # sentence-transformers lists a model's parts here.
TRAINERS_OWN = (
    "trainer_state.json",
    "*_results.json",
    "requirements.txt",
    "runtime.lock",
    "server.lock",
    "handlerkit-receipt.json",
)
IN_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40})")


@dataclass(frozen=True)
class Trained:
    named: Source  # What the user named: a whole model, or the top adapter.
    plan: Plan

    @property
    def is_adapter(self) -> bool:
        return bool(self.plan.adapters)

    @property
    def config(self) -> dict[str, Any]:
        return self.plan.base.read_json("config.json")

    @property
    def adapter_config(self) -> dict[str, Any]:
        return self.named.read_json(ADAPTER_CONFIG) if self.is_adapter else {}

    def files_to_copy(self) -> dict[str, Path]:
        """A folder's model, without the trainer's checkpoints, logs and states. The handler's repo is to hold it."""
        if not self.named.local:
            return {}
        folder = Path(self.named.location)
        names = [name for name in self.named.matching(*SMALL_FILES) if not _is_trainers_own(name)]
        if self.is_adapter:
            names += self.plan.adapters[-1].weight_files
        else:
            names += self.named.weight_files
        if MODULES in self.named.files:  # Such as 1_Pooling/ and 2_Dense/.
            names += [path.relative_to(folder).as_posix() for path in folder.glob("[0-9]*_*/*") if path.is_file()]
        return {name: folder / name for name in names}


def find_trained(text: str) -> Trained:
    """Reads configs alone. As at start-up, BASE_MODEL replaces an adapter's base, and TOKENIZER the tokenizer."""
    folder = Path(text).expanduser()
    if folder.is_dir():
        text = str(_saved_model(folder.absolute()))
    elif folder.exists() or not HUB_ID.fullmatch(text.removeprefix("https://huggingface.co/")):
        raise UsageError(f"--model is {text!r}, which is neither a folder nor a Hub id.", "Give one of those.")
    ignored = set(variable_names(manifest.Model())) - {"TOKENIZER"}
    environ = {name: value for name, value in os.environ.items() if name not in ignored}
    with tempfile.TemporaryDirectory() as empty:
        named = Source.parse(text, Path(empty), environ, role="The model", fix="--model")
        if ADAPTER_CONFIG in named.files and not named.weight_files:
            environ["ADAPTER_BASE_MODEL"] = _base_for(named)
        of_any_task = manifest.Model(device_map="cpu", auto_class="AutoModel")  # Which may have no tokenizer.
        plan = plan_stack(of_any_task, Path(empty), environ | {"BASE_MODEL": text})
    return Trained(named, plan)


def _saved_model(folder: Path) -> Path:
    """A run that never saved its model at the top has only its checkpoints."""
    if _has_weights(folder):  # Its config says less: some trainers write that before the first step.
        return folder
    checkpoints = [path for path in folder.glob("checkpoint-*/") if path.name[11:].isdecimal()]
    steps = {int(path.name[11:]): path for path in checkpoints if _has_weights(path)}
    if not steps and ((folder / "config.json").is_file() or (folder / ADAPTER_CONFIG).is_file()):
        return folder  # Planning names what it lacks.
    if not steps:
        problem = f"{folder} has no config.json, no {ADAPTER_CONFIG} and no checkpoint with weights."
        raise UsageError(problem, "Give the folder that `save_pretrained` or the trainer wrote.")
    last = steps[max(steps)]
    output.note(f"Taking the last checkpoint, {last.name}. To choose another, give its folder.")
    return last


def _has_weights(folder: Path) -> bool:
    source = Source(location=str(folder), role="The model", fix="--model")
    return bool(source.weight_files or source.adapter_file)


def _base_for(adapter: Source) -> str:
    """What to use in place of the base that the adapter names, if anything."""
    chosen = env.read("BASE_MODEL") or env.read("ADAPTER_BASE_MODEL")
    cached = IN_HUB_CACHE.search(str(adapter.read_json(ADAPTER_CONFIG).get("base_model_name_or_path")))
    if cached and not chosen:
        return "{}/{}@{}".format(*cached.groups())
    return chosen or ""


def _is_trainers_own(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in TRAINERS_OWN)
