"""Stopping an endpoint's bill and starting it again. None of this touches the repo."""

from .. import output
from ..errors import Failure
from ..hub.endpoints import NEEDS_PERMISSION
from ..hub.prices import dollars, price_per_hour
from ..hub.retry import Refused, retry
from .consent import require_consent
from .exposure import require_no_exposure
from .logs import explain_failure
from .rollout import FAILED, PAUSED, NotWorking
from .target import Target


def pause(target: Target) -> None:
    if target.endpoint.status != PAUSED:
        target.rollout().pause()
    output.note(f"{target.label} is paused, and not billed. `handlerkit resume {target.arguments}` starts it again.")


def resume(target: Target, *, yes: bool, timeout: float) -> str:
    """Returns its URL once it runs. One that does not start is paused again."""
    endpoint = target.endpoint
    if endpoint.status in FAILED:
        raise Failure(
            f"{target.label} is not paused: its state is {endpoint.status}.",
            f"Read `handlerkit logs {target.arguments}`, then deploy or roll back.",
            kind="not-paused",
        )
    if endpoint.status != PAUSED:
        output.note(f"{target.label} is not paused: its state is {endpoint.status}.")
        return endpoint.url or ""
    require_no_exposure(target.hub, target.handler, endpoint.type, target.settings)
    if not yes:
        require_consent(_bill(target))
    rollout = target.rollout(timeout)
    rollout.resume()
    try:
        started = rollout.wait(stale=PAUSED)
    except NotWorking as error:
        output.note(f"error: {error}")
        explain_failure(target.hub, endpoint.namespace, endpoint.name, ())
        rollout.pause()
        raise Failure(f"{target.label} is paused again, so that it is not billed.", kind="undone") from None
    except KeyboardInterrupt:
        output.note(f"{target.label} carries on, and is billed until it is paused.")
        raise
    output.note(f"{target.label} serves {target.settings.label}")
    return started.url or ""


def delete(target: Target, *, yes: bool) -> None:
    endpoint = target.endpoint
    if not yes:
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


def _bill(target: Target) -> str:
    settings = target.settings
    hardware = f"{settings.max_replica} x {settings.instance_type} {settings.instance_size}"
    price = price_per_hour(target.hub, target.endpoint)
    if price is not None:
        hardware += f", at {dollars(price)} an hour each"
    return f"Resuming {target.label} bills {target.endpoint.namespace} for up to {hardware}."
