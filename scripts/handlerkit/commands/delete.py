"""Delete a handler's endpoint for good. Its repo and its folder stay as they are."""

import argparse

from .. import output
from ..deploy.target import Target, add_target_arguments, find_target, require_consent
from ..errors import Failure
from ..hub import repo_name
from ..hub.endpoints import NEEDS_PERMISSION
from ..hub.retry import Refused, retry


def configure(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    parser.add_argument("--yes", action="store_true", help="do not ask first")


def run(args: argparse.Namespace) -> int:
    target = find_target(args)
    if args.endpoint is None and target.handler.manifest.repo:
        _require_own(target, args.namespace)
    endpoint = target.endpoint
    if not args.yes:
        require_consent(
            f"This deletes {target.label} ({endpoint.status}, on {target.settings.label}) for good, with its URL, "
            "secrets, log and record of rollbacks. The repo stays as it is."
        )
    try:
        retry(lambda: target.hub.api.delete_inference_endpoint(endpoint.name, namespace=endpoint.namespace))
    except Refused as error:
        if error.status != 404:  # A try whose answer was lost leaves nothing for the next one.
            raise Failure(f"Cannot delete {target.label} ({error}).", NEEDS_PERMISSION) from None
    repo, _ = target.settings.source
    output.note(f"Deleted {target.label}. The repo {repo} is untouched.")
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
