"""The variables that replace a model's parts, such as BASE_MODEL, and how messages name them for each model."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from . import env, manifest
from .errors import Fault

__all__: list[str] = []

VARIABLES = ("BASE_MODEL", "ADAPTER_BASE_MODEL", "TOKENIZER")  # Of [model]. Those of [models.NAME] begin with NAME_.
VARIABLE_IN_TEXT = re.compile(rf"\b({'|'.join(VARIABLES)})\b")
MODEL_KEYS = "|".join(key.name for key in dataclasses.fields(manifest.Model))
TABLE_IN_TEXT = re.compile(rf"(?<![\w./])model(?=]|\.({MODEL_KEYS})\b)")


def read_variable(variable: str, model: manifest.Model, environ: Mapping[str, str]) -> str | None:
    """This model's own of the `VARIABLES`."""
    if model.prefix is None:
        return None
    return env.read(model.prefix + variable, environ)


def variable_names(model: manifest.Model) -> list[str]:
    """The variables that say where a part of this stack comes from."""
    of_adapters = [adapter.env for adapter in model.adapters if adapter.env]
    if model.prefix is None:
        return of_adapters
    return [*(model.prefix + variable for variable in VARIABLES), *of_adapters]


def declared_variables(model: manifest.Model, settings: env.Settings | None) -> dict[str, str]:
    """Those of the stack's variables that are settings, with their final values. An unset one is empty."""
    names = [name for name in variable_names(model) if hasattr(settings, name.lower())]
    return {name: str(getattr(settings, name.lower()) or "") for name in names}


def how_to_set(variable: str, model: manifest.Model) -> str:
    """What a message should tell the user to set, since no variable reaches a model that the code names."""
    if model.prefix is not None:
        return model.prefix + variable
    key = "tokenizer" if variable == "TOKENIZER" else "base"
    return f"this Model's `{key}`, in the handler's code,"


def worded_for(model: manifest.Model, problem: str, fix: str) -> tuple[str, str]:
    """Messages are written for `[model]`. Following one about a named model would change the wrong one."""
    table = f"models.{model.name}"
    if not model.name:
        return problem, fix
    problem = TABLE_IN_TEXT.sub(table, problem)
    if not problem.startswith(table):
        problem = f"{table}: {problem}"
    fix = VARIABLE_IN_TEXT.sub(rf"{model.name.upper()}_\1", fix)
    return problem, TABLE_IN_TEXT.sub(table, fix)


@contextmanager
def naming_in_errors(model: manifest.Model) -> Iterator[None]:
    try:
        yield
    except Fault as error:
        Fault.__init__(error, *worded_for(model, error.problem, error.fix))  # Callers tell errors by their class.
        raise
