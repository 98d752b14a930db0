"""Stop a handler's endpoint and its bill. It keeps its URL and settings, and no request wakes it."""

import argparse

from ..deploy.power import pause
from ..deploy.target import add_target_arguments, find_target


def configure(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)


def run(args: argparse.Namespace) -> int:
    pause(find_target(args))
    return 0
