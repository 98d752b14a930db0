"""Show each endpoint's state, hardware and price, and whether it runs what its folder and its repo hold."""

import argparse
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cache

from .. import output
from ..common.errors import Explained
from ..deploy.cautions import exposure_warnings
from ..deploy.commit import unpushed_files
from ..deploy.rollout import FAILED
from ..deploy.settings import Settings, access_row
from ..deploy.target import remember_secrets
from ..errors import Failure, UsageError
from ..hub import Hub, receipt, repo_name
from ..hub.endpoints import add_endpoint_options, connect, endpoint_address, get_endpoint
from ..hub.prices import Offers, dollars, read_offers, replicas_of
from ..hub.snapshot import Snapshot, differing
from ..redact import redact
from ..workspace import Handler, select_handlers
from ..workspace.bundle import listed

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


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="a handler, or the path of its folder (default: all)")
    add_endpoint_options(parser)
    parser.add_argument("--json", action="store_true", help="print a list with one object for each endpoint")


def run(args: argparse.Namespace) -> int:
    handlers = _select(args)
    hub = connect()
    statuses, code = [], 0
    for handler in handlers:
        try:
            for staged in _stages(handler, args):
                statuses.append(_read_status(hub, staged, args))
        except Explained as error:  # The other endpoints are billed all the same.
            output.note(f"error: {handler.name}: {error}")
            code = 1
    if args.json:
        output.json_result([asdict(status) for status in statuses])
    else:
        _show(statuses, complete=code == 0)
    return code


def _select(args: argparse.Namespace) -> list[Handler]:
    handlers = select_handlers(args.names)
    if not handlers:
        output.note("There are no handlers yet. Add one with `handlerkit new NAME`.")
    if args.stage is not None:
        staged = [handler for handler in handlers if args.stage in handler.manifest.stages]
        if staged and not args.names:
            handlers = staged
        handlers = [handler.at_stage(args.stage) for handler in handlers]
    if args.endpoint is not None and len(handlers) > 1:
        raise UsageError(f"--endpoint takes one handler, but {len(handlers)} are selected.", "Name one.")
    return handlers


def _stages(handler: Handler, args: argparse.Namespace) -> list[Handler]:
    if args.stage is not None or args.endpoint is not None:
        return [handler]
    return [handler, *map(handler.at_stage, handler.manifest.stages)]


def _read_status(hub: Hub, handler: Handler, args: argparse.Namespace) -> Status:
    namespace, name = endpoint_address(hub, handler, args.namespace, args.endpoint)
    status = Status(handler=handler.name, stage=handler.stage, endpoint=f"{namespace}/{name}")
    endpoint = get_endpoint(hub, namespace, name)
    if endpoint is None:
        return status
    remember_secrets(handler, endpoint)
    settings = Settings.of(endpoint)
    status.state, status.url, status.access = endpoint.status, endpoint.url, endpoint.type
    status.server = settings.server
    status.accelerator = settings.accelerator
    status.instance_type, status.instance_size = settings.instance
    status.replicas = replicas_of(endpoint)
    status.min_replicas, status.max_replicas = settings.min_replica, settings.max_replica
    status.endpoint_repo, status.endpoint_commit = settings.repository, settings.revision
    message = endpoint.raw["status"].get("errorMessage")
    if message and endpoint.status in FAILED:
        status.error = redact(message)  # Here, since JSON is printed as it is.
    for warning in exposure_warnings(hub, handler, endpoint.type, settings):
        status.warnings.append(redact(f"{status.endpoint}: {warning}"))

    offers, warnings = _offers(hub, endpoint.namespace)
    status.warnings += warnings
    if settings.instance in offers:
        status.price_per_hour = offers[settings.instance].price_per_hour
        status.cost_per_hour = round(status.price_per_hour * status.replicas, 6)
    elif status.replicas:
        status.cost_per_hour = None
    try:
        _compare_commits(status, hub, handler, settings, args.namespace)
    except (Explained, OSError) as error:  # A broken folder must not hide the bill.
        status.warnings.append(redact(f"The commits of {handler.name} were not compared. {error}"))
    return status


@cache
def _offers(hub: Hub, namespace: str) -> tuple[Offers, list[str]]:
    """The prices, or the reason why there are none."""
    try:
        return read_offers(hub, namespace), []
    except Failure as error:
        return {}, [redact(str(error))]


def _compare_commits(status: Status, hub: Hub, handler: Handler, settings: Settings, namespace: str | None) -> None:
    repo, _ = settings.source
    if handler.manifest.repo:
        repo = hub.full_name(repo_name(handler, None, namespace))
    status.repo = repo
    main = hub.snapshot(status.repo)
    if main is None:
        raise Failure(f"The Hub has no {status.repo} that this token can see.")
    status.repo_commit = main.commit
    status.runs_main = _runs(hub, settings, main)
    unpushed = unpushed_files(hub, handler, main)
    status.unpushed = [path for path in unpushed if path != receipt.FILENAME]  # It only records the others.
    status.in_sync = status.runs_main and not status.unpushed


def _runs(hub: Hub, settings: Settings, main: Snapshot) -> bool:
    repo, revision = settings.source
    if repo.lower() != main.repo.lower() or not settings.pinned:
        return False  # A branch's name does not tell which commit the replicas started on.
    if revision == main.commit:
        return True
    running = hub.snapshot(main.repo, revision)
    return running is not None and not differing(running.files, main.files)


def _show(statuses: list[Status], *, complete: bool) -> None:
    for status in statuses:
        owner = f"{status.handler}, stage {status.stage}" if status.stage else status.handler
        if status.state == NOT_DEPLOYED:
            output.result(f"{status.endpoint} ({owner}): not deployed")
            continue
        output.result(f"{status.endpoint} ({owner}): {status.state}")
        output.table([("", name, value) for name, value in _rows(status)])
    costs = [status.cost_per_hour for status in statuses if status.cost_per_hour is not None]
    if complete and len(costs) == len(statuses) > 1:
        output.result(f"Together: {dollars(sum(costs))} an hour now")
    for warning in dict.fromkeys(warning for status in statuses for warning in status.warnings):
        output.note(f"warning: {warning}")


def _rows(status: Status) -> Iterator[tuple[str, str]]:
    if status.error:
        yield "error", " ".join(status.error.split())
    yield "url", status.url or "none yet"
    yield access_row(status.access or "unknown")
    yield "server", status.server or "not one that handlerkit deploys"
    yield "hardware", f"{status.accelerator} {status.instance_type} {status.instance_size}"
    yield "replicas", f"{status.replicas} ({status.min_replicas} to {status.max_replicas})"
    if status.price_per_hour is None:
        yield "price", "unknown"
    else:
        yield "price", f"{dollars(status.cost_per_hour or 0)} an hour now ({dollars(status.price_per_hour)} a replica)"
    yield "runs", f"{status.endpoint_repo}@{(status.endpoint_commit or '')[:12]}"
    yield from _commit_rows(status)


def _commit_rows(status: Status) -> Iterator[tuple[str, str]]:
    if status.in_sync:
        yield "in sync", "yes: the folder, the repo's main and the endpoint hold the same files"
    elif status.runs_main is False:
        yield "in sync", f"no: it does not run main, which is {status.repo}@{(status.repo_commit or '')[:12]}"
    elif status.unpushed:
        yield "in sync", "no: it runs main, but the folder differs"
    else:
        yield "in sync", "unknown"
    if status.unpushed:
        yield "not on main", listed(status.unpushed)
