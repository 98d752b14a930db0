"""Write a handler's bundle, as it would be pushed, to a folder."""

import argparse
import filecmp
import os
from dataclasses import replace
from pathlib import Path

from .. import output
from ..checks import require_passing
from ..checks.model.own_repo import quiet_hub
from ..checks.tokens import find_in_uploads, find_tokens
from ..common.manifest import Model
from ..common.sources import plan_stack
from ..errors import Failure
from ..hub import Hub
from ..hub.snapshot import Snapshot
from ..push.state import Options, Push
from ..workspace import Handler, find_handler
from ..workspace.bundle import Bundle, build_for_publishing, listed
from ..workspace.environment import handler_environ
from ..workspace.handlers import real_path
from ..workspace.protected import CARD, HIDDEN, makes_the_model, protection


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a handler, or the path of its folder")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="a new or empty folder")
    parser.add_argument("--weights", action="store_true", help="include the model files that `push --weights` would")


def run(args: argparse.Namespace) -> int:
    handler = find_handler(args.name)
    bundle = _with_weights(handler) if args.weights else _without_weights(handler)
    findings = list(find_tokens(bundle))  # The folder is made to be copied, such as into an image.
    if args.weights:
        findings += find_in_uploads(bundle, bundle.files)
    require_passing({handler: findings})
    if real_path(args.out).is_relative_to(handler.folder):
        problem = f"{args.out} is inside the handler's folder, so it would be bundled too."
        raise Failure(problem, "Choose another --out.")
    if os.path.lexists(args.out) and not args.out.is_dir():
        raise Failure(f"{args.out} is not a folder.", "Remove it, or choose another --out.")
    clash = _first_clash(bundle, args.out)
    if clash:
        raise Failure(
            f"{args.out} already holds {clash}, which is not what this bundle has.",
            "Remove the folder, or choose another --out.",
        )
    bundle.announce_omissions()
    bundle.write(args.out)
    output.note(f"Wrote {len(bundle.files)} files.")
    if args.weights:
        for model in handler.manifest.stacks:
            _report_missing_weights(handler, model, real_path(args.out))
    output.result(str(args.out))
    return 0


def _without_weights(handler: Handler) -> Bundle:
    """A model's files get a note of their own, since the usual advice, to `include` them, is wrong for those."""
    bundle = build_for_publishing(handler).published()
    weights = set(filter(makes_the_model, bundle.ignored))
    if weights:
        output.note(f"{handler.name}: Left out what git ignores: {listed(sorted(weights))}. To ship it, add --weights.")
    return replace(bundle, ignored=bundle.ignored - weights)


def _with_weights(handler: Handler) -> Bundle:
    """What a first `push --weights` would commit. Planning that asks nothing of the Hub."""
    push = Push(Hub(), handler, Options(weights=True))
    push.look_at(Snapshot(handler.name))
    bundle, plan = push.bundle, push.plan
    for conflict in plan.conflicts:
        output.note(f"{handler.name}: conflict: {conflict.path} {conflict.problem}")
    if plan.conflicts:
        raise Failure("Nothing was written.", "Resolve the conflicts above, which stop a push too.", kind="conflict")

    # A push spares these for the sake of the repo's own. A new folder has none, so they stay as in any build.
    spared = tuple(name for name in bundle.published().files if protection(name) in (CARD, HIDDEN))
    for note in plan.notes:
        if not note.startswith(spared):
            output.note(f"{handler.name}: {note}")
    files = {name: path for name, path in bundle.files.items() if name in plan.writes or name in spared}
    return replace(bundle, files=files, ignored=bundle.ignored - (bundle.files.keys() - files.keys()))


def _report_missing_weights(handler: Handler, model: Model, out: Path) -> None:
    """Plan the stack from the new folder, as the other host will."""
    if model.auto_class == "custom":
        return
    try:
        with quiet_hub():
            plan = plan_stack(model, out, handler_environ(handler))
    except ValueError as error:
        output.note(f"warning: The bundle may not start, since its model could not be found whole. {error}")
        return
    for source in {each.location: each for each in [*plan.parts, plan.tokenizer]}.values():
        if not source.local:
            output.note(f"{source} is not in the bundle. The host downloads it from the Hub at its first start.")
        elif not Path(source.location).is_relative_to(out):
            fix = f"Copy it into the handler's folder and name that in endpoint.toml, or set {source.fix} on the host."
            output.note(f"warning: {source} is outside the handler's folder, so it is not in the bundle. {fix}")


def _first_clash(bundle: Bundle, out: Path) -> str | None:
    """Building again is harmless. Anything else in the folder would be overwritten or mixed into the bundle."""
    for path in sorted(out.rglob("*")):
        name = path.relative_to(out).as_posix()
        ours = name in bundle.files and path.is_file() and filecmp.cmp(path, bundle.files[name], shallow=False)
        if not (ours or path.is_dir() or "__pycache__" in name):
            return name
    return None
