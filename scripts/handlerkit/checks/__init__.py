"""What would fail on the endpoint, found before the push. A check is a function that yields findings."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from .. import output
from ..common.manifest import FILENAME, Manifest
from ..errors import Failure
from ..workspace import Handler
from ..workspace.bundle import build_bundle
from .code.entry import check_entry, check_syntax
from .code.imports import check_imports
from .code.libraries import check_libraries
from .code.paths import check_habits, check_paths
from .contents import check_examples, check_file_names
from .endpoint import check_endpoint
from .finding import LABELS, Finding
from .model.architecture import check_own_model
from .model.needs import check_card
from .model.stack import check_stack
from .packages.requirements import check_lock, check_requirements
from .packages.server_lock import check_server_lock
from .subject import Subject
from .tokens import find_tokens, redact

__all__ = ["Finding", "check_handler", "describe", "require_no_tokens", "require_passing"]

CHECKS = [
    check_syntax,
    check_entry,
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
_NEED_THE_MANIFEST = (check_imports, check_libraries, check_server_lock, check_own_model)


def check_handler(
    handler: Handler, *, repo: str | None = None, offline: bool = False, demo: bool = False
) -> list[Finding]:
    """All findings, errors first. `repo` is the Hub repo whose files will stand beside the bundle's."""
    findings = {
        replace(each, problem=redact(each.problem), fix=redact(each.fix)): None
        for each in _findings(handler, repo, offline, demo)
    }
    return sorted(findings, key=lambda each: list(LABELS).index(each.severity))


def require_passing(handlers: Iterable[Handler], repos: Mapping[str, str] | None = None, offline: bool = False) -> None:
    """Print the findings to the log, and fail if any is an error. `repos` maps a handler's name to its repo."""
    repos = repos or {}
    _require_clean({each: check_handler(each, repo=repos.get(each.name), offline=offline) for each in handlers})


def require_no_tokens(handlers: Iterable[Handler]) -> None:
    """The one check that cannot be skipped. It needs no network."""
    _require_clean({each: list(find_tokens(build_bundle(each))) for each in handlers})


def describe(handler: Handler, finding: Finding) -> str:
    text = f"{handler.name}: {finding.place}: {LABELS[finding.severity]}: {finding.problem} [{finding.code}]"
    if finding.fix:
        text += f"\n    fix: {finding.fix}"
    return text


def _findings(handler: Handler, repo: str | None, offline: bool, demo: bool) -> Iterator[Finding]:
    try:
        manifest, checks = handler.manifest, CHECKS
    except ValueError as error:
        # Its packages are now unknown, and each import of one would be a false alarm.
        manifest, checks = Manifest(), [each for each in CHECKS if each not in _NEED_THE_MANIFEST]
        finding = Finding.of("error", "manifest", FILENAME, error)
        problem = finding.problem.replace(str(handler.folder / FILENAME), FILENAME)
        yield replace(finding, problem=problem.removeprefix(f"{FILENAME}: "))
    try:
        bundle = build_bundle(handler)
    except Failure as error:
        yield Finding.of("error", "bundle", ".", error)
        return
    yield from find_tokens(bundle)
    subject = Subject(bundle, manifest, offline=offline, demo=demo, repo=repo)
    for check in checks:
        yield from check(subject)


def _require_clean(results: Mapping[Handler, list[Finding]]) -> None:
    for handler, findings in results.items():
        for finding in findings:
            if finding.severity != "info":
                output.note(describe(handler, finding))
    failed = [handler.name for handler, found in results.items() if any(each.severity == "error" for each in found)]
    if failed:
        raise Failure(f"The checks failed for {', '.join(failed)}.", "Correct the errors above.", kind="checks")
