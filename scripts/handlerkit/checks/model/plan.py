"""Which weights the endpoint would get, and whether it could reach them."""

from collections.abc import Iterator
from dataclasses import replace

from ...common import env
from ...common.manifest import FILENAME, Model
from ...common.source import Source, SourceError, Unreachable
from ...common.sources import Plan, plan_stack
from ..finding import Finding
from ..subject import Subject
from .own_repo import OwnRepo

TOKEN_VARIABLES = {"HF_TOKEN", "HF_READ_TOKEN"}


def make_plan(
    subject: Subject, model: Model, environ: dict[str, str], own: OwnRepo
) -> tuple[Plan | None, list[Finding]]:
    """The plan, or as much of it as can be seen, and what stood in its way."""
    try:
        if model.auto_class == "custom":
            return None, [_custom_loader(model, environ, own)]
        return plan_stack(model, own.folder, environ), []
    except ValueError as error:
        message, about_own = str(error), own.caused(error)
        if about_own and own.placeholders and "was baked into" in message:
            problem = "The repo's adapter was not compared with the one in the baked model, as that needs its bytes."
            return None, [Finding("unchecked", "stack", str(own.folder), problem)]
        if not about_own or (subject.repo and not subject.offline) or ") has no " not in message:
            return None, [explain(subject, error)]
    reason = "of --offline" if subject.offline else "it does not exist yet or cannot be read"
    problem = f"The part of the stack in the handler's own repo was not checked, because {reason}."
    fix = f"Upload it before you deploy. The folder alone gives: {message}"
    findings = [Finding("unchecked", "stack", FILENAME, problem, fix)]
    elsewhere = [each for each in model.adapters if each.source != "." or (each.env and env.read(each.env, environ))]
    rest = replace(model, adapters=elsewhere, tokenizer=None if model.tokenizer == "." else model.tokenizer)
    try:
        return plan_stack(rest, own.folder, environ), findings
    except ValueError as error:
        return None, findings if own.caused(error) else [*findings, explain(subject, error)]


def explain(subject: Subject, error: Exception) -> Finding:
    # Offline, a Hub repo is whatever part of it lies in the cache, which proves no fault.
    if subject.offline and isinstance(error, SourceError) and not error.source.local:
        problem = "The model stack is on the Hub and was not checked, because of --offline."
        return Finding("unchecked", "stack", FILENAME, problem, "Run the check with the network.")
    return Finding.from_message("unchecked" if isinstance(error, Unreachable) else "error", "stack", FILENAME, error)


def check_access(subject: Subject, plan: Plan, own: OwnRepo) -> Iterator[Finding]:
    """This machine has reached every source, but with its own folders and its own token."""
    if subject.demo:
        return
    deploy = subject.manifest.deploy
    has_token = TOKEN_VARIABLES & {*deploy.secrets, *deploy.variables}
    sources = [plan.base, plan.tokenizer, *(adapter.source for adapter in plan.adapters)]
    for source in {each.location: each for each in sources}.values():
        if source.local and not own.holds(source):
            problem = "This folder is on this machine, and not in the handler's repo."
            yield Finding(
                "warning", "access", source.location, problem, f"On the endpoint, set {source.fix} to a repo."
            )
        elif not (source.local or source.offline or has_token) and _needs_token(source):
            problem = "The repo is gated or private, and deploy.secrets gives the endpoint no token."
            yield Finding("warning", "access", source.location, problem, "Add HF_TOKEN to deploy.secrets.")


def _needs_token(source: Source) -> bool:
    import httpx2
    from huggingface_hub import repo_info

    try:
        info = repo_info(source.location, repo_type=source.repo_type, revision=source.commit, token=source.token)
    except (OSError, httpx2.HTTPError):
        return False
    return bool(getattr(info, "gated", False) or info.private)


def _custom_loader(model: Model, environ: dict[str, str], own: OwnRepo) -> Finding:
    in_repo = any(own.folder.glob("model*.safetensors"))
    named = env.read("BASE_MODEL", environ) or (None if in_repo else model.base) or "."
    base = Source.parse(named, own.folder, environ, role="The base model", fix="BASE_MODEL", repo_type=model.repo_type)
    if not base.weight_files:
        raise base.error("has no model.safetensors or shards of it. Set BASE_MODEL to a whole model.")
    problem = "The weights are there, but the handler has its own loader, so their fit and memory are unknown."
    return Finding("unchecked", "stack", str(base), problem, "Load it once with `handlerkit run`.")
