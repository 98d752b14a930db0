"""What would fail on the endpoint, found before the push. A check is a function that yields findings."""

from collections.abc import Mapping
from dataclasses import replace

from .. import output
from ..common.manifest import FILENAME, Manifest
from ..errors import Failure
from ..redact import redact
from ..workspace import Handler
from ..workspace.bundle import Bundle, build_bundle
from .code.calls import check_habits, check_paths
from .code.entry import check_entry, check_live, check_syntax
from .code.imports import check_imports
from .code.libraries import check_libraries
from .contents import check_examples, check_file_names
from .endpoint import check_endpoint
from .finding import LABELS, Finding
from .model.architecture import check_own_model
from .model.needs import check_card
from .model.stack import check_stack
from .packages.requirements import check_requirements
from .packages.server_lock import check_lock, check_server_lock
from .subject import Subject
from .tokens import find_tokens

__all__ = ["Finding", "check_bundle", "check_handler", "describe", "require_passing"]

CHECKS = [
    check_syntax,
    check_entry,
    check_live,
    check_imports,
    check_libraries,
    check_paths,
    check_file_names,
    check_habits,
    check_examples,
    check_endpoint,
    check_requirements,
    check_lock,
    check_server_lock,
    check_card,
    check_own_model,
    check_stack,
]
_NEED_THE_MANIFEST = (check_live, check_imports, check_libraries, check_server_lock, check_own_model)


def check_handler(
    handler: Handler, *, repo: str | None = None, offline: bool = False, demo: bool = False
) -> list[Finding]:
    """All findings, errors first. `repo` is the Hub repo whose files will stand beside the bundle's."""
    try:
        bundle = build_bundle(handler)
    except Failure as error:
        return _for_printing([*_manifest_faults(handler), Finding.of("error", "bundle", ".", error)])
    return check_bundle(bundle, repo=repo, offline=offline, demo=demo)


def check_bundle(bundle: Bundle, *, repo: str | None, offline: bool, demo: bool = False) -> list[Finding]:
    findings = _manifest_faults(bundle.handler)
    if findings:  # Its packages are unknown, and each import of one would be a false alarm.
        manifest, checks = Manifest(), [each for each in CHECKS if each not in _NEED_THE_MANIFEST]
    else:
        manifest, checks = bundle.handler.manifest, CHECKS
    findings += find_tokens(bundle)
    subject = Subject(bundle, manifest, offline=offline, demo=demo, repo=repo)
    for check in checks:
        findings += check(subject)
    return _for_printing(findings)


def require_passing(results: Mapping[Handler, list[Finding]]) -> None:
    """Print the findings to the log, and fail if any is an error."""
    for handler, findings in results.items():
        for finding in findings:
            if finding.severity != "info":
                output.note(describe(handler, finding))
    failed = [handler.name for handler, found in results.items() if any(each.severity == "error" for each in found)]
    if failed:
        raise Failure(f"The checks failed for {', '.join(failed)}.", "Correct the errors above.", kind="checks")


def describe(handler: Handler, finding: Finding) -> str:
    text = f"{handler.name}: {finding.place}: {LABELS[finding.severity]}: {finding.problem} [{finding.code}]"
    if finding.fix:
        text += f"\n    fix: {finding.fix}"
    return text


def _manifest_faults(handler: Handler) -> list[Finding]:
    try:
        _ = handler.manifest
    except ValueError as error:
        finding = Finding.of("error", "manifest", FILENAME, error)
        problem = finding.problem.replace(str(handler.folder / FILENAME), FILENAME)
        return [replace(finding, problem=problem.removeprefix(f"{FILENAME}: "))]
    return []


def _for_printing(findings: list[Finding]) -> list[Finding]:
    """Each once, errors first, with secrets hidden."""
    redacted = [replace(each, problem=redact(each.problem), fix=redact(each.fix)) for each in findings]
    return sorted(dict.fromkeys(redacted), key=lambda each: list(LABELS).index(each.severity))
