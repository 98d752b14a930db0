"""Stop a handler's endpoint and its bill. It keeps its URL and settings, and no request wakes it."""

import argparse

from .. import output
from ..deploy.rollout import PAUSED
from ..deploy.target import add_target_arguments, find_target


def configure(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)


def run(args: argparse.Namespace) -> int:
    target = find_target(args)
    if target.endpoint.status != PAUSED:
        target.rollout().pause()
    output.note(f"{target.label} is paused, and not billed. `handlerkit resume {target.arguments}` starts it again.")
    return 0
