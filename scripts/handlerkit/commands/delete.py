"""Delete a handler's endpoint for good. Its repo and its folder stay as they are."""

import argparse

from ..deploy.power import delete
from ..deploy.target import Target, add_target_arguments, find_target
from ..errors import Failure
from ..hub import repo_name


def configure(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    parser.add_argument("--yes", action="store_true", help="do not ask first")


def run(args: argparse.Namespace) -> int:
    target = find_target(args)
    if args.endpoint is None and target.handler.manifest.repo:
        _require_own(target, args.namespace)
    delete(target, yes=args.yes)
    return 0


def _require_own(target: Target, namespace: str | None) -> None:
    """A name as common as `chat` may be another project's."""
    repo = target.hub.full_name(repo_name(target.handler, None, namespace))
    served, _ = target.settings.source
    if served.lower() != repo.lower():
        raise Failure(
            f"{target.label} serves {served}, not {repo}, so it was not deleted.",
            f"If you do mean that endpoint, add --endpoint {target.endpoint.name}.",
            kind="other-repo",
        )
