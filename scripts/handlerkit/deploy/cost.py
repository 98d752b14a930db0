"""What a change will cost, and whether the namespace can rent its hardware at all."""

from dataclasses import dataclass, field

from huggingface_hub import InferenceEndpoint

from ..checks.model.memory import count_weights, float_bits
from ..checks.model.own_repo import quiet_hub
from ..common.errors import Explained
from ..common.fields import nearest
from ..common.manifest import Manifest, Model
from ..container.instances import memory_needed
from ..errors import Failure
from ..hub import Hub
from ..hub.prices import Offer, Offers, dollars, read_offers, replicas_of
from ..workspace.trained import find_trained
from .settings import Settings

HOURS_A_MONTH = 730
QUANTIZED_BITS = {"8bit": 8, "4bit": 5, "auto": 5}  # Four bits, and their scales.


@dataclass
class Quote:
    rows: list[tuple[str, str]] = field(default_factory=list)  # For the plan.
    warnings: list[str] = field(default_factory=list)
    fault: Failure | None = None  # Why this hardware cannot be had.


def quote(hub: Hub, namespace: str, wanted: Settings, endpoint: InferenceEndpoint | None, manifest: Manifest) -> Quote:
    """It never raises, so that it cannot stand in a rollback's way. `endpoint` is None for one yet to be made."""
    try:
        offers = read_offers(hub, namespace)
    except Failure as error:
        return Quote([("price", "unknown")], [f"{error} The instance and the quota were not checked."])
    market = _Market(namespace, offers, endpoint, manifest.hardware.region)
    offer = offers.get(wanted.instance)
    fault = market.obstacle(wanted, offer)
    if fault:
        advice = market.advice(wanted, _model_needs(wanted, manifest))
        fault = Failure(fault.problem, f"{fault.fix} {advice}".strip(), kind=fault.kind)
    if offer is None:
        return Quote([("price", "unknown")], fault=fault)
    warnings = []
    room = market.room(offer)
    if not fault and room < wanted.max_replica:
        warnings.append(f"The quota of {namespace} has room for {room} of the {wanted.max_replica} replicas.")
    return Quote(_price_rows(offer.price_per_hour, wanted), warnings, fault)


def _price_rows(hour: float, wanted: Settings) -> list[tuple[str, str]]:
    def month(replicas: int) -> str:
        return f"{dollars(hour * replicas * HOURS_A_MONTH)} at {replicas} replica{'s' * (replicas != 1)}"

    span = month(wanted.max_replica)
    if wanted.min_replica != wanted.max_replica:
        span = f"{month(wanted.min_replica)}, up to {span}"
    return [("price an hour", f"{dollars(hour)} a replica"), ("price a month", span)]


@dataclass(frozen=True)
class _Market:
    namespace: str
    offers: Offers
    endpoint: InferenceEndpoint | None
    region: str

    def obstacle(self, wanted: Settings, offer: Offer | None) -> Failure | None:
        name = f"{wanted.instance_type} {wanted.instance_size}"
        if offer is None:
            return None if self._has(wanted) else self._unknown(wanted)
        if offer.accelerator != wanted.accelerator:
            problem = f"{name} is a {offer.accelerator.upper()} instance, but the accelerator is {wanted.accelerator}."
            return Failure(problem, f'To rent it, set accelerator = "{offer.accelerator}".', kind="wrong-accelerator")
        if not (self._has(wanted) or self._offered(offer)):
            return Failure(f"{name} is not on offer in {self.region} now.", kind="unavailable-instance")
        replicas = max(wanted.min_replica, 1)
        if self.room(offer) < replicas:
            return Failure(
                f"{self.namespace} has no quota for {replicas} x {name}: it uses {offer.used_accelerators} of "
                f"{offer.max_accelerators}, and a replica takes {offer.num_accelerators}.",
                "Pause another endpoint, or ask Hugging Face for more.",
                kind="no-quota",
            )
        return None

    def room(self, offer: Offer) -> int:
        """How many replicas the quota allows this endpoint. What it holds now is its own to use again."""
        free = max(offer.max_accelerators - offer.used_accelerators, 0)
        if self.endpoint:
            held = self.offers.get(Settings.of(self.endpoint).instance)
            if held and held.instance_type == offer.instance_type:
                free += held.num_accelerators * replicas_of(self.endpoint)
        return free // max(offer.num_accelerators, 1)

    def advice(self, wanted: Settings, needs: dict[str, float]) -> str:
        """`needs` has the gigabytes on each accelerator that suits the model, and is empty if they are unknown."""
        fits = "that fits the model" if needs else "on offer, since the model's size is unknown,"
        needs = needs or {wanted.accelerator: 0}
        choices = []
        for offer in self.offers.values():
            can_rent = self._offered(offer) and self.room(offer) >= max(wanted.min_replica, 1)
            if can_rent and offer.accelerator in needs and _memory_gb(offer) >= needs[offer.accelerator]:
                choices.append(offer)
        if not choices:
            return f"No instance that {self.namespace} can rent now fits the model."
        best = min(choices, key=lambda offer: offer.price_per_hour)
        return (
            f"The cheapest instance {fits} has {_memory_gb(best):g} GB, for {dollars(best.price_per_hour)} an hour: "
            f'accelerator = "{best.accelerator}", instance_type = "{best.instance_type}", '
            f'instance_size = "{best.instance_size}".'
        )

    def _has(self, wanted: Settings) -> bool:
        """An endpoint may stay on hardware that is no longer offered to new ones."""
        return self.endpoint is not None and Settings.of(self.endpoint).instance == wanted.instance

    def _offered(self, offer: Offer) -> bool:
        area = self.region.partition("-")[0]  # Offers are listed by `us` and `eu`.
        states = [offer.regions[area]] if area in offer.regions else offer.regions.values()
        return not offer.deprecated and any(state != "not_available" for state in states)

    def _unknown(self, wanted: Settings) -> Failure:
        sizes = [size for kind, size in self.offers if kind == wanted.instance_type]
        fix = f"Did you mean {nearest(wanted.instance_type, [kind for kind, _ in self.offers])}?"
        if sizes:
            fix = f"Its sizes are {', '.join(sizes)}."
        return Failure(
            f"There is no instance {wanted.instance_type} {wanted.instance_size}.", fix, kind="unknown-instance"
        )


def _memory_gb(offer: Offer) -> float:
    return offer.gpu_memory_gb or offer.memory_gb or 0


def _model_needs(wanted: Settings, manifest: Manifest) -> dict[str, float]:
    """From the weights' headers on the Hub, or else from the manifest's `memory_gb`."""
    try:
        stacks = [_weigh(model, wanted) for model in manifest.stacks or [Model()]]
    except (Explained, OSError):
        stacks = []
    weights = sum(count for count, _ in stacks)
    if weights:
        quantized = any(model.quantization in ("4bit", "8bit") for model in manifest.stacks)
        mean_bits = sum(count * bits for count, bits in stacks) / weights
        return memory_needed(weights, quantized=quantized, gpu_bits=mean_bits)
    if manifest.hardware.memory_gb:
        return {wanted.accelerator: manifest.hardware.memory_gb}
    return {}


def _weigh(model: Model, wanted: Settings) -> tuple[int, int]:
    """How many weights it has, and the bits in each on a GPU."""
    source = wanted.env.get(f"{model.prefix}BASE_MODEL") or model.base or f"{wanted.repository}@{wanted.revision}"
    with quiet_hub():
        trained = find_trained(source)
        whole_bits = float_bits(model, trained.config, on_gpu=True)
        return count_weights(trained.plan.base), QUANTIZED_BITS.get(model.quantization, whole_bits)
