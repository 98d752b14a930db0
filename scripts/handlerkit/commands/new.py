"""Add a small working text-generation handler to the workspace, or a copy of one of handlerkit's."""

import argparse
import os

from .. import output
from ..common import runtime
from ..workspace.baseline import Baseline
from ..workspace.environment import install_command
from ..workspace.scaffold import new_handler, require_root


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the new handler's name, such as my_model")
    parser.add_argument("--from", dest="original", metavar="HANDLER", help="copy this one, such as teapot")


def run(args: argparse.Namespace) -> int:
    root = require_root()
    recorded = Baseline.read(root)
    handler = new_handler(root, args.name, args.original)
    output.result(os.path.relpath(handler.folder))
    if recorded and recorded.files != Baseline.packaged().files:
        output.note("warning: common/ is from another build of handlerkit than this handler. Run `handlerkit refresh`.")
    packages = handler.manifest.runtime.packages
    steps = []
    if runtime.unmet(packages):
        steps.append(install_command(packages))
    flags = "--demo --reload" if args.original else "--reload"
    steps.append(f"handlerkit serve {handler.name} {flags}")
    output.note("\n  ".join(["Try it with:", *steps]))
    return 0
