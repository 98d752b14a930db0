"""Which weights a handler gets: its manifest, repo and variables, resolved. Shared by start-up, `check` and `bake`."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import env, manifest
from .source import Source

ADAPTER_CONFIG = "adapter_config.json"
BAKE_RECORD = "bake.json"
BAKE_FORMAT = 1
MAX_ADAPTER_CHAIN = 8


@dataclass(frozen=True)
class PlannedAdapter:
    name: str
    source: Source
    merge: bool | None = None  # None for one that the manifest does not declare: merged unless the base is quantised.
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
    tokenizer: Source
    baked: dict[str, Any] | None  # The base's bake record, whose "adapters" are in its weights already.

    def __str__(self) -> str:
        baked = [f"{adapter['name']} (baked in)" for adapter in self.baked["adapters"]] if self.baked else []
        adapters = [f"{adapter.name} ({adapter.source})" for adapter in self.adapters]
        return " + ".join([str(self.base), *baked, *adapters]) + f"; tokenizer from {self.tokenizer}"


def plan_stack(
    model: manifest.Model, repo: Path, environ: Mapping[str, str] = os.environ, *, settings: env.Settings | None = None
) -> Plan:
    """Reads file lists and configs, and downloads no weights. `repo` is the handler's own repo.

    A variable that `settings` declares is taken from there, and any other from `environ`.
    """
    if settings:
        declared_values = {name.upper(): value for name, value in vars(settings).items()}
        environ = {**environ, **{name: "" if value is None else str(value) for name, value in declared_values.items()}}
    planner = _Planner(model, repo, environ)
    base, adapters = planner.base_and_undeclared_adapters()
    declared = [adapter for entry in model.adapters if (adapter := planner.declared(entry, base))]
    places = {str(adapter.source) for adapter in declared}
    below = [adapter for adapter in adapters if str(adapter.source) not in places]
    # An adapter in the handler's own repo was trained last.
    adapters = sorted([*below, *declared], key=lambda each: each.merge is None and str(each.source) == str(planner.own))
    if record := read_bake_record(base):
        adapters = [adapter for adapter in adapters if not _is_baked_in(adapter, record, base)]
    for adapter in adapters:
        for name in adapter.files:
            if name not in adapter.source.files:
                adapter.source.file(name)  # Raises.
    return Plan(base, adapters, planner.tokenizer(base, adapters, baked=bool(record)), record)


def read_bake_record(base: Source) -> dict[str, Any] | None:
    if BAKE_RECORD not in base.files:
        return None
    record = base.read_json(BAKE_RECORD)
    found, adapters = record.get("format"), record.get("adapters")
    if isinstance(found, int) and found > BAKE_FORMAT:
        raise base.error(
            f"has a {BAKE_RECORD} of format {found}, but this code reads up to {BAKE_FORMAT}. "
            "Upgrade handlerkit and common/."
        )
    needed = {"name", "source", "sha256"}
    if not isinstance(adapters, list) or not all(isinstance(each, dict) and needed <= set(each) for each in adapters):
        raise base.error(f"has a {BAKE_RECORD} that does not list its adapters. Bake it again.")
    return record


@dataclass
class _Planner:
    model: manifest.Model
    repo: Path
    environ: Mapping[str, str]

    def __post_init__(self) -> None:
        self.own = self.source(".", "This repo", "BASE_MODEL")

    def source(self, text: str, role: str, fix: str, **details: Any) -> Source:
        return Source.parse(text, self.repo, self.environ, role=role, fix=fix, **details)

    def base_and_undeclared_adapters(self) -> tuple[Source, list[PlannedAdapter]]:
        """The base, and the adapters that stood where a whole model was expected."""
        chosen = env.read("BASE_MODEL", self.environ)
        own_is_declared = any(each.source == "." and not each.subfolder for each in self.model.adapters)
        own_is_adapter = _only_adapter(self.own) and not own_is_declared
        if chosen:
            base = self.source(chosen, "The base model", "BASE_MODEL", repo_type=self.model.repo_type)
        elif self.own.weight_files or (own_is_adapter and not self.model.adapters):
            base = self.own
        elif self.model.base:
            base = self.source(self.model.base, "The base model", "BASE_MODEL", repo_type=self.model.repo_type)
        elif first := next(filter(None, (self.declared(entry, self.own) for entry in self.model.adapters)), None):
            base = self.named_base(first.source, "BASE_MODEL")
        else:
            raise self.own.error("has no weights, and endpoint.toml names no base. Set BASE_MODEL, or add model.base.")

        chain = [self.own] if own_is_adapter and base is not self.own and not _only_adapter(base) else []
        while _only_adapter(base) and len(chain) < MAX_ADAPTER_CHAIN:
            chain.insert(0, base)
            base = self.named_base(base, "ADAPTER_BASE_MODEL" if chosen else "BASE_MODEL")
        if not base.weight_files:
            raise base.error(f"has no model.safetensors or shards of it. Set {base.fix} to a whole model.")
        base.read_json("config.json")
        names = ["adapter", *(f"adapter-{number}" for number in range(2, len(chain) + 1))]
        return base, [PlannedAdapter(name, source) for name, source in zip(names, chain, strict=False)]

    def named_base(self, adapter: Source, variable: str) -> Source:
        config = adapter.read_json(ADAPTER_CONFIG)
        if chosen := env.read(variable, self.environ):
            return self.source(chosen, "The base model", variable)
        if not (named := config.get("base_model_name_or_path")):
            raise adapter.error(
                f"names no base in its {ADAPTER_CONFIG}. Set {variable} to the model it was trained on."
            )
        base = self.source(str(named), f"The base model that {adapter} names", variable)
        if base.local and not os.path.isdir(base.location):
            raise adapter.error(
                f"names its base as {named!r}, a path on the machine that trained it. "
                f"Set {variable} to that model's Hub id or folder."
            )
        return base if base.local or base.revision else dataclasses.replace(base, revision=config.get("revision"))

    def declared(self, entry: manifest.Adapter, base: Source) -> PlannedAdapter | None:
        role, fix = f"The adapter {entry.name!r}", entry.env or "its source in endpoint.toml"
        if chosen := entry.env and env.read(entry.env, self.environ):
            if chosen.lower() == "none":
                return None
            source = self.source(chosen, role, fix)
        elif entry.source == "@base":
            source = dataclasses.replace(base, role=role, subfolder=entry.subfolder, fix=entry.env or base.fix)
        else:
            source = self.source(entry.source, role, fix, subfolder=entry.subfolder)
        return PlannedAdapter(entry.name, source, entry.merge, tuple(entry.extra_weights))

    def tokenizer(self, base: Source, adapters: list[PlannedAdapter], *, baked: bool) -> Source:
        named = env.read("TOKENIZER", self.environ) or (None if baked else self.model.tokenizer)
        candidates = [self.source(named, "The tokenizer", "TOKENIZER")] if named else []
        if named in (None, "."):
            candidates += [base] if baked else [*(adapter.source for adapter in reversed(adapters)), base]
        if found := next((each for each in candidates if each.has_tokenizer), None):
            return found
        raise candidates[-1].error("has no tokenizer.json or other vocabulary. Set TOKENIZER to a repo that has one.")


def _only_adapter(source: Source) -> bool:
    return bool(ADAPTER_CONFIG in source.files or source.adapter_file) and not source.weight_files


def _is_baked_in(adapter: PlannedAdapter, record: dict[str, Any], base: Source) -> bool:
    """Found by name. An adapter that has visibly changed since the bake must not be passed over."""
    applied = next((each for each in record["adapters"] if each["name"] == adapter.name), None)
    source = adapter.source
    if applied is None or (adapter.merge is None and _names_as_base(source, base)):
        return False
    if source.local:
        present = [name for name in applied["sha256"] if os.path.isdir(source.location) and name in source.files]
        changed = any(applied["sha256"][name] != source.sha256(name) for name in present)
    else:  # Without asking the Hub, which a baked model should not need.
        same = (applied["source"], f"{applied['source'].partition('@')[0]}@{applied.get('commit')}")
        changed = bool(applied.get("commit")) and str(source) not in same and source.location != base.location
    if changed:
        raise source.error(
            f"is not the one that was baked into {base}, which came from {applied['source']}. "
            f"Bake the stack again, or set {source.fix} to what was baked."
        )
    return True


def _names_as_base(adapter: Source, base: Source) -> bool:
    return bool(adapter.read_json(ADAPTER_CONFIG).get("base_model_name_or_path") == base.location)
