"""Make a workspace, with common/, tests and a CI workflow. Files that are already there are kept."""

import argparse
import shlex
from pathlib import Path

from .. import output
from ..workspace.scaffold import init_workspace


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="a new or existing folder")


def run(args: argparse.Namespace) -> int:
    root = args.folder.expanduser()
    for name in init_workspace(root):
        output.note(f"Kept your {name}.")
    command = "handlerkit new NAME"
    if root.resolve() != Path.cwd():
        command = f"cd {shlex.quote(str(root))} && {command}"
    output.note(f"The workspace is ready. Add a handler with:\n  {command}")
    output.result(str(root))
    return 0
