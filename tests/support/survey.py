"""Reads the names in the replica's libraries. Run this file to write the tool's exports.toml again."""

import json
import subprocess
import textwrap

from handlerkit.container.facts import EXPORTS_FILE
from handlerkit.container.replica import replica

MODULES = [
    *("transformers", "transformers.models", "transformers.utils"),
    *("diffusers", "diffusers.models", "diffusers.pipelines", "diffusers.utils"),
    *("accelerate", "huggingface_hub", "peft", "sentence_transformers"),
]
SURVEY = """
import importlib, json, pkgutil, sys
found = {}
for module in map(importlib.import_module, sys.argv[1:]):
    submodules = [each.name for each in pkgutil.iter_modules(module.__path__)]
    names = {*dir(module), *getattr(module, "__all__", ()), *submodules}
    found[module.__name__] = sorted(name for name in names if name.isidentifier() and not name.startswith("_"))
print(json.dumps(found))
"""


def exports_text():
    found = json.loads(subprocess.check_output([replica().python, "-I", "-c", SURVEY, *MODULES]))
    lists = [f'"{module}" = """\n{textwrap.fill(" ".join(names), 120)}\n"""\n' for module, names in found.items()]
    return "\n".join(["# Written by tests/support/survey.py from the container's replica.", *lists])


if __name__ == "__main__":
    EXPORTS_FILE.write_text(exports_text())
