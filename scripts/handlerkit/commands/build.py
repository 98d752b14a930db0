"""Write a handler's bundle, as it would be pushed, to a folder."""

import argparse
import filecmp
import os
from pathlib import Path

from .. import output
from ..checks import require_passing
from ..checks.tokens import find_tokens
from ..errors import Failure
from ..workspace import find_handler
from ..workspace.bundle import Bundle, build_for_publishing
from ..workspace.handlers import real_path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a handler, or the path of its folder")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="a new or empty folder")


def run(args: argparse.Namespace) -> int:
    handler = find_handler(args.name)
    bundle = build_for_publishing(handler).published()
    require_passing({handler: list(find_tokens(bundle))})  # The folder is made to be copied, such as into an image.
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
    output.result(str(args.out))
    return 0


def _first_clash(bundle: Bundle, out: Path) -> str | None:
    """Building again is harmless. Anything else in the folder would be overwritten or mixed into the bundle."""
    for path in sorted(out.rglob("*")):
        name = path.relative_to(out).as_posix()
        ours = name in bundle.files and path.is_file() and filecmp.cmp(path, bundle.files[name], shallow=False)
        if not (ours or path.is_dir() or "__pycache__" in name):
            return name
    return None
