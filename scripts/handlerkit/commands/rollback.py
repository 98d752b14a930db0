"""Return a handler's endpoint to the revision, server, hardware and variables that it had before its last deploy."""

import argparse

from ..deploy.arguments import add_arguments, options_from
from ..deploy.run import rollback
from ..workspace import find_handler


def configure(parser: argparse.ArgumentParser) -> None:
    add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    rollback(find_handler(args.name).at_stage(args.stage), options_from(args))
    return 0
