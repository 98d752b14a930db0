"""Resolve each handler's runtime.lock, and server.lock if it has our server, and pin its models in models.lock."""

import argparse
from collections.abc import Iterator

from .. import output
from ..checks.model.pinning import pin_models
from ..checks.packages.server_lock import server_recipe
from ..container.resolver import parse_pins
from ..errors import Failure
from ..workspace import Handler, own_server, select_handlers
from ..workspace.baseline import require_current
from ..workspace.lock import Recipe, runtime_recipe, write_if_changed


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="handlers, or their folders (default: all)")
    parser.add_argument("--upgrade", action="store_true", help="take the newest versions instead of the locked ones")
    parser.add_argument(
        "--update-models", action="store_true", help="move the pinned models to their newest commits, and show how"
    )
    parser.add_argument(
        "--server",
        choices=["handlerkit"],
        help="write server.lock though the manifest does not ask for it; the bundle then has server.py too",
    )


def run(args: argparse.Namespace) -> int:
    failed = False
    for handler in select_handlers(args.names):
        try:
            require_current(handler)
            for line in _lock(handler, args.upgrade, bool(args.server)):
                output.result(f"{handler.name}: {line}")
            for line in pin_models(handler, update=args.update_models):
                output.result(f"{handler.name}: {line}")
        except (Failure, ValueError) as error:
            output.note(f"error: {error}")
            failed = True
    return int(failed)


def _lock(handler: Handler, upgrade: bool, with_server: bool) -> Iterator[str]:
    with_server = with_server or own_server.is_chosen(handler)
    if not handler.plain:
        yield _write(runtime_recipe(handler), upgrade)
    elif not with_server:
        yield "nothing to lock, since it has no endpoint.toml"
    if with_server:  # Second, since it follows the versions of the first.
        yield _write(server_recipe(handler), upgrade)


def _write(recipe: Recipe, upgrade: bool) -> str:
    text = recipe.resolve(upgrade=upgrade)
    verb = write_if_changed(recipe.handler.folder / recipe.filename, text.encode())
    pins = parse_pins(text)
    torch = "no torch of its own"
    if "torch" in pins:
        torch = f"its own torch {pins['torch'].version}"
    return f"{verb} {recipe.filename}, with {len(pins)} packages and {torch}"
