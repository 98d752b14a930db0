"""Which weights a handler gets: its manifest, repo and variables, resolved. Shared by start-up, `check` and `bake`."""

import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import env, machine, manifest
from .errors import Fault
from .formats.bake_record import read_bake_record, require_unchanged
from .model_variables import declared_variables, how_to_set, naming_in_errors, read_variable
from .source import MISSING_FILE, Source, SourceError, require_finished
from .vocab import covering_tokenizer, extends

__all__ = ["Plan", "PlannedAdapter", "adapter_role", "plan_stack", "select_base"]

ADAPTER_CONFIG = "adapter_config.json"
MAX_ADAPTER_CHAIN = 8
UNDECLARED = "adapter"  # The name of an adapter that the manifest does not declare.
MERGE_UNSTATED = "merge-unstated"
ADAPTER_BESIDE = "adapter-beside-weights"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
# The classes that read or write text, whatever else they take.
WITH_TEXT = re.compile(r"LM|Text|Seq2Seq|CTC|Generation|ZeroShot|(Sequence|Token)Classification|QuestionAnswering")


@dataclass(frozen=True)
class PlannedAdapter:
    name: str
    source: Source
    merge: bool | None = None  # None is always on: merged, or attached where the base is quantised.
    extra_weights: tuple[str, ...] = ()

    @property
    def weight_files(self) -> list[str]:
        return [self.source.adapter_file or "adapter_model.safetensors", *self.extra_weights]

    @property
    def files(self) -> list[str]:
        return [ADAPTER_CONFIG, *self.weight_files]


@dataclass(frozen=True)
class Plan:
    base: Source
    adapters: list[PlannedAdapter]  # Those still to apply, in order.
    tokenizer: Source  # The base, if the model is for images or sound and no part has one.
    baked: dict[str, Any] | None  # The base's bake record, whose "adapters" are in its weights already.
    quantization: str | None = None  # The setting of that name, if the handler declares one.
    tokenizer_is_named: bool = False  # By TOKENIZER or the manifest. Then its chat template comes first.

    @property
    def parts(self) -> list[Source]:
        return [self.base, *(adapter.source for adapter in self.adapters)]

    def __str__(self) -> str:
        parts = [str(self.base)]
        if self.baked:
            parts += [f"{adapter['name']} (baked in)" for adapter in self.baked["adapters"]]
        parts += [f"{adapter.name} ({adapter.source})" for adapter in self.adapters]
        if not self.tokenizer.has_tokenizer:
            return " + ".join(parts)
        return f"{' + '.join(parts)}; tokenizer from {self.tokenizer}"


def plan_stack(
    model: manifest.Model, repo: Path, environ: Mapping[str, str] = os.environ, *, settings: env.Settings | None = None
) -> Plan:
    """Reads file lists and configs, and downloads no weights. `repo` is the handler's own repo.

    A variable that `settings` declares is taken from there, and any other from `environ`. BASE_MODEL and its kin, and
    weights that merely lie in `repo`, count only for the manifest's `[model]`. `[models.NAME]` has NAME_BASE_MODEL.
    """
    machine.require_usable_gpu(model.device_map)
    with naming_in_errors(model):
        plan = Planner(model, repo, {**environ, **declared_variables(model, settings)}).plan()
    if model.is_main:
        return dataclasses.replace(plan, quantization=getattr(settings, "quantization", None))
    return plan


def select_base(model: manifest.Model, repo: Path, environ: Mapping[str, str] = os.environ) -> Source:
    """BASE_MODEL, else whole weights in the handler's own repo, else the manifest's base, else that repo anyway.

    A handler with its own loader needs only this. It asks nothing of the Hub.
    """
    own = _own_repo(repo, environ)
    named = read_variable("BASE_MODEL", model, environ)
    if not named and model.takes_undeclared and (own.weight_files or not model.base):
        return own
    named = named or model.base
    fix = how_to_set("BASE_MODEL", model)
    if not named:
        raise _no_base(fix)
    return Source.parse(named, repo, environ, role="The base model", fix=fix, repo_type=model.repo_type)


