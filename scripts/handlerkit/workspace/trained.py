"""The model that `new --model` names: a Hub repo, a folder as a trainer left it, or several adapters of one base."""

import dataclasses
import os
import re
import tempfile
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from .. import output
from ..common import env, manifest
from ..common.loading import sentence_modules
from ..common.loading.decoding import require_one_template
from ..common.model_variables import variable_names
from ..common.source import CHECKPOINT, HUB_ID, SMALL_FILES, Source
from ..common.sources import ADAPTER_CONFIG, Plan, PlannedAdapter, plan_stack
from ..common.vocab import covering_tokenizer
from ..errors import UsageError

BESIDE = "base-adapter"  # The name of an adapter that lies beside the base's weights.
NO_ADAPTER = "none"  # What a request sends for the base alone.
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
    named: list[Source]  # What the user named: a whole model, or the top adapter, or adapters to choose among.
    plan: Plan

    @property
    def config(self) -> dict[str, Any]:
        return self.plan.base.read_json("config.json")

    @property
    def adapter_config(self) -> dict[str, Any]:
        """The top adapter's."""
        if not self.plan.adapters:
            return {}
        return self.plan.adapters[-1].source.read_json(ADAPTER_CONFIG)

    @property
    def has_folders(self) -> bool:
        return any(source.local for source in self.named)

    def folder_for(self, source: Source) -> str | None:
        """Where in the handler's folder a part of the stack is to lie. None for one that stays where it is."""
        if not source.local or str(source) not in map(str, self.named):
            return None
        for adapter in self.plan.adapters:
            if adapter.merge is False and str(adapter.source) == str(source):
                return f"adapters/{adapter.name}"
        return "."

    def files_to_copy(self) -> dict[Path, Path]:
        """A folder's model, without the trainer's checkpoints, logs and states. The handler's repo is to hold it."""
        files: dict[Path, Path] = {}
        for source in self.named:
            folder = self.folder_for(source)
            if folder:
                files |= {Path(folder, name): Path(source.location, name) for name in self._files_of(source)}
        return files

    def with_adapter_beside_applied(self) -> "Trained":
        """The adapter that lies beside the base's weights goes beneath any others."""
        adapters = [PlannedAdapter(BESIDE, self.plan.base), *self.plan.adapters]
        return dataclasses.replace(self, plan=dataclasses.replace(self.plan, adapters=adapters))

    def _files_of(self, source: Source) -> list[str]:
        names = [
            name for name in source.matching(*SMALL_FILES) if not _is_trainers_own(name) and name != ADAPTER_CONFIG
        ]
        for adapter in self.plan.adapters:
            if str(adapter.source) == str(source):
                names += adapter.files
        return [*names, *source.weight_files, *sentence_modules.module_files(source)]


def find_trained(text: str) -> Trained:
    """Reads configs alone. As at start-up, BASE_MODEL replaces an adapter's base, and TOKENIZER the tokenizer.

    An adapter that lies beside the base's weights is left out of the plan.
    """
    folder = Path(text).expanduser()
    if folder.is_dir():
        text = str(_saved_model(Path(os.path.abspath(folder))))
    elif folder.exists() or not HUB_ID.fullmatch(text.removeprefix("https://huggingface.co/")):
        raise UsageError(f"--model is {text!r}, which is neither a folder nor a Hub id.", "Give one of those.")
    ignored = set(variable_names(manifest.Model())) - {"TOKENIZER"}
    environ = {name: value for name, value in os.environ.items() if name not in ignored}
    with tempfile.TemporaryDirectory() as empty:
        named = Source.parse(text, Path(empty), environ, role="The model", fix="--model")
        sentence_modules.require_runnable(named)  # First, since some of those that it refuses have no config.json.
        if ADAPTER_CONFIG in named.files and not named.weight_files:
            environ["ADAPTER_BASE_MODEL"] = _base_for(named)
        # AutoModel stands for any task, and may have no tokenizer.
        model = manifest.Model(device_map="cpu", auto_class="AutoModel", already_merged=True)
        plan = plan_stack(model, Path(empty), environ | {"BASE_MODEL": text})
    return Trained([named], plan)


def _saved_model(folder: Path) -> Path:
    """A run that never saved its model at the top has only its checkpoints."""
    if _has_weights(folder):  # A config is not enough: some trainers write it before the first step.
        return folder
    checkpoints = [path for path in folder.iterdir() if CHECKPOINT.fullmatch(path.name) and path.is_dir()]
    steps = {int(path.name.removeprefix("checkpoint-")): path for path in checkpoints if _has_weights(path)}
    if not steps and any(
        (folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG, sentence_modules.MODULES)
    ):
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


def attach_all(models: list[Trained]) -> Trained:
    """Each of `models` is one adapter on its base. What lies beneath them must be the same."""
    first = models[0]
    named = [model.named[0] for model in models]
    for model in models:
        _require_same_base(first, model)
    shared = [dataclasses.replace(adapter, merge=True) for adapter in first.plan.adapters[:-1]]
    names = _names(named, taken={NO_ADAPTER, *(adapter.name for adapter in shared)})
    adapters = list(shared)
    for model, name in zip(models, names, strict=True):
        adapters.append(dataclasses.replace(model.plan.adapters[-1], name=name, merge=False))

    plan = dataclasses.replace(first.plan, adapters=adapters)
    if not plan.tokenizer_is_named:
        plan = dataclasses.replace(plan, tokenizer=covering_tokenizer(plan.base, plan.parts[1:]))
    require_one_template(plan)
    return Trained(named, plan)


def _require_same_base(first: Trained, model: Trained) -> None:
    [source] = model.named
    if source.weight_files:
        problem = f"{source} is a whole model, and only adapters can share a handler."
        raise UsageError(problem, "Give it a handler of its own.")
    ours, theirs = (" + ".join(map(str, each.plan.parts[:-1])) for each in (first, model))
    if ours != theirs:
        raise UsageError(
            f"{first.named[0]} was trained on {ours}, and {source} on {theirs}.",
            "Give each base a handler of its own. If those are two names of one model, set ADAPTER_BASE_MODEL to it.",
        )


def _names(sources: list[Source], taken: set[str]) -> list[str]:
    """Each is called after its folder or repo. If that leaves a doubt, all get their parent's or owner's name too."""
    for depth in (1, 2):
        names = [_name(source, depth) for source in sources]
        distinct = {name.casefold() for name in names} - taken - {""}
        if len(distinct) == len(names):
            return names
    raise UsageError(
        f"--model gives the adapters the names {names}, but no name may come twice or be one of {sorted(taken)}.",
        "Give each adapter once, or rename its folder.",
    )


def _name(source: Source, depth: int) -> str:
    path = Path(str(source))
    if source.local and CHECKPOINT.fullmatch(path.name):
        path = path.parent
    return re.sub(r"[^\w-]+", "-", "-".join(path.parts[-depth:])).strip("-")
