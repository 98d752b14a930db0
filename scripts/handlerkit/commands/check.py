"""Find what would fail on the endpoint, without torch and without downloading weights."""

import argparse
import dataclasses
from collections import Counter

from .. import output
from ..checks import Finding, check_handler, describe
from ..checks.finding import LABELS
from ..checks.model.own_repo import find_repo
from ..common import env
from ..common.fields import BOOLEANS
from ..errors import UsageError
from ..workspace import select_handlers

FORMAT = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="handlers, or their folders (default: all)")
    parser.add_argument("--offline", action="store_true", help="skip what needs the network, and say so")
    parser.add_argument("--demo", action="store_true", help="check the stand-in's model stack")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument("--repo", metavar="ID", help="the Hub repo with the handler's own weights (default: its repo)")


def run(args: argparse.Namespace) -> int:
    handlers = select_handlers(args.names)
    if args.repo and len(handlers) != 1:
        raise UsageError("--repo belongs to one handler.", "Name that one.")
    offline = args.offline or BOOLEANS.get((env.read("HF_HUB_OFFLINE") or "").lower(), False)
    reports = []
    for handler in handlers:
        repo = args.repo
        if not (repo or offline or args.demo):
            repo = find_repo(handler)
        findings = check_handler(handler, repo=repo, offline=offline, demo=args.demo)
        passed = all(each.severity != "error" for each in findings)
        reports.append({"name": handler.name, "ok": passed, "findings": list(map(dataclasses.asdict, findings))})
        if not args.json:
            for finding in findings:
                output.result(describe(handler, finding))
            output.result(f"{handler.name}: {_verdict(findings)}")
    ok = all(report["ok"] for report in reports)
    if args.json:
        output.json_result({"format": FORMAT, "ok": ok, "offline": offline, "handlers": reports})
    elif offline:
        output.note("Offline: the Hub and the package index were not asked.")
    return 0 if ok else 1


def _verdict(findings: list[Finding]) -> str:
    counts = Counter(each.severity for each in findings if each.severity != "info")  # Errors come first.
    verdict = "failed" if counts["error"] else "ok"
    parts = []
    for severity, count in counts.items():
        plural = "s" if count > 1 and severity != "unchecked" else ""
        parts.append(f"{count} {LABELS[severity]}{plural}")
    if parts:
        verdict += f" ({', '.join(parts)})"
    return verdict
