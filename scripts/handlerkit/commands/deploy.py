"""Create or update a handler's endpoint at its pushed commit. An update that does not work is undone."""

import argparse
from typing import get_args

from ..common.manifest import Server
from ..deploy.arguments import add_arguments, options_from
from ..deploy.run import deploy, promote
from ..errors import UsageError
from ..workspace import find_handler


def configure(parser: argparse.ArgumentParser) -> None:
    add_arguments(parser)
    parser.add_argument("--repo", metavar="ID", help="the Hub repo to serve, in place of the manifest's")
    parser.add_argument("--revision", metavar="REV", help="a commit, branch, tag or refs/pr/N (default: main)")
    parser.add_argument("--from-stage", metavar="NAME", help="deploy exactly the commit that runs at that stage")
    parser.add_argument("--server", choices=get_args(Server), help="what answers HTTP (default: from the manifest)")


def run(args: argparse.Namespace) -> int:
    handler, options = find_handler(args.name).at_stage(args.stage), options_from(args)
    if args.from_stage is None:
        deploy(handler, options, repo=args.repo, revision=args.revision, server=args.server)
    elif args.repo or args.revision:
        raise UsageError("--from-stage chooses the repo and the commit.", "Leave out --repo and --revision.")
    else:
        promote(handler, options, args.from_stage, server=args.server)
    return 0
