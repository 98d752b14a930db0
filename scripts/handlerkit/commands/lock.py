"""Resolve each handler's runtime.lock for the container's Python and torch, and pin its models in models.lock."""

import argparse

from .. import output
from ..common import runtime
from ..container.resolver import parse_pins
from ..deploy.pinning import pin_models
from ..errors import Failure
from ..workspace import Handler, select_handlers
from ..workspace.lock import make_lock, write_if_changed


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="handlers, or their folders (default: all)")
    parser.add_argument("--upgrade", action="store_true", help="take the newest versions instead of the locked ones")
    parser.add_argument(
        "--update-models", action="store_true", help="move the pinned models to their newest commits, and show how"
    )


def run(args: argparse.Namespace) -> int:
    failed = False
    for handler in select_handlers(args.names):
        try:
            output.result(f"{handler.name}: {_lock(handler, args.upgrade)}")
            for line in pin_models(handler, update=args.update_models):
                output.result(f"{handler.name}: {line}")
        except (Failure, ValueError) as error:
            output.note(f"error: {error}")
            failed = True
    return int(failed)


def _lock(handler: Handler, upgrade: bool) -> str:
    if handler.plain:
        return "nothing to lock, since it has no endpoint.toml"
    text = make_lock(handler, upgrade=upgrade)
    verb = write_if_changed(handler.folder / runtime.LOCK, text)
    pins = parse_pins(text)
    torch = "no torch of its own"
    if "torch" in pins:
        torch = f"its own torch {pins['torch'].version}"
    return f"{verb} {runtime.LOCK}, with {len(pins)} packages and {torch}"
