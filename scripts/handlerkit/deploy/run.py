"""`deploy` and `rollback`: each chooses a release, says what is risky about it, and makes the same kind of change."""

from dataclasses import dataclass

from .. import output
from ..checks.endpoint import setting_faults
from ..common.manifest import Server
from ..errors import Failure, UsageError
from ..hub import repo_name
from ..hub.endpoints import connect, endpoint_address, find_endpoint
from ..workspace import Handler
from . import cautions
from .change import Change
from .code import Code
from .container import Container
from .cost import Quote, quote
from .exposure import exposure_warnings, require_no_exposure
from .record import deployed_release, ways_back
from .release import examples_at, pushed_commit, read_secrets, release_of
from .rollout import ASLEEP, PAUSED, RUNNING, UPDATING, Rollout
from .servers import with_container
from .settings import Settings
from .stack import review_stack
from .vllm import for_vllm


@dataclass(frozen=True, kw_only=True)
class Options:
    namespace: str | None
    endpoint: str | None
    timeout: float
    yes: bool
    dry_run: bool


def deploy(
    handler: Handler,
    options: Options,
    *,
    repo: str | None = None,
    revision: str | None = None,
    server: Server | None = None,
    staged: Settings | None = None,
) -> None:
    """`staged` is the release that a promotion takes its commit from."""
    repo = repo_name(handler, repo, options.namespace)
    declared = handler.manifest.deploy.with_server(server)
    for fault in setting_faults(handler.manifest.hardware, declared):
        raise fault
    secrets = read_secrets(handler)
    hub = connect()
    namespace, name = endpoint_address(hub, handler, options.namespace, options.endpoint)
    rollout = Rollout(hub, namespace, name, secrets, options.timeout)
    snapshot = pushed_commit(hub, hub.full_name(repo), revision)
    examples_at(hub, snapshot)  # One that cannot be read is better found before the bill starts.

    endpoint, current = rollout.fetch(), None
    if endpoint is None:
        cautions.require_short_name(name)
    else:
        current = Settings.of(endpoint)
        if options.endpoint is None:
            cautions.require_same_repo(rollout, current, snapshot.repo)
        cautions.require_handler_image(endpoint)
        cautions.require_named_image(declared, Container.of(endpoint))
        cautions.require_same_region(handler.manifest.hardware, endpoint)
        cautions.require_all_secrets(rollout, current)

    code = Code(hub, handler, snapshot)
    audience = endpoint.type if endpoint else declared.access
    release, warnings = release_of(handler, snapshot, current), list[str]()
    if declared.server == "vllm":
        release, warnings = for_vllm(code, declared, release, current, staged)
    release = with_container(code, declared, audience, release, current)
    change = Change(rollout, endpoint, release, handler.manifest.hardware, declared.access)
    require_no_exposure(hub, handler, audience, change.wanted)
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
    _carry_out(change, price, warnings, options, ask=change.sends_settings or change.state == PAUSED)


def promote(handler: Handler, options: Options, stage: str, *, server: Server | None = None) -> None:
    """Deploy the commit that runs at another stage. The hardware and variables are still the handler's own stage's."""
    if stage == handler.stage:
        raise UsageError(f"--stage and --from-stage are both {stage}.", "Leave out --stage, or name another.")
    origin = handler.at_stage(stage)
    endpoint = find_endpoint(origin, options.namespace)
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
    deploy(handler, options, repo=repo, revision=revision, server=server, staged=running)


def rollback(handler: Handler, options: Options) -> None:
    hub = connect()
    endpoint = find_endpoint(handler, options.namespace, options.endpoint, hub)
    cautions.require_handler_image(endpoint)
    rollout = Rollout(hub, endpoint.namespace, endpoint.name, {}, options.timeout)
    current = Settings.of(endpoint)

    releases = ways_back(current)
    deployed = deployed_release(current)
    if endpoint.status == UPDATING and deployed.passed:
        releases = [deployed]  # It is on its way back already, and the command that sent it there was cut short.
    if not releases:
        raise Failure(
            f"{rollout.label} has no previous revision on record.",
            f"Choose a commit from the history of {current.source[0]}, "
            f"and run `handlerkit deploy {handler.arguments} --revision COMMIT`.",
            kind="no-way-back",
        )
    previous, *alternatives = releases
    target = hub.snapshot(*previous.source)
    if target is None:
        raise Failure(f"The previous revision is in {previous.source[0]}, which this token cannot see.", "Use another.")

    change = Change(rollout, endpoint, previous, handler.manifest.hardware, alternatives=alternatives, going_back=True)
    review = review_stack(hub, handler, target, change.wanted)
    warnings = [*cautions.rollback_warnings(hub, current, change, target), *map(str, review.faults), *review.warnings]
    warnings += exposure_warnings(hub, handler, endpoint.type, change.wanted)
    price = quote(hub, endpoint.namespace, change.wanted, endpoint, handler.manifest)
    if price.fault:
        warnings.append(str(price.fault))
    # A rollback is urgent, so it asks only if it would start or change the bill.
    starts_bill = change.state in (ASLEEP, PAUSED, "failed")
    changes_bill = any(release.hardware != current.hardware for release in releases)
    _carry_out(change, price, warnings, options, ask=starts_bill or changes_bill)


def _carry_out(change: Change, price: Quote, warnings: list[str], options: Options, *, ask: bool) -> None:
    change.show(price.rows)
    for warning in [*warnings, *price.warnings]:
        output.note(f"warning: {warning}")
    if options.dry_run:
        output.note("Dry run: nothing was changed.")
        return
    if ask and not options.yes:
        change.confirm()
    url = change.make()
    output.note(f"{change.rollout.label} serves {change.wanted.label}")
    output.result(url)
