"""Bundles on the container's own versions. Tests in tests/container get this as the `container` fixture.

with container.load("teapot", demo=True) as endpoint:
    endpoint({"inputs": "Hello"})
container.run("vision_chat", "import torchvision, transformers; ...")
"""

import json
import os
import shlex
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from handlerkit.common.child import Child
from handlerkit.container import CONTAINER, request_rules
from handlerkit.workspace import find_handler
from handlerkit.workspace.bundle import build_bundle
from handlerkit.workspace.environment import handler_environ

from . import ROOT
from .replica import replica_python

# `Child` passes on this process's -B, but the server does try to write bytecode.
SERVER_PYTHON = """#!/bin/sh
for argument; do shift; [ "$argument" = -B ] || set -- "$@" "$argument"; done
exec {} "$@"
"""
NOT_IN_THE_CONTAINER = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "HANDLER_RUNTIME")
INSTALL = "import pathlib, sys; from common import runtime; print(runtime.install(pathlib.Path(sys.argv[1]), None))"


@dataclass
class Served:
    child: Child
    folder: Path

    def __call__(self, body, query=None):
        return self.post(json.dumps(body).encode(), request_rules.JSON, query)

    def post(self, body, content_type, query=None):
        return self.child(request_rules.admit(body, content_type, query))

    def report(self):
        """The server's packages before the handler was loaded and now, and whether it can write to the folder."""
        return self.child("report")


class Container:
    def __init__(self, folder):
        self.folder = folder
        self.replica = replica_python()
        # requirements.txt is installed into a layer, which keeps the cached replica as it was built.
        subprocess.run([self.replica, "-m", "venv", "--system-site-packages", "--without-pip", folder], check=True)
        self.python = folder / "bin/python"
        # Root ignores file modes until it gives up this capability.
        confine = "setpriv --bounding-set=-dac_override " if os.geteuid() == 0 else ""
        self._server_python = folder / "bin/server-python"
        self._server_python.write_text(SERVER_PYTHON.format(f"{confine}{shlex.quote(str(self.python))}"))
        self._server_python.chmod(0o755)

    @contextmanager
    def load(self, name, *, demo=False, variables=None):
        """Start as the container does: pip, the server's imports, then the handler from a read-only folder."""
        handler = find_handler(str(name), ROOT)
        environ = self._environ(handler_environ(handler, demo=demo)) | dict(variables or {})
        repository = Path(tempfile.mkdtemp(dir=self.folder, prefix="repository-"))
        build_bundle(handler).write(repository)
        for path in [*repository.rglob("*"), repository]:
            path.chmod(0o555 if path.is_dir() else 0o444)
        self._install_requirements(repository)
        child = Child(ROOT / "tests/container/server", repository, environ, python=str(self._server_python))
        try:
            yield Served(child, repository)
        finally:
            child.close()

    def run(self, name, code, *arguments):
        """Run Python on the packages that a handler's model gets, with its modules importable. Returns the output."""
        folder = find_handler(name, ROOT).folder
        self._install_requirements(folder)
        packages = self._python(INSTALL, [folder], search=[ROOT]).strip()
        return self._python(code, arguments, search=[packages, folder, ROOT, ROOT / "tests"])

    def _python(self, code, arguments, search):
        environ = self._environ(os.environ) | {"PYTHONPATH": os.pathsep.join(map(str, search))}
        command = [self.python, "-P", "-c", code, *map(str, arguments)]
        return subprocess.run(command, env=environ, stdout=subprocess.PIPE, text=True, check=True).stdout

    def _install_requirements(self, folder):
        if (folder / "requirements.txt").is_file():
            subprocess.run([self.python, "-m", "pip", "install", "-qr", folder / "requirements.txt"], check=True)

    def _environ(self, environ):
        kept = {key: value for key, value in environ.items() if key not in NOT_IN_THE_CONTAINER}
        return kept | {
            "HANDLER_CACHE": str(self.folder / "cache"),
            "SERVER_IMPORTS": json.dumps(CONTAINER.server_imports),
        }
