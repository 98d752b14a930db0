"""Show each endpoint's state, hardware and price, and whether it runs what its folder and its repo hold."""

import argparse
from collections.abc import Iterator
from dataclasses import asdict

from .. import output
from ..common.errors import Explained
from ..deploy.plan import access_row
from ..deploy.release import some
from ..deploy.status import NOT_DEPLOYED, Status, Survey
from ..errors import UsageError
from ..hub.endpoints import add_endpoint_options, connect
from ..hub.prices import dollars
from ..workspace import Handler, select_handlers


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="a handler, or the path of its folder (default: all)")
    add_endpoint_options(parser)
    parser.add_argument("--json", action="store_true", help="print a list with one object for each endpoint")


def run(args: argparse.Namespace) -> int:
    handlers = _select(args)
    survey = Survey(connect(), args.namespace)
    statuses, code = [], 0
    for handler in handlers:
        try:
            for staged in _stages(handler, args):
                statuses.append(survey.status(staged, args.endpoint))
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
        yield "not on main", some(status.unpushed)
