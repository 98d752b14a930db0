"""Which weights the endpoint would get, whether it could reach them, and whether they are pinned."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...common import env
from ...common.errors import Fault
from ...common.formats.bake_record import CHANGED_SINCE_BAKE
from ...common.loading import precision
from ...common.manifest import FILENAME, Adapter, Model
from ...common.source import MISSING_FILE, MODELS_LOCK, Source, SourceError, Unreachable, read_pins
from ...common.sources import Plan, plan_stack, require_whole_model, select_base
from ...workspace import PACKAGED_COMMON, shipped
from ...workspace.selection import how_to_name
from ..finding import Finding, Severity
from ..subject import Subject
from .needs import check_requested_bits
from .own_repo import OwnRepo

TOKEN_VARIABLES = {"HF_TOKEN", "HF_READ_TOKEN"}


def make_plan(
    subject: Subject, model: Model, environ: dict[str, str], own: OwnRepo
) -> tuple[Plan | None, list[Finding]]:
    """The plan, or as much of it as can be seen, and what stood in its way. `environ` has the settings' values."""
    common = subject.bundle.handler.common
    try:
        if model.auto_class == "custom":
            return None, [_custom_loader(_shipped_base(common, model, own.folder, environ))]
        return _shipped_plan(common, model, own.folder, environ), []
    except ValueError as error:
        kind_in_own_repo = getattr(error, "kind", None) if own.caused(error) else None
        if kind_in_own_repo == CHANGED_SINCE_BAKE and own.placeholders:
            problem = "The repo's adapter was not compared with the one in the baked model, as that needs its bytes."
            return None, [Finding("unchecked", "stack", str(own.folder), problem)]
        repo_was_read = subject.repo and not subject.offline
        if repo_was_read or kind_in_own_repo != MISSING_FILE:
            return None, [explain(subject, error)]
        findings = [_own_repo_not_checked(subject, error)]

    if model.auto_class == "custom":
        return None, findings
    try:
        return _shipped_plan(common, _without_own_repo(model, environ), own.folder, environ), findings
    except ValueError as error:
        if not own.caused(error):
            findings.append(explain(subject, error))
        return None, findings


def _shipped_plan(common: Path, model: Model, repo: Path, environ: dict[str, str]) -> Plan:
    """`model` is the manifest's, perhaps without some adapters or the tokenizer."""
    if _has_own_planner(common):
        names = [adapter.name for adapter in model.adapters]
        plan = shipped.ask(common, "plan_stack", model.name, repo, environ, names, model.tokenizer)
    else:
        plan = plan_stack(model, repo, environ)
    return replace(plan, quantization=env.read("QUANTIZATION", environ))


def _shipped_base(common: Path, model: Model, repo: Path, environ: dict[str, str]) -> Source:
    if _has_own_planner(common):
        return shipped.ask(common, "select_base", model.name, repo, environ)
    return select_base(model, repo, environ)


def _has_own_planner(common: Path) -> bool:
    return common.resolve() != PACKAGED_COMMON and (common / "sources.py").is_file()


def explain(subject: Subject, error: Exception) -> Finding:
    # Offline, only the cached part of a Hub repo is visible, so an error there proves nothing.
    if subject.offline and isinstance(error, SourceError) and not error.source.local:
        problem = "The model stack is on the Hub and was not checked, because of --offline."
        return Finding("unchecked", "stack", FILENAME, problem, "Run the check with the network.")
    no_verdict = getattr(error, "kind", None) in (Unreachable.kind, shipped.NO_ANSWER)
    return Finding.of("unchecked" if no_verdict else "error", "stack", FILENAME, error)


def check_access(
    subject: Subject, model: Model, plan: Plan | None, environ: dict[str, str], own: OwnRepo
) -> Iterator[Finding]:
    """Whether the endpoint would get the same weights: their repos, and the requested quantisation."""
    if plan and not subject.demo:
        yield from _check_reach(subject, plan, own)
    is_quantized = plan is not None and precision.is_saved_quantized(plan)
    if model.auto_class != "custom" and not is_quantized:
        yield from check_requested_bits(subject, model, env.read("QUANTIZATION", environ))


