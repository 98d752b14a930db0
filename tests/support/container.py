"""Python on the container's own versions. Tests in tests/container get this as the `container` fixture."""

import os
import subprocess

from handlerkit.container.replica import create_layer, install_requirements, layer_environ, replica
from handlerkit.workspace import find_handler

from . import ROOT

INSTALL = (
    "import pathlib, sys; from common.hosting import runtime; print(runtime.install(pathlib.Path(sys.argv[1]), None))"
)


class Container:
    def __init__(self, folder):
        self.replica = replica().python
        self.layer = create_layer(replica(), folder)

    def run(self, name, code, *arguments):
        """Run Python on the packages that a handler's model gets, with its modules importable. Returns the output."""
        folder = find_handler(name, ROOT).folder
        install_requirements(self.layer, folder / "requirements.txt")
        packages = self._python(INSTALL, [folder], search=[ROOT]).strip()
        return self._python(code, arguments, search=[packages, folder, ROOT, ROOT / "tests"])

    def _python(self, code, arguments, search):
        environ = layer_environ(self.layer, dict(os.environ)) | {"PYTHONPATH": os.pathsep.join(map(str, search))}
        command = [self.layer.python, "-P", "-c", code, *map(str, arguments)]
        return subprocess.run(command, env=environ, stdout=subprocess.PIPE, text=True, check=True).stdout
