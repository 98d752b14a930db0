"""What `shipped.py` runs in a child process. It imports nothing of the tool.

The functions import `common` themselves, since it is found only once `answer` is called.
"""

import base64
import dataclasses
import importlib
import inspect
import io
import os
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any


def describe() -> dict[str, Any]:
    handler = importlib.import_module("handler")
    return handler.EndpointHandler.describe() | {"doc": inspect.cleandoc(handler.__doc__ or "")}


def answer(root: Path, question: str, *arguments: Any) -> str:
    """The result or the ValueError of a function below. It is pickled, so that a plan arrives whole."""
    sys.modules["torch"] = None  # type: ignore[assignment]  # Importing it fails at once, so the answer is quick.
    sys.path.insert(0, str(root))
    importlib.import_module("common")
    sys.path.pop(0)  # The endpoint has nothing else of that folder.
    try:
        result = globals()[question](*arguments)
    except ValueError as error:
        result = error
    pickled = io.BytesIO()
    _WithErrors(pickled).dump(result)
    return base64.b64encode(pickled.getvalue()).decode()


def stack_variables(folder: Path, environ: dict[str, str]) -> dict[str, str]:
    os.environ.update(environ)
    _, settings = _handler_and_settings(folder)
    variables = {"QUANTIZATION": str(getattr(settings, "quantization", None) or "")}
    return variables | _declared_variables(_manifest(folder), settings)


def plan_stack(name: str, repo: Path, environ: dict[str, str], adapters: list[str], tokenizer: str | None) -> Any:
    """With only these of the manifest's adapters, and this tokenizer."""
    from common import sources

    model = _model(repo, name)
    kept = [adapter for adapter in model.adapters if adapter.name in adapters]
    return sources.plan_stack(dataclasses.replace(model, adapters=kept, tokenizer=tokenizer), repo, environ)


def select_base(name: str, repo: Path, environ: dict[str, str]) -> Any:
    from common import sources

    return sources.select_base(_model(repo, name), repo, environ)


def survey(repo: Path, environ: dict[str, str], code: Path | None) -> tuple[list[str], list[ValueError]]:
    """The names of the Hub sources that the endpoint would read, and the errors that hid any others."""
    from common.source import looked_up

    os.environ.clear()
    os.environ.update(environ)
    os.chdir(repo)  # A folder beside the user's shell is not on the endpoint.
    manifest = _manifest(repo)
    handler_class, settings, errors, named = None, None, [], []
    try:
        if code:
            handler_class, settings = _handler_and_settings(code)
    except Exception as error:  # Such as for a secret or a package that only the endpoint has.
        errors.append(ValueError(f"The handler's settings were not read: {error}"))
    environ = {**os.environ, **_declared_variables(manifest, settings)}

    for model in manifest.stacks:
        _look_up(model, repo, environ, errors)
    if handler_class and hasattr(handler_class, "other_sources"):
        try:
            named = handler_class.other_sources(manifest, repo, settings)
        except ValueError as error:
            errors = errors or [error]  # Otherwise it has met the same obstacle.
    return sorted({source.pin_name for source in named if not source.local} | looked_up), errors


def _look_up(model: Any, repo: Path, environ: dict[str, str], errors: list[ValueError]) -> None:
    from common import sources

    try:
        if model.auto_class == "custom":
            sources.require_whole_model(sources.select_base(model, repo, environ))
        else:
            sources.plan_stack(model, repo, environ)
    except ValueError as error:
        errors.append(error)
        with suppress(ValueError):
            _plan_past(error, sources.Planner(model, repo, environ), errors)


def _plan_past(error: ValueError, planner: Any, errors: list[ValueError]) -> None:
    """Take the planner's steps that need no base, so that one error hides no more of the stack than it must."""
    from common import sources
    from common.source import looked_up

    # A baked base needs none of its adapters. A gated one is its publisher's, and so is the one an adapter names.
    base = planner.own
    with suppress(ValueError):  # A named model may leave its base to its adapter.
        base = sources.select_base(planner.model, planner.repo, planner.environ)
    adapters = planner.declared_adapters(base)
    of_adapter = getattr(error, "source", None) in [adapter.source for adapter in adapters]
    is_gated = getattr(error, "kind", None) == "gated" and not of_adapter
    is_named = planner.model.base or planner.base_is_chosen or "bake.json" in planner.own.files
    in_base = [adapter.name for adapter in planner.model.adapters if adapter.source == "@base"]
    for adapter in adapters:
        if not adapter.source.local:
            looked_up.add(adapter.source.pin_name)
        elif (is_gated or not is_named) and adapter.name not in in_base:
            try:
                adapter.source.require(*adapter.files)
            except ValueError as missing:
                errors.append(missing)
    planner.named_tokenizer(base, baked=False)  # It looks the name up, even if it then fails.


def _handler_and_settings(folder: Path) -> tuple[Any, Any]:
    from common import env

    sys.path.insert(0, str(folder))
    handler_class = importlib.import_module("handler").EndpointHandler
    if not hasattr(handler_class, "settings_type"):
        return None, None
    return handler_class, env.load_settings(handler_class.settings_type)


def _declared_variables(manifest: Any, settings: Any) -> dict[str, str]:
    from common import model_variables

    variables: dict[str, str] = {}
    for model in manifest.stacks:
        variables |= model_variables.declared_variables(model, settings)
    return variables


def _model(folder: Path, name: str) -> Any:
    return next(model for model in _manifest(folder).stacks if model.name == name)


def _manifest(folder: Path) -> Any:
    from common import manifest

    return manifest.load_manifest(folder)


class _WithErrors(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """An error goes as its nearest class that the tool has too. Its `__init__` would not take its `args`."""
        if not isinstance(value, ValueError):
            return NotImplemented
        from common.errors import Fault
        from common.source import SourceError, Unreachable

        error = value if isinstance(value, Fault) else Fault(value)
        known = next(each for each in (Unreachable, SourceError, Fault) if isinstance(error, each))
        state = {name: getattr(error, name) for name in ("problem", "fix", "kind", "source") if hasattr(error, name)}
        return Fault.__new__, (known, str(error)), state
