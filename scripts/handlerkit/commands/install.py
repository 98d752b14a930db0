"""Install what the handlers run on into this environment, with the build of torch that suits this machine."""

import argparse
import shlex
import subprocess

from .. import output
from ..common.hosting import runtime
from ..errors import Failure
from ..workspace import Handler, own_server, select_handlers
from ..workspace.baseline import require_current
from ..workspace.environment import install_command

FIX = (
    "If PyTorch's index cannot be reached, install torch yourself and run this again. "
    "If two handlers' pins conflict, name one."
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="handlers, or their folders (default: all)")


def run(args: argparse.Namespace) -> int:
    handlers = select_handlers(args.names)
    packages = sorted({each for handler in handlers for each in _packages(handler)})
    if not runtime.unmet(packages):
        output.note("Everything is installed already.")
        return 0
    command = install_command(packages)
    output.note(command)
    if subprocess.run(shlex.split(command), stdin=subprocess.DEVNULL, stdout=2, check=False).returncode:
        raise Failure("uv could not install the packages; its reason is above.", FIX)
    return 0


def _packages(handler: Handler) -> list[str]:
    require_current(handler)
    if own_server.is_chosen(handler):
        return [*handler.manifest.runtime.packages, *own_server.packages(handler)]
    return handler.manifest.runtime.packages
