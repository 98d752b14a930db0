"""Update the workspace's common/ to this tool's, keeping local edits, and the wheel that its CI installs."""

import argparse

from .. import output
from ..errors import Failure
from ..workspace import PACKAGED_COMMON
from ..workspace.baseline import Baseline
from ..workspace.handlers import real_path
from ..workspace.refresh import CONFLICT, apply_refresh, plan_refresh
from ..workspace.scaffold import require_root


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="show what would change, and change nothing")


def run(args: argparse.Namespace) -> int:
    root = require_root()
    if real_path(root / "common") == PACKAGED_COMMON:
        output.note("This is handlerkit's own checkout, so its common/ is already the tool's.")
        return 0
    new = Baseline.packaged()
    changes = plan_refresh(root, new)
    if not args.dry_run:
        apply_refresh(root, changes, new)
    output.table([(f"common/{change.name}", change.verb) for change in changes])
    conflicts = [f"common/{change.name}" for change in changes if change.verb == CONFLICT]
    if conflicts:
        fix = "Both versions are there: choose between the <<<<<<< marks."
        if args.dry_run:
            fix = "Nothing was changed."
        raise Failure(f"You and handlerkit changed the same lines of {', '.join(conflicts)}.", fix, kind=CONFLICT)
    if args.dry_run:
        output.note("Nothing was changed.")
    else:
        output.note(f"common/ is up to date with handlerkit {new.version}. Run `handlerkit docs` and the tests.")
    return 0
