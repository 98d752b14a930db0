"""What is wrong or risky about a change, found before anyone is asked to pay for it.

An exposure is where an endpoint admits more callers, or logs more, than its manifest says. `deploy` and `resume` refuse
one. `rollback` and `status` only warn, since nothing may block them.
"""

from collections.abc import Iterator
from contextlib import suppress

from huggingface_hub import InferenceEndpoint

from ..checks.endpoint import API_KEY, AUDIENCES, declared_variables, reads_key, unchecked_key
from ..common import manifest
from ..common.fields import parse_table
from ..common.hosting.logs import SOUNDS_SECRET
from ..common.manifest import Deploy, Hardware, Manifest
from ..errors import Failure, UsageError
from ..hub import Hub
from ..hub.receipt import FILENAME as RECEIPT
from ..hub.snapshot import Snapshot
from ..workspace import Handler
from ..workspace.baseline import OLD_COMMON
from ..workspace.bundle import listed
from .change import Change
from .commit import Code, model_differences, read_table, unpushed_files
from .release import declares_hardware
from .rollout import Rollout
from .settings import CUSTOM, GEO_REGIONS, Container, Settings, more_open, place

MAX_NAME_CHARS = 32


def require_short_name(name: str) -> None:
    if len(name) > MAX_NAME_CHARS:
        raise UsageError(
            f"The endpoint's name, {name!r}, has {len(name)} characters, but at most {MAX_NAME_CHARS} are allowed.",
            "Give a shorter one, with --endpoint or as `name` under [deploy] in endpoint.toml.",
        )


def require_same_repo(rollout: Rollout, current: Settings, repo: str) -> None:
    served, _ = current.source
    if served.lower() != repo.lower():
        raise Failure(
            f"The endpoint {rollout.label} serves {served}, not {repo}.",
            f"Choose another name with --endpoint, or replace it with --endpoint {rollout.name}.",
        )


def require_updatable(rollout: Rollout, endpoint: InferenceEndpoint, declared: Deploy, hardware: Hardware) -> None:
    require_handler_image(endpoint)
    running = Container.of(endpoint)
    url = running.image.get("url")
    # An unknown image may answer the examples from the weights alone, so only its owner can vouch for it.
    if declared.server == running.server == "platform" and running.kind == CUSTOM and url != declared.image:
        raise Failure(
            f"The endpoint runs the image {url}, which may not load handler.py.",
            f'If it does, set image = "{url}" under [deploy]. If not, choose the default container in its settings.',
            kind="other-image",
        )
    move = _move(hardware, endpoint)
    if move and hardware.region != Hardware().region:  # A chosen region may be a promise about where data goes.
        fix = "Delete it and deploy again, or name its own vendor and region under [hardware]."
        raise Failure(move, fix, kind="other-region")
    others = sorted(Settings.of(endpoint).secrets - rollout.secrets.keys())
    if rollout.secrets and others:
        raise Failure(
            f"{rollout.label} has secrets that this update would lose, since their values cannot be read: "
            f"{', '.join(others)}.",
            "Name them under `secrets` in endpoint.toml, or delete them in the dashboard.",
        )


def require_handler_image(endpoint: InferenceEndpoint) -> None:
    """Someone chose another server in the dashboard. It might well answer the examples, and is not ours to replace."""
    if Settings.of(endpoint).server is None:
        raise Failure(
            f"{endpoint.namespace}/{endpoint.name} runs the {Container.of(endpoint).kind} image, which no deploy put "
            "there and which does not load handler.py.",
            "Choose the default container in its settings, or another name with --endpoint.",
            kind="other-image",
        )


def require_usable_key(change: Change) -> None:
    if change.wanted.lacks_key:
        raise Failure(
            f"{change.rollout.label} has the secret {API_KEY}, without which its examples cannot be sent.",
            f"Export {API_KEY}, and deploy again.",
            kind="no-api-key",
        )
    if change.wanted.has_key and _drops_the_key(change):  # Even if the handler has a use of its own for it.
        raise unchecked_key(str(change.wanted.server), change.audience)


def server_warnings(declared: Deploy, change: Change) -> Iterator[str]:
    wanted = change.wanted
    if declared.image and wanted.container and wanted.container.image.get("url") != declared.image:
        yield "`image` under [deploy] is ignored, since the server is the platform's."
    if wanted.server == "handlerkit" and wanted.has_key and change.audience != "public":
        yield f"Clients must send {API_KEY} in the header X-API-Key, since Authorization carries their Hub token."
    yield from _change_of_server_warnings(change)


