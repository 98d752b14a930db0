"""`deploy` and `rollback`: each chooses a release, says what is risky about it, and makes the same kind of change."""

from dataclasses import dataclass

from .. import output
from ..errors import Failure
from ..hub import repo_name
from ..hub.endpoints import connect, endpoint_address, find_endpoint
from ..workspace import Handler
from . import cautions
from .change import Change
from .record import deployed_release, ways_back
from .release import pushed_commit, read_secrets, release_of
from .rollout import ASLEEP, PAUSED, UPDATING, Rollout
from .settings import Settings
from .stack import review_stack


@dataclass(frozen=True, kw_only=True)
class Options:
    namespace: str | None
    endpoint: str | None
    timeout: float
    yes: bool
    dry_run: bool


def deploy(handler: Handler, options: Options, *, repo: str | None = None, revision: str | None = None) -> None:
    repo = repo_name(handler, repo, options.namespace)
    secrets = read_secrets(handler)
    hub = connect()
    namespace, name = endpoint_address(hub, handler, options.namespace, options.endpoint)
    rollout = Rollout(hub, namespace, name, secrets, options.timeout)
    snapshot = pushed_commit(hub, hub.full_name(repo), revision)

    endpoint, current = rollout.fetch(), None
    if endpoint is None:
        cautions.require_short_name(name)
    else:
        current = Settings.of(endpoint)
        if options.endpoint is None:
            cautions.require_same_repo(rollout, current, snapshot.repo)
        cautions.require_handler_image(endpoint)
        cautions.require_all_secrets(rollout, current)

    release = release_of(handler, snapshot, current)
    change = Change(rollout, endpoint, release, handler.manifest.hardware, handler.manifest.deploy.access)
    review = review_stack(hub, handler, snapshot, change.wanted)
    if review.faults:
        raise review.faults[0]
    warnings = [*cautions.deploy_warnings(handler, snapshot, change), *review.warnings]
    _carry_out(change, warnings, options, ask=change.sends_settings or change.state == PAUSED)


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
            f"Choose a commit from the history of {current.repository}, "
            f"and run `handlerkit deploy {handler.arguments} --revision COMMIT`.",
            kind="no-way-back",
        )
    previous, *alternatives = releases
    target = hub.snapshot(previous.repository, previous.revision)
    if target is None:
        raise Failure(
            f"The previous revision is in {previous.repository}, which this token cannot see.", "Use another."
        )

    change = Change(rollout, endpoint, previous, handler.manifest.hardware, alternatives=alternatives)
    review = review_stack(hub, handler, target, change.wanted)
    warnings = [*cautions.rollback_warnings(hub, current, change, target), *map(str, review.faults), *review.warnings]
    # A rollback is urgent, so it asks only if it would start or change the bill.
    starts_bill = change.state in (ASLEEP, PAUSED, "failed")
    changes_bill = any(release.hardware != current.hardware for release in releases)
    _carry_out(change, warnings, options, ask=starts_bill or changes_bill)


def _carry_out(change: Change, warnings: list[str], options: Options, *, ask: bool) -> None:
    change.show()
    for warning in warnings:
        output.note(f"warning: {warning}")
    if options.dry_run:
        output.note("Dry run: nothing was changed.")
        return
    if ask and not options.yes:
        change.confirm()
    url = change.make()
    output.note(f"{change.rollout.label} serves {change.wanted.label}")
    output.result(url)
