"""Create or update a handler's endpoint at its pushed commit. An update that does not work is undone."""

import argparse

from ..deploy.arguments import add_arguments, options_from
from ..deploy.run import deploy
from ..workspace import find_handler


def configure(parser: argparse.ArgumentParser) -> None:
    add_arguments(parser)
    parser.add_argument("--repo", metavar="ID", help="the Hub repo to serve, in place of the manifest's")
    parser.add_argument("--revision", metavar="REV", help="a commit, branch or tag of the repo (default: main)")


def run(args: argparse.Namespace) -> int:
    deploy(find_handler(args.name).at_stage(args.stage), options_from(args), repo=args.repo, revision=args.revision)
    return 0
