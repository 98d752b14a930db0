"""Where an endpoint admits or tells more than its manifest says.

`deploy` and `resume` refuse these. `rollback` and `status` only warn, since nothing may stand in their way.
"""

import tomllib
from collections.abc import Iterator

from ..checks.endpoint import API_KEY, AUDIENCES, declared_variables, reads_key, unchecked_key
from ..common import env, manifest
from ..common.fields import parse_table
from ..common.files import decode_text
from ..common.hosting.logs import SOUNDS_SECRET
from ..errors import Failure
from ..hub import Hub
from ..hub.snapshot import Snapshot
from ..workspace import Handler
from .code import Code
from .plan import more_open
from .release import some
from .settings import Settings


def require_no_exposure(hub: Hub, handler: Handler, access: str, settings: Settings) -> None:
    """`access` is the endpoint's own, and `settings` are those that it would run with."""
    for exposure in _exposures(hub, handler, access, settings):
        raise exposure


def exposure_warnings(hub: Hub, handler: Handler, access: str, settings: Settings) -> Iterator[str]:
    try:
        for exposure in _exposures(hub, handler, access, settings):
            yield str(exposure)
    except (Failure, OSError) as error:
        yield f"What {settings.label} does with its secrets was not checked. {error}"


def has_key(settings: Settings) -> bool:
    return API_KEY in settings.secrets or bool(env.read(API_KEY, settings.env))


def _exposures(hub: Hub, handler: Handler, access: str, settings: Settings) -> Iterator[Failure]:
    declared = handler.manifest.deploy.access
    if more_open(access, declared):
        yield Failure(
            f"The endpoint is {access}, so it admits {AUDIENCES.get(access, 'others')}, "
            f"but the manifest's access is {declared}.",
            "An update cannot change that. Delete the endpoint and deploy again, or, if it is meant, "
            f'set access = "{access}" under [deploy].',
            kind="too-open",
        )
    needs_key_check = access != "private" and has_key(settings)
    if settings.server == "vllm":
        if needs_key_check:
            yield unchecked_key("vllm", access)
        return
    if access == "private" and not settings.secrets:
        return
    repo, revision = settings.source
    code = Code(hub, handler, hub.snapshot(repo, revision) or Snapshot(repo))
    if needs_key_check and settings.server == "platform" and not reads_key(code.reached):
        yield unchecked_key("platform", access)
    yield from _stale_manifest(code, access, settings)


def _stale_manifest(code: Code, access: str, settings: Settings) -> Iterator[Failure]:
    """Start-up goes by the commit's manifest, which may be older than the one that the settings come from."""
    tables = _deploy_tables(code)
    fix = f"Say so under [deploy] in {manifest.FILENAME}, push, and deploy that commit."
    has_cache = any(path.startswith("common/engines/") for path in code.snapshot.files)
    if has_cache and access != "private" and all(table.access == "private" for table in tables):
        problem = f"{settings.label} takes its endpoint for private, so it would share its prefix cache among callers."
        yield Failure(f"The endpoint is {access}, but {problem}", fix, kind="stale-manifest")

    unnamed = settings.secrets - {name for table in tables for name in table.secrets}
    if unnamed and "common/endpoint.py" in code.snapshot.files:
        fields = [field for tree in code.reached.values() for field in declared_variables(tree)]
        logged = sorted(unnamed & {name for name, is_secret in fields if not (is_secret or SOUNDS_SECRET.search(name))})
        if logged:
            problem = f"{settings.label} would log {some(logged)} at start-up, since its manifest has no such secret."
            yield Failure(problem, fix, kind="stale-manifest")


def _deploy_tables(code: Code) -> list[manifest.Deploy]:
    """The commit's `[deploy]`, and each stage's. Empty if it has no manifest that can be read."""
    if manifest.FILENAME not in code.snapshot.files:
        return []
    try:
        text = decode_text(code.read(manifest.FILENAME), manifest.FILENAME)
        whole: manifest.Manifest = parse_table(manifest.Manifest, tomllib.loads(text))
    except ValueError:
        return []
    return [whole.deploy, *(whole.staged(name).deploy for name in whole.stages)]
