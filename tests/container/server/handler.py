"""Stands in for the container's server: imports what it imports, then loads the bundle at `path` as it does."""

import importlib.util
import json
import os
import sys
import tempfile
from importlib import metadata


class EndpointHandler:
    def __init__(self, path):
        sys.path.remove(os.path.dirname(__file__))
        for module in json.loads(os.environ["SERVER_IMPORTS"]):
            importlib.import_module(module)
        from starlette.applications import Starlette
        from transformers.file_utils import is_tf_available  # noqa: F401  The name that transformers 5 lacks.

        Starlette(on_startup=[])  # The argument that starlette 1 lacks.
        self.path, self.before = path, state()
        sys.path.insert(0, path)
        spec = importlib.util.spec_from_file_location("handler.EndpointHandler", os.path.join(path, "handler.py"))
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        self.handler = module.EndpointHandler(path)

    def __call__(self, data):
        if data == "report":
            return {"before": self.before, "after": state(), "writable": is_writable(self.path)}
        return self.handler(data)


def state():
    importlib.invalidate_caches()
    return {
        "installed": sorted(f"{each.name}=={each.version}" for each in metadata.distributions()),
        "imported": {name: sys.modules[name].__version__ for name in ("torch", "transformers", "huggingface_hub")},
    }


def is_writable(folder):
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
