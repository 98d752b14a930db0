"""The far side of `shipped.py`. It runs as a script on a `common/` of any release, and imports nothing of the tool."""

import dataclasses
import importlib
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

Table = dict[str, Any]


def main() -> None:
    job = json.load(sys.stdin)
    sys.modules["torch"] = None  # type: ignore[assignment]  # Importing it fails at once, so the answer is quick.
    questions = {
        "manifest": read_manifest,
        "settings": read_settings,
        "plan": plan_stack,
        "base": select_base,
        "sources": find_sources,
    }
    try:
        _import_common(Path(job["common"]))
        answer = questions[job["question"]](job)
    except ValueError as error:
        answer = {"error": _error_table(error)}
    except ImportError as error:
        answer = {"unavailable": f"it imports {error.name or error}"}
    except Exception as error:
        answer = {"crash": f"{type(error).__name__}: {error}"}
    Path(sys.argv[1]).write_text(json.dumps(answer))


def read_manifest(job: Table) -> Table:
    _manifest(job)
    return {}


def read_settings(job: Table) -> Table:
    os.environ.update(job["environ"])
    handler_class = _handler_class(job["folder"])
    if not hasattr(handler_class, "settings_type"):
        return {"variables": {}}
    settings = _common("env").load_settings(handler_class.settings_type)
    variables = {"QUANTIZATION": str(getattr(settings, "quantization", None) or "")}
    # An older planner takes no settings, and reads the variables as they are.
    if importlib.util.find_spec("common.sources") and hasattr(_common("sources"), "declared_variables"):
        variables |= _common("sources").declared_variables(_manifest(job).model, settings)
    return {"variables": variables}


def plan_stack(job: Table) -> Table:
    model = _manifest(job).model
    adapters = [adapter for adapter in model.adapters if adapter.name in job["adapters"]]
    model = dataclasses.replace(model, adapters=adapters, tokenizer=job["tokenizer"])
    plan = _common("sources").plan_stack(model, Path(job["folder"]), job["environ"])
    return {
        "base": _source_table(plan.base),
        "adapters": [_adapter_table(adapter) for adapter in plan.adapters],
        "tokenizer": _source_table(plan.tokenizer),
        "baked": plan.baked,
        "tokenizer_is_named": getattr(plan, "tokenizer_is_named", False),
    }


def select_base(job: Table) -> Table:
    sources = _common("sources")
    if not hasattr(sources, "select_base"):
        return {}
    return {"base": _source_table(sources.select_base(_manifest(job).model, Path(job["folder"]), job["environ"]))}


def find_sources(job: Table) -> Table:
    """Only a `common/` that has `pins.py` is asked this. An obstacle hides no more of the stack than it must."""
    os.environ.clear()
    os.environ.update(job["environ"])
    os.chdir(job["folder"])  # A folder beside the user's shell is not on the endpoint.
    manifest, repo = _manifest(job), Path(job["folder"])
    errors: list[ValueError] = []
    handler_class: Any = None
    settings = None
    try:
        handler_class, settings = _handler_and_settings(job["code"])
    except Exception as error:  # Such as for a secret or a package that only the endpoint has.
        errors.append(ValueError(f"The handler's settings were not read: {error}"))
    environ = {**os.environ, **_common("sources").declared_variables(manifest.model, settings)}

    named = []
    try:
        _read_stack(manifest.model, repo, environ)
    except ValueError as error:
        adapters = _declared_adapters(manifest.model, repo, environ)
        named = [*adapters, _named_tokenizer(manifest.model, repo, environ)]
        errors.append(error)
        if _rules_out_a_baked_base(error, manifest.model, repo, environ):
            errors += _missing_from_folders(adapters)
    if hasattr(handler_class, "other_sources"):
        try:
            named += handler_class.other_sources(manifest, repo, settings)
        except ValueError as error:
            if not errors:  # Otherwise it has met the same obstacle.
                errors.append(error)
    names = {source.pin_name for source in named if not source.local} | _common("loading.pins").looked_up
    return {"names": sorted(names), "obstacles": [_obstacle_table(error, manifest.model) for error in errors]}


