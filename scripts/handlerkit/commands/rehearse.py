"""Start a bundle as its endpoint would, on the container's Python and packages, and send it every example."""

import argparse
from pathlib import Path
from typing import Any, get_args

from .. import output
from ..checks.model.own_repo import find_repo
from ..checks.packages.server_lock import server_recipe
from ..common.manifest import Server
from ..container.facts import is_returned_error
from ..errors import Failure, UsageError
from ..hub import Hub
from ..hub.receipt import download_repo
from ..local.rehearsal.diagnosis import Broke
from ..local.rehearsal.session import Rehearsal, ServedRehearsal
from ..local.staging import interrupt_on_signals
from ..workspace import Handler, own_server, select_handlers
from ..workspace.expected import Example, examples_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="handlers, or their folders (default: all)")
    parser.add_argument("--demo", action="store_true", help="load the manifest's small stand-in model")
    parser.add_argument("--repo", metavar="ID", help="the Hub repo whose files stand beside it (default: its repo)")
    parser.add_argument("--server", choices=get_args(Server), help="overrule the manifest's deploy.server")


def run(args: argparse.Namespace) -> int:
    handlers = select_handlers(args.names)
    if args.repo and len(handlers) != 1:
        raise UsageError("--repo belongs to one handler.", "Name that one.")
    with interrupt_on_signals():
        passed = [_rehearse(handler, args) for handler in handlers]
    return 0 if all(passed) else 1


def _rehearse(handler: Handler, args: argparse.Namespace) -> bool:
    try:
        if not (args.names or args.server) and handler.manifest.deploy.server == "vllm":
            output.result(f"{handler.name}: skipped, since vLLM runs only in its own container")
            return True  # Or a workspace's CI could never pass.
        examples = examples_of(handler)
        with _start(handler, args) as rehearsal:
            answered = [_send(handler, rehearsal, example) for example in examples]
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


def _start(handler: Handler, args: argparse.Namespace) -> Rehearsal | ServedRehearsal:
    server = args.server or handler.manifest.deploy.server
    if server == "vllm":
        raise Failure(
            "vLLM runs only in its own container, so neither its start nor its replies can be tried here.",
            "Deploy it to a stage to try those. `--server handlerkit` rehearses the same weights and OpenAI routes.",
            kind="vllm",
        )
    repo_files = _repo_files(handler, args.repo, args.demo)
    if server == "platform":
        return Rehearsal(handler, demo=args.demo, repo_files=repo_files)
    trial_lock = None
    if own_server.is_chosen(handler):
        own_server.require_lock(handler)
    else:
        output.note(f"{handler.name} has no server.lock, so one is resolved for this rehearsal alone.")
        trial_lock = server_recipe(handler).resolve()
    return ServedRehearsal(handler, demo=args.demo, repo_files=repo_files, lock=trial_lock)


def _repo_files(handler: Handler, repo: str | None, demo: bool) -> dict[str, Path]:
    if not (repo or demo):
        repo = find_repo(handler)
    if not repo:
        return {}
    output.note(f"Downloading the files of {repo}")
    return download_repo(Hub(), repo)


def _send(handler: Handler, rehearsal: Rehearsal | ServedRehearsal, example: Example) -> bool:
    try:
        reply = rehearsal(example.body)
        _require_answer(reply)
        example.require(reply)
    except Failure as error:
        _show(handler, getattr(error, "place", "") or example.place, f"failed {example.place}", error)
        return False
    return True


def _require_answer(reply: Any) -> None:
    if is_returned_error(reply):
        raise Broke("", f"It returned an error, with status 200: {str(reply)[:300]}", "Correct what that names.")


def _show(handler: Handler, place: str, what: str, error: Failure) -> None:
    output.result(f"{handler.name}: {place or 'handler.py'}: {what}: {error.problem}")
    if error.fix:
        output.result(f"    fix: {error.fix}")
