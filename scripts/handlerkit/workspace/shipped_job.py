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
    questions = {"manifest": read_manifest, "settings": read_settings, "plan": plan_stack, "base": select_base}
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
    sys.path.insert(0, job["folder"])
    handler_class = importlib.import_module("handler").EndpointHandler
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
    }


def select_base(job: Table) -> Table:
    sources = _common("sources")
    if not hasattr(sources, "select_base"):
        return {}
    return {"base": _source_table(sources.select_base(_manifest(job).model, Path(job["folder"]), job["environ"]))}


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
    table = {"fields": {name: getattr(source, name) for name in names}, "commit": vars(source).get("commit")}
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
