"""Start a paused endpoint as it was, and wait until it runs. Billing starts again."""

import argparse

from .. import output
from ..deploy.arguments import add_start_options
from ..deploy.power import resume
from ..deploy.target import add_target_arguments, find_target


def configure(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    add_start_options(parser)


def run(args: argparse.Namespace) -> int:
    output.result(resume(find_target(args), yes=args.yes, timeout=args.timeout))
    return 0