def _change_of_server_warnings(change: Change) -> Iterator[str]:
    wanted, current = change.wanted, change.current
    if _drops_the_key(change):
        admitted = AUDIENCES.get(change.audience, change.audience)
        yield f"{API_KEY} will no longer be asked for, so the endpoint admits {admitted}."
    if current is None or change.endpoint is None or current.container == wanted.container:
        return
    if any((details or {}).get("credentials") for details in change.endpoint.raw["model"]["image"].values()):
        yield "The image's registry credentials cannot be read, so after a change of image it cannot be returned to."
    if wanted.server == "vllm" and current.server != "vllm":
        yield "vLLM has only the OpenAI routes. Clients that post to / will get 404."
    elif wanted.server == "platform" and current.server != "platform":
        yield "The platform's server has no OpenAI routes, and does not stream."


def deploy_warnings(handler: Handler, snapshot: Snapshot, change: Change) -> Iterator[str]:
    try:
        unpushed = unpushed_files(change.rollout.hub, handler, snapshot)
    except Failure as error:
        if error.kind != OLD_COMMON:
            raise
        unpushed = []
        yield f"The folder was not compared with the commit. {error}"
    if unpushed:
        files = [path for path in unpushed if path != RECEIPT]
        yield f"The folder differs from the commit in {listed(files or unpushed)}. It is the commit that will run."
    if change.endpoint is None or change.current is None:
        return
    if more_open(change.access, change.audience):
        yield f"The endpoint stays {change.audience}. Only a new one can be {change.access}."
    if not change.current.pinned:
        yield f"The endpoint follows {change.current.revision!r}, not a commit, so what runs now cannot be returned to."
    move = _move(handler.manifest.hardware, change.endpoint)
    if move and declares_hardware(handler):
        yield move


def rollback_warnings(hub: Hub, current: Settings, change: Change, target: Snapshot) -> Iterator[str]:
    running = None
    with suppress(Failure):  # Its commit may be gone from a rewritten history, which is no reason to stay on it.
        running = hub.snapshot(*current.source)
    if running is None:
        yield f"{current.label} cannot be read, so its weights were not compared with the previous revision's."
    else:
        differences = list(model_differences(hub, running, target))
        if differences:
            yield (
                f"The weights differ between the two commits, and go back with the code: {listed(differences)}. "
                "To keep the newer weights, push the older code and deploy that."
            )
    previous = change.wanted
    changed = {name for name, _ in current.env.items() ^ previous.env.items()}
    bases = sorted(name for name in changed if name.endswith("BASE_MODEL"))
    for name in bases:
        yield f"The weights differ: {name} goes back to what it was."
    if not bases and current.server == previous.server == "vllm" and current.label != previous.label:
        yield f"The weights may differ: vLLM goes back from {current.label} to {previous.label}."
    yield from _change_of_server_warnings(change)
    if previous.lacks_key:
        yield f"{API_KEY} is not set here, so the examples cannot be sent."
    if not previous.pinned:
        yield f"The previous revision is the branch {previous.revision!r}, which may have moved since."
    if change.alternatives:
        others = ", then ".join(release.label for release in change.alternatives)
        yield f"{previous.label} could not be tested when it was replaced. If it fails, this goes on to {others}."


def _drops_the_key(change: Change) -> bool:
    def is_guarded(settings: Settings | None) -> bool:
        return settings is not None and settings.server == "handlerkit" and settings.has_key

    return change.audience != "private" and is_guarded(change.current) and not is_guarded(change.wanted)


def _move(hardware: Hardware, endpoint: InferenceEndpoint) -> str | None:
    """Says so if the endpoint is not where `hardware` would put it."""
    provider = endpoint.raw.get("provider") or {}
    vendor, region = provider.get("vendor", hardware.vendor), provider.get("region", hardware.region)
    if (vendor, region) == (hardware.vendor, hardware.region):
        return None
    if hardware.region in GEO_REGIONS and hardware.region in region:  # As in eu-west-1, europe-west4 and eastus.
        return None
    return f"The endpoint stays on {vendor} {region}. Only a new one can go to {place(hardware)}."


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
    needs_key_check = access != "private" and settings.has_key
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
            problem = f"{settings.label} would log {listed(logged)} at start-up, since its manifest has no such secret."
            yield Failure(problem, fix, kind="stale-manifest")


def _deploy_tables(code: Code) -> list[manifest.Deploy]:
    """The commit's `[deploy]`, and each stage's. Empty if its manifest is invalid."""
    try:
        return parse_table(Manifest, read_table(code.hub, code.snapshot, manifest.FILENAME)).deploys
    except ValueError:
        return []
