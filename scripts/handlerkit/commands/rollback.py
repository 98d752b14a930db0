"""Return a handler's endpoint to the revision, server, hardware and variables that it had before its last deploy."""

import argparse

from ..deploy import cautions
from ..deploy.change import Change
from ..deploy.cost import quote
from ..deploy.record import deployed_release, ways_back
from ..deploy.rollout import ASLEEP, PAUSED, UPDATING
from ..deploy.stack import review_stack
from ..deploy.target import add_change_arguments, find_target
from ..errors import Failure


def configure(parser: argparse.ArgumentParser) -> None:
    add_change_arguments(parser)


def run(args: argparse.Namespace) -> int:
    target = find_target(args)
    hub, handler, endpoint, current = target.hub, target.handler, target.endpoint, target.settings
    cautions.require_handler_image(endpoint)
    rollout = target.rollout(args.timeout)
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
    snapshot = hub.snapshot(*previous.source)
    if snapshot is None:
        raise Failure(f"The previous revision is in {previous.source[0]}, which this token cannot see.", "Use another.")

    change = Change(rollout, endpoint, previous, handler.manifest.hardware, alternatives=alternatives, going_back=True)
    review = review_stack(hub, handler, snapshot, change.wanted)
    warnings = [*cautions.rollback_warnings(hub, current, change, snapshot), *map(str, review.faults), *review.warnings]
    warnings += cautions.exposure_warnings(hub, handler, endpoint.type, change.wanted)
    price = quote(hub, endpoint.namespace, change.wanted, endpoint, handler.manifest)
    if price.fault:
        warnings.append(str(price.fault))
    # A rollback is urgent, so it asks only if it would start or change the bill.
    starts_bill = change.state in (ASLEEP, PAUSED, "failed")
    changes_bill = any(release.hardware != current.hardware for release in releases)
    change.carry_out(price, warnings, dry_run=args.dry_run, ask=(starts_bill or changes_bill) and not args.yes)
    return 0
