"""Commit each handler's bundle to its Hub repo. Weights go only when asked for, and others' files are left alone."""

import argparse
import posixpath

from .. import output
from ..errors import UsageError
from ..push.run import push_all
from ..push.state import Options
from ..workspace import select_handlers


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="a handler, or the path of its folder (default: all)")
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--repo", metavar="ID", help="push one handler to this repo, in place of its manifest's")
    target.add_argument("--namespace", metavar="NS", help="push to this user's or organisation's repos")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and the diff, and write nothing")
    parser.add_argument("--create", action="store_true", help="make a private repo where there is none")
    parser.add_argument("--pr", action="store_true", help="open a Hub pull request, and leave main as it is")
    parser.add_argument(
        "--adopt",
        metavar="PATH",
        action="append",
        default=[],
        type=posixpath.normpath,
        help="take over this code file or folder of the repo, replacing the Hub's version; may be repeated",
    )
    parser.add_argument("--weights", action="store_true", help="also upload the model files that the repo lacks")
    parser.add_argument(
        "--replace",
        metavar="PATH",
        action="append",
        default=[],
        type=posixpath.normpath,
        help="upload this model file, or those in this folder, over the Hub's version; may be repeated",
    )
    parser.add_argument("--no-check", action="store_true", help="skip the checks, except the search for secrets")


def run(args: argparse.Namespace) -> int:
    handlers = select_handlers(args.names)
    if args.repo is not None and len(handlers) > 1:
        raise UsageError(
            f"--repo takes one handler, but {len(handlers)} are selected.", "Name one, or use --namespace."
        )
    if not handlers:
        output.note("There are no handlers yet. Add one with `handlerkit new NAME`.")
        return 0
    options = Options(
        repo=args.repo,
        namespace=args.namespace,
        adopt=args.adopt,
        weights=args.weights,
        replace=args.replace,
        dry_run=args.dry_run,
        create=args.create,
        pull_request=args.pr,
        check=not args.no_check,
    )
    push_all(handlers, options)
    return 0