def _handler_and_settings(folder: str | None) -> tuple[Any, Any]:
    if folder is None:
        return None, None
    handler_class = _handler_class(folder)
    if not hasattr(handler_class, "settings_type"):
        return None, None
    return handler_class, _common("env").load_settings(handler_class.settings_type)


def _read_stack(model: Any, repo: Path, environ: dict[str, str]) -> None:
    sources = _common("sources")
    if model.auto_class == "custom":
        sources.require_whole_model(sources.select_base(model, repo, environ))
    else:
        sources.plan_stack(model, repo, environ)


def _declared_adapters(model: Any, repo: Path, environ: dict[str, str]) -> list[Any]:
    """Their sources, which a plan that stopped early has not come to."""
    found = []
    for adapter in model.adapters:
        chosen = _common("env").read(adapter.env, environ) if adapter.env else None
        role = _common("sources").adapter_role(adapter.name)
        if not chosen and adapter.source != "@base":
            found.append(_source(adapter.source, repo, role, adapter.subfolder))
        elif chosen and chosen.lower() != "none":
            found.append(_source(chosen, repo, role))
    return found


def _named_tokenizer(model: Any, repo: Path, environ: dict[str, str]) -> Any:
    return _source(_common("env").read("TOKENIZER", environ) or model.tokenizer or ".", repo, "The tokenizer")


def _source(text: str, repo: Path, role: str, subfolder: str = "") -> Any:
    return _common("source").Source.parse(text, repo, {}, role=role, fix="its source", subfolder=subfolder, pins={})


def _rules_out_a_baked_base(error: ValueError, model: Any, repo: Path, environ: dict[str, str]) -> bool:
    """A baked base needs none of its adapters. A gated one is its publisher's, and so is the one an adapter names."""
    table = _obstacle_table(error, model)
    if table["kind"] == "gated" and "adapter" not in table:
        return True
    return not (model.base or _common("env").read("BASE_MODEL", environ) or (repo / "bake.json").is_file())


def _missing_from_folders(adapters: list[Any]) -> list[ValueError]:
    errors = []
    for source in adapters:
        try:
            if source.local:
                source.require(*_common("sources").PlannedAdapter("", source).files)
        except ValueError as error:
            errors.append(error)
    return errors


def _obstacle_table(error: ValueError, model: Any) -> Table:
    table = _error_table(error)
    role = getattr(getattr(error, "source", None), "role", None)
    for adapter in model.adapters:
        if role == _common("sources").adapter_role(adapter.name):
            table["adapter"] = adapter.name
    return table


def _handler_class(folder: str) -> Any:
    sys.path.insert(0, folder)
    return importlib.import_module("handler").EndpointHandler


def _import_common(folder: Path) -> None:
    """The folder around it leaves the path again, since the endpoint does not have it."""
    sys.path.insert(0, str(folder.parent))
    importlib.import_module("common")
    sys.path.pop(0)


def _common(module: str) -> Any:
    return importlib.import_module(f"common.{module}")


def _manifest(job: Table) -> Any:
    return _common("manifest").load_manifest(Path(job["folder"]))


def _adapter_table(adapter: Any) -> Table:
    source = _source_table(adapter.source)
    return {"name": adapter.name, "source": source, "merge": adapter.merge, "extra_weights": adapter.extra_weights}


def _source_table(source: Any) -> Table:
    """Without its token, and with what it has learnt from the Hub so far."""
    names = ("location", "role", "fix", "revision", "subfolder", "repo_type", "offline")
    table: Table = {"fields": {name: getattr(source, name) for name in names}, "commit": vars(source).get("commit")}
    table["fields"]["pins"] = dict(getattr(source, "pins", {}))
    if "files" in vars(source):
        table["files"] = sorted(source.files)
    return table


def _error_table(error: ValueError) -> Table:
    """An older `common/` gives no kind, and no fix apart from the problem."""
    table: Table = {
        "problem": getattr(error, "problem", str(error)),
        "fix": getattr(error, "fix", ""),
        "kind": getattr(error, "kind", None),
    }
    source = getattr(error, "source", None)
    if dataclasses.is_dataclass(source):
        table["source"] = _source_table(source)
        table["unreachable"] = isinstance(error, _common("source").Unreachable)
    return table


if __name__ == "__main__":
    main()
