"""Update the workspace's common/ to this tool's, keeping local edits, and the wheel that its CI installs."""

import argparse

from .. import output
from ..checks.packages.server_lock import server_recipe
from ..errors import Failure
from ..workspace import PACKAGED_COMMON, Handler, all_handlers, lock, own_server
from ..workspace.baseline import Baseline
from ..workspace.handlers import real_path
from ..workspace.refresh import CONFLICT, DROPPED, Change, apply_refresh, changelog_since, plan_refresh, read_baseline
from ..workspace.scaffold import require_root


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="show what would change, and change nothing")


def run(args: argparse.Namespace) -> int:
    root = require_root()
    if real_path(root / "common") == PACKAGED_COMMON:
        output.note("This is handlerkit's own checkout, so its common/ is already the tool's.")
        return 0
    old, new = read_baseline(root), Baseline.packaged()
    changes = plan_refresh(root, old, new)
    news = changelog_since(old.version)
    if news:
        output.result(news)
    output.table([(f"common/{change.name}", change.verb) for change in changes])
    dropped, conflicts = _paths(changes, DROPPED), _paths(changes, CONFLICT)
    if dropped:
        output.note(
            f"warning: handlerkit no longer uses {dropped}, so your edits there have no effect. "
            "Make them again in the module that now has that code."
        )
    if args.dry_run:
        output.note("Nothing was changed.")
    else:
        apply_refresh(root, changes, new)
        for handler in filter(_needs_lock, all_handlers(root)):
            output.note(f"{handler.name} needs a new lock. Run `handlerkit lock {handler.name}`.")
    if conflicts:
        fix = "" if args.dry_run else "Both versions are there: choose between the <<<<<<< marks."
        raise Failure(f"You and handlerkit changed the same lines of {conflicts}.", fix, kind=CONFLICT)
    if not args.dry_run:
        output.note(f"common/ is up to date with handlerkit {new.version}. Run `handlerkit docs` and the tests.")
    return 0


def _paths(changes: list[Change], verb: str) -> str:
    return ", ".join(f"common/{change.name}" for change in changes if change.verb == verb)


def _needs_lock(handler: Handler) -> bool:
    try:
        if handler.manifest.runtime.packages and lock.runtime_recipe(handler).staleness():
            return True
        return own_server.is_chosen(handler) and bool(server_recipe(handler).staleness())
    except (Failure, ValueError, OSError):  # Such as for a missing lock. `lock` mends it, or gives the cause.
        return True
