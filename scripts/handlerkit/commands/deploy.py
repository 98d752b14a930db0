"""Create or update a handler's endpoint at its pushed commit. An update that does not work is undone."""

import argparse
from typing import get_args

from .. import output
from ..checks.endpoint import setting_faults
from ..common.manifest import Server
from ..deploy import cautions
from ..deploy.change import Change
from ..deploy.commit import Code, examples_at, pushed_commit
from ..deploy.cost import quote
from ..deploy.release import read_secrets, release_of, with_container
from ..deploy.rollout import ASLEEP, PAUSED, RUNNING, Rollout
from ..deploy.settings import Settings
from ..deploy.stack import review_stack
from ..deploy.target import add_change_arguments
from ..deploy.vllm import for_vllm
from ..errors import Failure, UsageError
from ..hub import repo_name
from ..hub.endpoints import connect, endpoint_address, find_endpoint
from ..workspace import Handler, find_handler


def configure(parser: argparse.ArgumentParser) -> None:
    add_change_arguments(parser)
    parser.add_argument("--repo", metavar="ID", help="the Hub repo to serve, in place of the manifest's")
    parser.add_argument("--revision", metavar="REV", help="a commit, branch, tag or refs/pr/N (default: main)")
    parser.add_argument("--from-stage", metavar="NAME", help="deploy exactly the commit that runs at that stage")
    parser.add_argument("--server", choices=get_args(Server), help="what answers HTTP (default: from the manifest)")


def run(args: argparse.Namespace) -> int:
    handler = find_handler(args.name).at_stage(args.stage)
    repo, revision, staged = args.repo, args.revision, None
    if args.from_stage is not None:
        staged = _staged_release(handler, args)
        repo, revision = staged.source
    repo = repo_name(handler, repo, args.namespace)
    declared = handler.manifest.deploy.with_server(args.server)
    for fault in setting_faults(handler.manifest.hardware, declared):
        raise fault
    secrets = read_secrets(handler)
    hub = connect()
    namespace, name = endpoint_address(hub, handler, args.namespace, args.endpoint)
    rollout = Rollout(hub, namespace, name, secrets, args.timeout)
    snapshot = pushed_commit(hub, hub.full_name(repo), revision)
    examples_at(hub, snapshot)  # One that cannot be read is better found before the bill starts.

    endpoint, current = rollout.fetch(), None
    if endpoint is None:
        cautions.require_short_name(name)
    else:
        current = Settings.of(endpoint)
        if args.endpoint is None:
            cautions.require_same_repo(rollout, current, snapshot.repo)
        cautions.require_updatable(rollout, endpoint, declared, handler.manifest.hardware)

    code = Code(hub, handler, snapshot)
    audience = endpoint.type if endpoint else declared.access
    release, warnings = release_of(handler, snapshot, current), list[str]()
    if declared.server == "vllm":
        release, warnings = for_vllm(code, declared, release, current, staged)
    release = with_container(code, declared, audience, release, current)
    change = Change(rollout, endpoint, release, handler.manifest.hardware, declared.access)
    cautions.require_no_exposure(hub, handler, audience, change.wanted)
    cautions.require_usable_key(change)
    price = quote(hub, namespace, change.wanted, endpoint, handler.manifest)
    if price.fault:
        raise price.fault
    review = review_stack(hub, handler, snapshot, change.wanted)
    if review.faults:
        raise review.faults[0]
    warnings += cautions.deploy_warnings(handler, snapshot, change)
    warnings += cautions.server_warnings(declared, change)
    warnings += review.warnings
    is_billed = change.sends_settings or change.state == PAUSED
    change.carry_out(price, warnings, dry_run=args.dry_run, ask=is_billed and not args.yes)
    return 0


def _staged_release(handler: Handler, args: argparse.Namespace) -> Settings:
    """What runs at `--from-stage`. A promotion takes its commit, but not its hardware or variables."""
    if args.repo or args.revision:
        raise UsageError("--from-stage chooses the repo and the commit.", "Leave out --repo and --revision.")
    if args.from_stage == handler.stage:
        raise UsageError(f"--stage and --from-stage are both {handler.stage}.", "Leave out --stage, or name another.")
    origin = handler.at_stage(args.from_stage)
    endpoint = find_endpoint(origin, args.namespace)
    cautions.require_handler_image(endpoint)
    running = Settings.of(endpoint)
    repo, revision = running.source
    # A first deploy that fails is left paused, so a paused endpoint vouches for nothing.
    if endpoint.status not in (RUNNING, ASLEEP) or not running.pinned:
        raise Failure(
            f"{endpoint.namespace}/{endpoint.name} is {endpoint.status} at {running.label}, so no one commit is "
            "known to run there.",
            f"Run `handlerkit deploy {origin.arguments} --revision {revision[:12]}` to its end first.",
            kind="nothing-to-promote",
        )
    output.note(f"Promoting {repo}@{revision[:12]} from {endpoint.namespace}/{endpoint.name}")
    return running
