"""Start a paused endpoint as it was, and wait until it runs. Billing starts again."""

import argparse

from .. import output
from ..deploy.cautions import require_no_exposure
from ..deploy.rollout import FAILED, PAUSED
from ..deploy.target import Target, add_start_options, add_target_arguments, find_target, require_consent
from ..deploy.trial import NotWorking
from ..errors import Failure
from ..hub.prices import dollars, price_per_hour


def configure(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    add_start_options(parser)


def run(args: argparse.Namespace) -> int:
    target = find_target(args)
    endpoint = target.endpoint
    if endpoint.status in FAILED:
        raise Failure(
            f"{target.label} is not paused: its state is {endpoint.status}.",
            f"Read `handlerkit logs {target.arguments}`, then deploy or roll back.",
            kind="not-paused",
        )
    if endpoint.status != PAUSED:
        output.note(f"{target.label} is not paused: its state is {endpoint.status}.")
        output.result(endpoint.url or "")
        return 0
    require_no_exposure(target.hub, target.handler, endpoint.type, target.settings)
    if not args.yes:
        require_consent(_bill(target))
    rollout = target.rollout(args.timeout)
    rollout.resume()
    try:
        started = rollout.wait(stale=PAUSED)
    except NotWorking as error:
        rollout.explain(error)
        rollout.pause()
        raise Failure(f"{target.label} is paused again, so that it is not billed.", kind="undone") from None
    except KeyboardInterrupt:
        output.note(f"{target.label} carries on, and is billed until it is paused.")
        raise
    output.note(f"{target.label} serves {target.settings.label}")
    output.result(started.url or "")
    return 0


def _bill(target: Target) -> str:
    settings = target.settings
    hardware = f"{settings.max_replica} x {settings.instance_type} {settings.instance_size}"
    price = price_per_hour(target.hub, target.endpoint)
    if price is not None:
        hardware += f", at {dollars(price)} an hour each"
    return f"Resuming {target.label} bills {target.endpoint.namespace} for up to {hardware}."
