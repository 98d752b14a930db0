"""A copy of a starter that serves one model, and the media in its examples."""

import base64
import importlib
import json
import re
import shutil
import sys
from contextlib import contextmanager

import pytest
from huggingface_hub import InferenceClient

from handlerkit.workspace import find_handler
from handlerkit.workspace.packaged import TEMPLATES
from handlerkit.workspace.scaffold import init_workspace

from . import cli
from .serving import serving

STARTER_MODULES = ("handler", "interface", "model", "tasks", "images")  # Every copy has its own.


def new_handler(folder, model):
    """As a user makes one, in a new workspace, with no edit."""
    init_workspace(folder)
    result = cli("new", "mine", "--model", model, cwd=folder)
    assert result.returncode == 0 and "error" not in result.stderr and "warning" not in result.stderr, result.stderr
    return find_handler("mine", folder)


def copy_starter(starter, folder, base, task, auto_class, more=""):
    shutil.copytree(TEMPLATES / starter, folder, dirs_exist_ok=True)
    text = (folder / "endpoint.toml").read_text()
    for key, value in {"base": base, "task": task, "auto_class": auto_class}.items():
        text = re.sub(rf"(?m)^{key} = .*", f'{key} = "{value}"', text)
    (folder / "endpoint.toml").write_text(text + more)
    for path in (folder / "examples").iterdir():
        if not path.name.startswith(task):
            path.unlink()
    return folder


def loaded(folder, **variables):
    """A copy of a starter in this process, which spares a new one the seconds that transformers takes to import."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        for variable, value in {"HANDLER_RUNTIME": "host", **variables}.items():
            patch.setenv(variable, str(value))
        try:
            return importlib.import_module("handler").EndpointHandler(str(folder))
        finally:
            for name in list(sys.modules):
                if name.partition(".")[0] in STARTER_MODULES:
                    del sys.modules[name]


@contextmanager
def served(folder):
    with serving(folder) as server:
        server.client = InferenceClient(server.url, timeout=600)
        yield server


def example(task):
    return json.loads(next(TEMPLATES.glob(f"*/examples/{task}.json")).read_text())


def example_file(task):
    return base64.b64decode(example(task)["inputs"])


def close_to(value):
    """Equal to `value`, but for rounding in the floats at any depth."""
    if isinstance(value, dict):
        return {key: close_to(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [close_to(each) for each in value]
    if "float" in type(value).__name__:
        return pytest.approx(float(value), abs=1e-4)
    return value


def fields(parsed):
    """What the client parsed, without the fields that the reply lacked."""
    if isinstance(parsed, list):
        return [fields(each) for each in parsed]
    if isinstance(parsed, dict):
        return {key: fields(value) for key, value in parsed.items() if value is not None}
    return parsed
