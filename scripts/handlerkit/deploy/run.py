"""`deploy` and `rollback`: each chooses a release, says what is risky about it, and makes the same kind of change."""

from collections.abc import Iterator
from dataclasses import dataclass

from .. import output
from ..errors import Failure
from ..hub import Hub, repo_name
from ..hub.endpoints import connect, endpoint_address, find_endpoint
from ..hub.snapshot import Snapshot
from ..push.receipt import FILENAME as RECEIPT
from ..workspace import Handler
from .change import Change
from .record import previous_release
from .release import declares_hardware, model_differences, pushed_commit, read_secrets, release_of, some, unpushed_files
from .rollout import ASLEEP, PAUSED, Rollout
from .settings import Settings


@dataclass(frozen=True, kw_only=True)
class Options:
    namespace: str | None
    endpoint: str | None
    timeout: float
    yes: bool
    dry_run: bool


def deploy(handler: Handler, options: Options, *, repo: str | None = None, revision: str | None = None) -> None:
    name, secrets, hub = repo_name(handler, repo, options.namespace), read_secrets(handler), connect()
    rollout = Rollout(
        hub, *endpoint_address(hub, handler, options.namespace, options.endpoint), secrets, options.timeout
    )
    snapshot, endpoint = pushed_commit(hub, hub.full_name(name), revision), rollout.fetch()
    current = Settings.of(endpoint) if endpoint else None
    if current and current.repository.lower() != snapshot.repo.lower() and options.endpoint is None:
        raise Failure(
            f"The endpoint {rollout.label} serves {current.repository}, not {snapshot.repo}. "
            f"Choose another name with --endpoint, or replace it with --endpoint {rollout.name}."
        )
    if current and secrets and (others := sorted(current.secrets - secrets.keys())):
        raise Failure(
            f"{rollout.label} has secrets that this update would lose, since their values cannot be read: "
            f"{', '.join(others)}. Name them under `secrets` in endpoint.toml, or delete them in the dashboard."
        )
    change = Change(rollout, endpoint, release_of(handler, snapshot, current), handler.manifest.hardware)
    ask = change.sends_settings or change.state == PAUSED
    _carry_out(change, list(_deploy_warnings(handler, snapshot, change)), options, ask=ask)


def rollback(handler: Handler, options: Options) -> None:
    hub = connect()
    endpoint = find_endpoint(handler, options.namespace, options.endpoint, hub)
    rollout, current = Rollout(hub, endpoint.namespace, endpoint.name, {}, options.timeout), Settings.of(endpoint)
    if not (previous := previous_release(current)):
        raise Failure(
            f"{rollout.label} has no previous revision on record. Choose a commit from the history of "
            f"{current.repository}, and run `handlerkit deploy {handler.name} --revision COMMIT`."
        )
    if not (target := hub.snapshot(previous.repository, previous.revision)):
        raise Failure(f"The previous revision is in {previous.repository}, which this token cannot see. Use another.")
    change = Change(rollout, endpoint, previous, handler.manifest.hardware)
    # A rollback is urgent, so it asks only if it would start or change the bill.
    ask = change.state in (ASLEEP, PAUSED, "failed") or previous.hardware != current.hardware
    _carry_out(change, list(_rollback_warnings(hub, current, change.wanted, target)), options, ask=ask)


def _carry_out(change: Change, warnings: list[str], options: Options, *, ask: bool) -> None:
    change.show()
    for warning in warnings:
        output.note(f"warning: {change.rollout.hide(warning)}")
    if options.dry_run:
        output.note("Dry run: nothing was changed.")
        return
    if ask and not options.yes:
        change.confirm()
    url = change.make()
    output.note(f"{change.rollout.label} serves {change.wanted.label}")
    output.result(url)


def _deploy_warnings(handler: Handler, snapshot: Snapshot, change: Change) -> Iterator[str]:
    if unpushed := unpushed_files(change.rollout.hub, handler, snapshot):
        files = some([path for path in unpushed if path != RECEIPT] or unpushed)
        yield f"The folder differs from the commit in {files}. It is the commit that will run."
    if not (change.endpoint and change.current):
        return
    if not change.current.pinned:
        yield f"The endpoint follows {change.current.revision!r}, not a commit, so what runs now cannot be returned to."
    hardware, provider = handler.manifest.hardware, change.endpoint.raw.get("provider") or {}
    place = provider.get("vendor", hardware.vendor), provider.get("region", hardware.region)
    if declares_hardware(handler) and place != (hardware.vendor, hardware.region):
        yield f"The endpoint stays on {' '.join(place)}. Only a new one can go to {hardware.vendor} {hardware.region}."


def _rollback_warnings(hub: Hub, current: Settings, previous: Settings, target: Snapshot) -> Iterator[str]:
    try:
        running = hub.snapshot(current.repository, current.revision)
    except Failure:
        running = None  # Its commit may be gone from a rewritten history, which is no reason to stay on it.
    if running is None:
        yield f"{current.label} cannot be read, so its weights were not compared with the previous revision's."
    elif differences := list(model_differences(hub, running, target)):
        yield (
            f"The weights differ between the two commits, and go back with the code: {some(differences)}. "
            "To keep the newer weights, push the older code and deploy that."
        )
    if current.env.get("BASE_MODEL") != previous.env.get("BASE_MODEL"):
        yield "The weights differ: BASE_MODEL goes back to what it was."
    if not previous.pinned:
        yield f"The previous revision is the branch {previous.revision!r}, which may have moved since."
