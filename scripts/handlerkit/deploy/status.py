"""What each endpoint runs and costs, and whether its folder, its repo and it are at the same commit."""

from dataclasses import dataclass, field

from huggingface_hub import InferenceEndpoint

from ..common.errors import Explained
from ..errors import Failure
from ..hub import Hub, receipt, repo_name
from ..hub.endpoints import endpoint_address, get_endpoint
from ..hub.prices import Offers, read_offers, replicas_of
from ..hub.snapshot import Snapshot, differing
from ..redact import redact
from ..workspace import Handler
from .exposure import exposure_warnings
from .release import unpushed_files
from .rollout import FAILED
from .settings import Settings
from .target import remember_secrets

NOT_DEPLOYED = "notDeployed"


@dataclass(kw_only=True)
class Status:
    """These names are the keys of `status --json`. None is unknown, or without meaning in this state."""

    handler: str
    stage: str | None
    endpoint: str
    state: str = NOT_DEPLOYED
    error: str | None = None
    url: str | None = None
    access: str | None = None
    server: str | None = None
    accelerator: str | None = None
    instance_type: str | None = None
    instance_size: str | None = None
    replicas: int = 0
    min_replicas: int | None = None
    max_replicas: int | None = None
    price_per_hour: float | None = None  # Of one replica.
    cost_per_hour: float | None = 0.0  # Of those that are billed now.
    repo: str | None = None
    repo_commit: str | None = None
    endpoint_repo: str | None = None
    endpoint_commit: str | None = None
    unpushed: list[str] | None = None  # The paths at which the folder differs from the repo's main.
    runs_main: bool | None = None  # That commit, or one with the same files, as a merged pull request's has.
    in_sync: bool = False
    warnings: list[str] = field(default_factory=list)


class Survey:
    """Each namespace's prices are read once, however many endpoints share them."""

    def __init__(self, hub: Hub, namespace: str | None) -> None:
        self._hub, self._namespace = hub, namespace
        self._offers: dict[str, Offers | Failure] = {}

    def status(self, handler: Handler, name: str | None = None) -> Status:
        namespace, name = endpoint_address(self._hub, handler, self._namespace, name)
        status = Status(handler=handler.name, stage=handler.stage, endpoint=f"{namespace}/{name}")
        endpoint = get_endpoint(self._hub, namespace, name)
        if endpoint is None:
            return status
        remember_secrets(handler, endpoint)
        _add_endpoint(status, endpoint)
        for warning in exposure_warnings(self._hub, handler, endpoint.type, Settings.of(endpoint)):
            status.warnings.append(redact(f"{status.endpoint}: {warning}"))
        self._add_price(status, endpoint)
        try:
            self._add_commits(status, handler, Settings.of(endpoint))
        except (Explained, OSError) as error:  # A broken folder must not hide the bill.
            status.warnings.append(redact(f"The commits of {handler.name} were not compared. {error}"))
        return status

    def _add_price(self, status: Status, endpoint: InferenceEndpoint) -> None:
        offers = self._offers_of(endpoint.namespace)
        offer = None
        if isinstance(offers, Failure):
            status.warnings.append(redact(str(offers)))
        else:
            settings = Settings.of(endpoint)
            offer = offers.get((settings.instance_type, settings.instance_size))
        if offer:
            status.price_per_hour = offer.price_per_hour
            status.cost_per_hour = round(offer.price_per_hour * status.replicas, 6)
        elif status.replicas:
            status.cost_per_hour = None

    def _offers_of(self, namespace: str) -> Offers | Failure:
        if namespace not in self._offers:
            try:
                self._offers[namespace] = read_offers(self._hub, namespace)
            except Failure as error:
                self._offers[namespace] = error
        return self._offers[namespace]

    def _add_commits(self, status: Status, handler: Handler, settings: Settings) -> None:
        repo, _ = settings.source
        if handler.manifest.repo:
            repo = self._hub.full_name(repo_name(handler, None, self._namespace))
        status.repo = repo
        main = self._hub.snapshot(repo)
        if main is None:
            raise Failure(f"The Hub has no {repo} that this token can see.")
        status.repo_commit = main.commit
        status.runs_main = self._runs(settings, main)
        unpushed = unpushed_files(self._hub, handler, main)
        status.unpushed = [path for path in unpushed if path != receipt.FILENAME]  # It only records the others.
        status.in_sync = status.runs_main and not status.unpushed

    def _runs(self, settings: Settings, main: Snapshot) -> bool:
        repo, revision = settings.source
        if repo.lower() != main.repo.lower() or not settings.pinned:
            return False  # A branch's name does not tell which commit the replicas started on.
        if revision == main.commit:
            return True
        running = self._hub.snapshot(main.repo, revision)
        return running is not None and not differing(running.files, main.files)


def _add_endpoint(status: Status, endpoint: InferenceEndpoint) -> None:
    settings = Settings.of(endpoint)
    status.state, status.url, status.access = endpoint.status, endpoint.url, endpoint.type
    status.server = settings.server
    status.accelerator = settings.accelerator
    status.instance_type, status.instance_size = settings.instance_type, settings.instance_size
    status.replicas = replicas_of(endpoint)
    status.min_replicas, status.max_replicas = settings.min_replica, settings.max_replica
    status.endpoint_repo, status.endpoint_commit = settings.repository, settings.revision
    message = endpoint.raw["status"].get("errorMessage")
    if message and endpoint.status in FAILED:
        status.error = redact(message)  # Here, since JSON is printed as it is.