def require_whole_model(base: Source) -> None:
    require_finished(base)
    if not base.weight_files:
        problem = "has no model.safetensors or shards of it."
        raise base.error(problem, f"Set {base.fix} to a whole model.", kind=MISSING_FILE)


def has_adapter_beside(source: Source) -> bool:
    """Whether it holds both a whole model and an adapter, which transformers would put on top of that model."""
    return bool(source.weight_files and source.adapter_file) and ADAPTER_CONFIG in source.files


def no_tokenizer(source: Source) -> SourceError:
    problem = "has no tokenizer.json or other vocabulary."
    return source.error(problem, "Set TOKENIZER to a repo that has one.", kind=MISSING_FILE)


class Planner:
    def __init__(self, model: manifest.Model, repo: Path, environ: Mapping[str, str]) -> None:
        self.model, self.repo, self.environ = model, repo, environ
        self.own = _own_repo(repo, environ)
        self.base_is_chosen = bool(read_variable("BASE_MODEL", model, environ))
        own_is_declared = any(each.source == "." and not each.subfolder for each in model.adapters)
        self.own_is_undeclared_adapter = model.takes_undeclared and _only_adapter(self.own) and not own_is_declared

    def plan(self) -> Plan:
        self.require_stated_merges()
        base, undeclared = self.base_and_undeclared_adapters()
        adapters = self.in_order(undeclared, self.declared_adapters(base))
        record = read_bake_record(base)
        self.require_known_adapter_beside(base, record)
        if record:
            baked_in = [each for each in adapters if _is_baked_in(each, record, base, declared=each not in undeclared)]
            adapters = [each for each in adapters if each not in baked_in]
        for adapter in adapters:
            require_finished(adapter.source)
            adapter.source.require(*adapter.files)
        named = self.named_tokenizer(base, baked=bool(record))
        tokenizer = named or self.tokenizer(base, adapters, baked=bool(record))
        return Plan(base, adapters, tokenizer, record, tokenizer_is_named=named is not None)

    def require_stated_merges(self) -> None:
        """An adapter that is merged by default would answer under every attached one, and for `none`."""
        attached = [each.name for each in self.model.adapters if each.merge is False]
        unstated = [each.name for each in self.model.adapters if each.merge is None]
        if not attached:
            return
        choice = "merge = false for requests to choose it too, or merge = true to put it under every reply"
        if unstated:
            problem = f"The adapter {unstated[0]!r} has no `merge`, while {attached[0]!r} has merge = false."
            raise Fault(problem, f"In endpoint.toml, give it {choice}.", kind=MERGE_UNSTATED)
        # One that comes with the base is a mode of that model, and the repo's adapter is meant for all its modes.
        rivals = [each.name for each in self.model.adapters if each.merge is False and each.source != "@base"]
        if rivals and self.own_is_undeclared_adapter:
            problem = f"holds an adapter that endpoint.toml does not declare, while {rivals[0]!r} has merge = false."
            raise self.own.error(problem, f'Declare it, with source = "." and {choice}.', kind=MERGE_UNSTATED)

    def require_known_adapter_beside(self, base: Source, record: dict[str, Any] | None) -> None:
        """No file says whether an adapter beside the weights is already merged into them, so the manifest must."""
        if not has_adapter_beside(base):
            return
        declared = [each.name for each in self.model.adapters if self._lies_in(each, base)]
        if declared and self.model.already_merged:
            problem = f"would get its adapter twice: it is declared as {declared[0]!r}, and already_merged is true."
            raise base.error(problem, "Remove one of the two from endpoint.toml.", kind=ADAPTER_BESIDE)
        if declared or self.model.already_merged:
            return
        if record and _is_baked_in(PlannedAdapter(UNDECLARED, base), record, base, declared=True):
            return
        raise base.error(
            "holds both a whole model and an adapter, which may or may not be merged into it.",
            'To apply the adapter, declare it in endpoint.toml under [[model.adapters]], with source = "@base". '
            "If the weights hold it already, set already_merged = true under [model].",
            kind=ADAPTER_BESIDE,
        )

    def base_and_undeclared_adapters(self) -> tuple[Source, list[PlannedAdapter]]:
        """The base, and the adapters that stood where a whole model was expected, lowest first."""
        base = self._first_candidate()
        chain = []
        if self.own_is_undeclared_adapter and not _only_adapter(base):
            chain.append(self.own)
        variable = "ADAPTER_BASE_MODEL" if self.base_is_chosen else "BASE_MODEL"
        while _only_adapter(base) and len(chain) < MAX_ADAPTER_CHAIN:
            chain.insert(0, base)
            base = self._base_named_by(base, variable)
        require_whole_model(base)
        base.read_json("config.json")  # A gated repo lists its files to anyone, so this is where it is refused.
        names = [UNDECLARED, *(f"{UNDECLARED}-{number}" for number in range(2, len(chain) + 1))]
        return base, [PlannedAdapter(name, source) for name, source in zip(names, chain, strict=False)]

    def declared_adapters(self, base: Source) -> list[PlannedAdapter]:
        """The manifest's, less those that a variable drops."""
        adapters = []
        for entry in self.model.adapters:
            source = self._adapter_source(entry, base)
            if source:
                adapters.append(PlannedAdapter(entry.name, source, entry.merge, tuple(entry.extra_weights)))
        return adapters

    def in_order(self, undeclared: list[PlannedAdapter], declared: list[PlannedAdapter]) -> list[PlannedAdapter]:
        """Undeclared adapters lie below the declared ones, but one in the handler's own repo was trained last."""
        declared_places = {str(adapter.source) for adapter in declared}
        others = [adapter for adapter in undeclared if str(adapter.source) not in declared_places]
        below = [adapter for adapter in others if str(adapter.source) != str(self.own)]
        on_top = [adapter for adapter in others if str(adapter.source) == str(self.own)]
        return [*below, *declared, *on_top]

    def named_tokenizer(self, base: Source, *, baked: bool) -> Source | None:
        """The one that TOKENIZER or the manifest chooses. The handler's own repo counts only if it has one."""
        named = read_variable("TOKENIZER", self.model, self.environ)
        if not named and baked and self.model.tokenizer not in (None, "."):
            return base  # Which has a copy of it.
        if not named and not baked:
            named = self.model.tokenizer
        if not named:
            return None
        source = self._source(named, "The tokenizer", how_to_set("TOKENIZER", self.model))
        if source.has_tokenizer:
            return source
        if named == ".":
            return None
        raise no_tokenizer(source)

    def tokenizer(self, base: Source, adapters: list[PlannedAdapter], *, baked: bool) -> Source:
        sources = [adapter.source for adapter in adapters]
        if baked:  # Its own was chosen for the whole stack, so only more tokens are a reason for another.
            sources = [source for source in sources if extends(source, base)]
        chosen = covering_tokenizer(base, sources)
        if not chosen.has_tokenizer and not self._needs_no_tokenizer(base, adapters):
            _refuse_timm(base)
            raise no_tokenizer(base)
        return chosen

    def _needs_no_tokenizer(self, base: Source, adapters: list[PlannedAdapter]) -> bool:
        if WITH_TEXT.search(self.model.auto_class):
            return False
        parts = [base, *(adapter.source for adapter in adapters)]
        return "num_channels" in base.read_json("config.json") or any(part.matching(*PROCESSOR_FILES) for part in parts)

    def _first_candidate(self) -> Source:
        """What stands in the base's place. It may turn out to be an adapter."""
        if self.own_is_undeclared_adapter and not self.model.adapters and not self.base_is_chosen:
            return self.own
        if self.base_is_chosen or self.model.base or (self.model.takes_undeclared and self.own.weight_files):
            return select_base(self.model, self.repo, self.environ)
        declared = self.declared_adapters(self.own)
        if not declared and not self.model.takes_undeclared:
            raise _no_base(how_to_set("BASE_MODEL", self.model))
        if not declared:
            require_finished(self.own)
            problem = "has no weights, and endpoint.toml names no base."
            raise self.own.error(problem, "Set BASE_MODEL, or add model.base.", kind=MISSING_FILE)
        return self._base_named_by(declared[0].source, "BASE_MODEL")

    def _base_named_by(self, adapter: Source, variable: str) -> Source:
        """The base in an adapter's config, unless `variable` replaces it."""
        require_finished(adapter)
        config = adapter.read_json(ADAPTER_CONFIG)
        chosen, fix = read_variable(variable, self.model, self.environ), how_to_set(variable, self.model)
        if chosen:
            return self._source(chosen, "The base model", fix)
        named = config.get("base_model_name_or_path")
        if not named:
            problem = f"names no base in its {ADAPTER_CONFIG}."
            raise adapter.error(problem, f"Set {fix} to the model it was trained on.", kind="unknown-base")
        base = self._source(str(named), f"The base model that {adapter} names", fix)
        if base.local and not os.path.isdir(base.location):
            problem = f"names its base as {named!r}, a path on the machine that trained it."
            raise adapter.error(problem, f"Set {fix} to that model's Hub id or folder.", kind="unknown-base")
        if base.local or base.revision:
            return base
        return dataclasses.replace(base, revision=config.get("revision"))

    def _adapter_source(self, entry: manifest.Adapter, base: Source) -> Source | None:
        role = adapter_role(entry.name)
        fix = entry.env or "its source in endpoint.toml"
        chosen = env.read(entry.env, self.environ) if entry.env else None
        if chosen and chosen.lower() == "none":
            return None
        if chosen:
            return self._source(chosen, role, fix)
        if entry.source == "@base":
            return dataclasses.replace(base, role=role, subfolder=entry.subfolder, fix=entry.env or base.fix)
        return self._source(entry.source, role, fix, subfolder=entry.subfolder)

    def _lies_in(self, entry: manifest.Adapter, base: Source) -> bool:
        """By the manifest, or by its variable. One that the variable drops is still declared."""
        as_written = dataclasses.replace(entry, env=None)
        return any(str(self._adapter_source(each, base)) == str(base) for each in (as_written, entry))

    def _source(self, text: str, role: str, fix: str, subfolder: str = "") -> Source:
        return Source.parse(text, self.repo, self.environ, role=role, fix=fix, subfolder=subfolder)


