"""Start a bundle as the platform would, on the container's Python and packages, and send it every example."""

import argparse
from pathlib import Path
from typing import Any

from .. import output
from ..checks.model.own_repo import find_repo
from ..container.request_rules import is_returned_error
from ..errors import Failure, UsageError
from ..hub import Hub
from ..hub.repo_files import download_repo
from ..local.rehearsal.diagnosis import Broke
from ..local.rehearsal.session import Rehearsal
from ..local.signals import interrupt_on_signals
from ..workspace import Handler, select_handlers
from ..workspace.request_file import read_requests


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="handlers, or their folders (default: all)")
    parser.add_argument("--demo", action="store_true", help="load the manifest's small stand-in model")
    parser.add_argument("--repo", metavar="ID", help="the Hub repo whose files stand beside it (default: its repo)")


def run(args: argparse.Namespace) -> int:
    handlers = select_handlers(args.names)
    if args.repo and len(handlers) != 1:
        raise UsageError("--repo belongs to one handler.", "Name that one.")
    with interrupt_on_signals():
        passed = [_rehearse(handler, args.repo, args.demo) for handler in handlers]
    return 0 if all(passed) else 1


def _rehearse(handler: Handler, repo: str | None, demo: bool) -> bool:
    try:
        with Rehearsal(handler, demo=demo, repo_files=_repo_files(handler, repo, demo)) as rehearsal:
            answered = _send_examples(handler, rehearsal)
            report = rehearsal.report()
    except Broke as error:
        _show(handler, error.place, "did not start", error)
        return False
    except (Failure, ValueError) as error:
        output.result(f"{handler.name}: not rehearsed: {error}")
        return False
    if not answered:
        output.note(f"{handler.name} has no examples/*.json, so no request was sent.")
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    output.note(f"The server ran on {versions}.")
    verdict = "ok" if all(answered) else "failed"
    output.result(
        f"{handler.name}: {verdict} (ready in {report.seconds_to_ready:.1f} s, "
        f"{sum(answered)} of {len(answered)} examples answered, peak memory {report.peak_bytes / 1e9:.2f} GB)"
    )
    return all(answered)


def _repo_files(handler: Handler, repo: str | None, demo: bool) -> dict[str, Path]:
    if not (repo or demo):
        repo = find_repo(handler)
    if not repo:
        return {}
    output.note(f"Downloading the files of {repo}")
    return download_repo(Hub(), repo)


def _send_examples(handler: Handler, rehearsal: Rehearsal) -> list[bool]:
    answered = []
    for path in handler.examples:
        for line in read_requests(path):
            example = f"examples/{path.name}:{line.number}"
            try:
                _require_answer(rehearsal(line.body))
            except Broke as error:
                _show(handler, error.place or example, f"failed {example}", error)
                answered.append(False)
            else:
                answered.append(True)
    return answered


def _require_answer(reply: Any) -> None:
    if is_returned_error(reply):
        raise Broke("", f"It returned an error, with status 200: {str(reply)[:300]}", "Correct what that names.")


def _show(handler: Handler, place: str, what: str, error: Broke) -> None:
    output.result(f"{handler.name}: {place or 'handler.py'}: {what}: {error.problem}")
    if error.fix:
        output.result(f"    fix: {error.fix}")
