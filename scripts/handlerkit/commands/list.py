"""List the workspace's handlers, with their repos."""

import argparse

from .. import output
from ..workspace import all_handlers


def configure(parser: argparse.ArgumentParser) -> None:
    """There are no options."""


def run(args: argparse.Namespace) -> int:
    rows = [(each.name, each.manifest.repo or "-", each.manifest.summary) for each in all_handlers()]
    if rows:
        output.table([("NAME", "REPO", "SUMMARY"), *rows])
    else:
        output.note("There are no handlers yet. Add one with `handlerkit new NAME`.")
    return 0