def adapter_role(name: str) -> str:
    """The `role` of a declared adapter's source, by which a handler knows the errors about it."""
    return f"The adapter {name!r}"


def _no_base(fix: str) -> Fault:
    return Fault("endpoint.toml names no base for the model.", f"Add `base`, or set {fix} to one.", kind="no-base")


def _refuse_timm(base: Source) -> None:
    if "pretrained_cfg" in base.read_json("config.json"):
        problem = "is in timm's format, with neither a processor nor a tokenizer for transformers."
        fix = "Choose a transformers checkpoint of it, or write a handler that calls `timm.create_model`."
        raise base.error(problem, fix, kind="timm-format")


def _own_repo(repo: Path, environ: Mapping[str, str]) -> Source:
    return Source.parse(".", repo, environ, role="This repo", fix="BASE_MODEL")


def _only_adapter(source: Source) -> bool:
    has_adapter = ADAPTER_CONFIG in source.files or source.adapter_file is not None
    return has_adapter and not source.weight_files


def _is_baked_in(adapter: PlannedAdapter, record: dict[str, Any], base: Source, *, declared: bool) -> bool:
    """Adapters are matched by name. Raises if the one of that name has changed since the bake."""
    source = adapter.source
    entry = next((each for each in record["adapters"] if each["name"] == adapter.name), None)
    if entry is None:
        return False
    if not declared and source.read_json(ADAPTER_CONFIG).get("base_model_name_or_path") == base.location:
        return False  # Undeclared adapters all get the same names, and this one was trained on the baked model.
    require_unchanged(source, entry, base)
    return True