def _check_reach(subject: Subject, plan: Plan, own: OwnRepo) -> Iterator[Finding]:
    """This machine has reached every source, but with its own folders and its own token."""
    deploy = subject.manifest.deploy
    has_token = TOKEN_VARIABLES & {*deploy.secrets, *deploy.variables}
    sources = [plan.base, plan.tokenizer, *(adapter.source for adapter in plan.adapters)]
    one_for_each_repo = {source.location: source for source in sources}
    for place, source in one_for_each_repo.items():
        if source.local:
            if not own.holds(source):
                problem = "This folder is on this machine, and not in the handler's repo."
                yield Finding("warning", "access", place, problem, f"On the endpoint, set {source.fix} to a repo.")
        elif not has_token and not source.offline and _needs_token(source):
            problem = "The repo is gated or private, and deploy.secrets gives the endpoint no token."
            yield Finding("warning", "access", place, problem, "Add HF_READ_TOKEN to deploy.secrets.")


def _own_repo_not_checked(subject: Subject, error: ValueError) -> Finding:
    reason = "of --offline" if subject.offline else "it does not exist yet or cannot be read"
    problem = f"The part of the stack in the handler's own repo was not checked, because {reason}."
    fix = f"Put it in the folder, and push with --weights. The folder alone gives: {error}"
    return Finding("unchecked", "stack", FILENAME, problem, fix)


def _without_own_repo(model: Model, environ: dict[str, str]) -> Model:
    def lies_elsewhere(adapter: Adapter) -> bool:
        return adapter.source != "." or bool(adapter.env and env.read(adapter.env, environ))

    tokenizer = None if model.tokenizer == "." else model.tokenizer
    return replace(model, adapters=list(filter(lies_elsewhere, model.adapters)), tokenizer=tokenizer)


def _needs_token(source: Source) -> bool:
    import httpx2
    from huggingface_hub import repo_info

    try:
        info = repo_info(source.location, repo_type=source.repo_type, revision=source.commit, token=source.token)
    except (OSError, httpx2.HTTPError):
        return False
    return bool(getattr(info, "gated", False) or info.private)


def _custom_loader(base: Source) -> Finding:
    require_whole_model(base)
    problem = "The weights are there, but the handler has its own loader, so their fit and memory are unknown."
    return Finding("unchecked", "stack", str(base), problem, "Load it once with `handlerkit run`.")


def check_pins(subject: Subject, own: OwnRepo) -> Iterator[Finding]:
    bundle, deploy = subject.bundle, subject.manifest.deploy
    if subject.demo or not shipped.loads_through_common(bundle.files):
        return
    try:
        pins = read_pins(own.folder)
    except Fault:
        return  # The plan reports it, if it has a source on the Hub.
    severity: Severity = "warning"
    fix = f"Run `handlerkit lock {bundle.handler.name}`, and commit {MODELS_LOCK}."
    if MODELS_LOCK in bundle.excluded:
        fix = f"bundle.exclude matches {MODELS_LOCK}. Narrow that pattern."
    if MODELS_LOCK in bundle.ignored:
        severity = "error"  # The author has the file, and so believes that the models are pinned.
        fix = f"Git ignores {MODELS_LOCK}. To ship it, {how_to_name(bundle.handler, MODELS_LOCK, 'include')}."

    environ = shipped.endpoint_environ(deploy.variables, deploy.secrets)
    if subject.offline:
        environ["HF_HUB_OFFLINE"] = "1"
    unpinned = shipped.survey(bundle, own.folder, environ).unpinned(pins)
    if unpinned:
        problem = f"Not pinned: {', '.join(unpinned)}. Each start loads the newest commit, even after a rollback."
        yield Finding(severity, "unpinned", MODELS_LOCK, problem, fix)
