"""What the platform rents to a namespace, and at which price."""

from huggingface_hub import InferenceEndpoint, InferenceEndpointHardware

from ..errors import Failure
from .client import Hub
from .retry import once

Offer = InferenceEndpointHardware
Offers = dict[tuple[str, str], Offer]  # By instance type and size.
UNBILLED = ("paused", "scaledToZero", "failed")


def read_offers(hub: Hub, namespace: str) -> Offers:
    """One try, since every caller can do without."""
    try:
        offers = once(lambda: hub.api.list_inference_endpoints_hardware(namespace=namespace))
    except (Failure, OSError, ValueError, LookupError, TypeError) as error:  # The last three: an answer in a new form.
        raise Failure(f"The prices could not be read ({error}).", kind="no-prices") from error
    if not offers:
        raise Failure("The prices could not be read (the list is empty).", kind="no-prices")
    return {(offer.instance_type, offer.instance_size): offer for offer in offers}


def price_per_hour(hub: Hub, endpoint: InferenceEndpoint) -> float | None:
    """In dollars, for one replica. None if it is not known."""
    try:
        offers = read_offers(hub, endpoint.namespace)
    except Failure:
        return None
    compute = endpoint.raw["compute"]
    offer = offers.get((compute["instanceType"], compute["instanceSize"]))
    return offer.price_per_hour if offer else None


def replicas_of(endpoint: InferenceEndpoint) -> int:
    """How many are billed now: those that run, or are starting."""
    if endpoint.status in UNBILLED:
        return 0
    status, scaling = endpoint.raw["status"], endpoint.raw["compute"]["scaling"]
    reported = max(status.get("readyReplica") or 0, status.get("targetReplica") or 0)
    return int(reported or scaling["minReplica"] or 1)


def dollars(amount: float) -> str:
    """A small CPU's hour costs a fraction of a cent more than a round sum, which adds up over a month."""
    if amount < 1 and round(amount, 3) != round(amount, 2):
        return f"${amount:.3f}"
    return f"${amount:,.2f}"
