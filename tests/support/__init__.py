"""Helpers that several test modules share."""

import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def cli(*arguments, cwd=ROOT, env=None, stdin=None):
    """Run `handlerkit` as a user would, in a process of its own."""
    command = [sys.executable, "-P", "-m", "handlerkit", *map(str, arguments)]
    environ = {**os.environ, **(env or {})}
    return subprocess.run(command, cwd=cwd, env=environ, input=stdin or "", capture_output=True, text=True, check=False)


def downloaded(model):
    """A Hub model's folder. Given a name, transformers asks for files that are not there, which is slow on a mirror."""
    from common.source import Source

    source = Source.on_hub(model, role="The test's model", fix="its name")
    if "modules.json" in source.files:
        source.fetch(["1_Pooling/config.json"])
    return str(source.folder(weights=True))


def write_files(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
    return folder


def import_file(path):
    """Import a handler's `demo.py`, `handler.py` or `model.py` under a name that no other handler's takes."""
    import pytest  # The container's replica imports this package too, and has no pytest.

    path = ROOT / path
    name = f"{path.parent.name}_{path.stem}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        with pytest.MonkeyPatch.context() as patch:
            if path.stem != "interface" and path.with_name("interface.py").is_file():
                patch.setitem(sys.modules, "interface", import_file(path.with_name("interface.py")))
            spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
