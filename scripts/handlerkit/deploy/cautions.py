"""What is wrong or risky about a change, found before anyone is asked to pay for it."""

from collections.abc import Iterator

from huggingface_hub import InferenceEndpoint

from ..checks.endpoint import API_KEY, AUDIENCES, unchecked_key
from ..common.manifest import Deploy, Hardware
from ..errors import Failure, UsageError
from ..hub import Hub
from ..hub.receipt import FILENAME as RECEIPT
from ..hub.snapshot import Snapshot
from ..workspace import Handler
from .change import Change
from .container import CUSTOM, Container
from .exposure import has_key
from .plan import GEO_REGIONS, more_open, place
from .release import declares_hardware, model_differences, some, unpushed_files
from .rollout import Rollout
from .settings import Settings
from .trial import lacks_key

MAX_NAME_CHARS = 32


def require_short_name(name: str) -> None:
    if len(name) > MAX_NAME_CHARS:
        raise UsageError(
            f"The endpoint's name, {name!r}, has {len(name)} characters, but at most {MAX_NAME_CHARS} are allowed.",
            "Give a shorter one, with --endpoint or as `name` under [deploy] in endpoint.toml.",
        )


def require_handler_image(endpoint: InferenceEndpoint) -> None:
    """Someone chose another server in the dashboard. It might well answer the examples, and is not ours to replace."""
    server, container = Settings.of(endpoint).server, Container.of(endpoint)
    if server is None:
        raise Failure(
            f"{endpoint.namespace}/{endpoint.name} runs the {container.kind} image, which no deploy put there and "
            "which does not load handler.py.",
            "Choose the default container in its settings, or another name with --endpoint.",
            kind="other-image",
        )


def require_named_image(declared: Deploy, running: Container) -> None:
    """An unknown image may answer the examples from the weights alone, so only its owner can vouch for it."""
    url = running.image.get("url")
    if declared.server == running.server == "platform" and running.kind == CUSTOM and url != declared.image:
        raise Failure(
            f"The endpoint runs the image {url}, which may not load handler.py.",
            f'If it does, set image = "{url}" under [deploy]. If not, choose the default container in its settings.',
            kind="other-image",
        )


def require_same_region(hardware: Hardware, endpoint: InferenceEndpoint) -> None:
    """Where requests go may be a promise to their senders. The default region is no one's choice."""
    move = _move(hardware, endpoint)
    if move and hardware.region != Hardware().region:
        fix = "Delete it and deploy again, or name its own vendor and region under [hardware]."
        raise Failure(move, fix, kind="other-region")


def require_same_repo(rollout: Rollout, current: Settings, repo: str) -> None:
    served, _ = current.source
    if served.lower() != repo.lower():
        raise Failure(
            f"The endpoint {rollout.label} serves {served}, not {repo}.",
            f"Choose another name with --endpoint, or replace it with --endpoint {rollout.name}.",
        )


def require_all_secrets(rollout: Rollout, current: Settings) -> None:
    others = sorted(current.secrets - rollout.secrets.keys())
    if rollout.secrets and others:
        raise Failure(
            f"{rollout.label} has secrets that this update would lose, since their values cannot be read: "
            f"{', '.join(others)}.",
            "Name them under `secrets` in endpoint.toml, or delete them in the dashboard.",
        )


def require_usable_key(change: Change) -> None:
    if lacks_key(change.wanted):
        raise Failure(
            f"{change.rollout.label} has the secret {API_KEY}, without which its examples cannot be sent.",
            f"Export {API_KEY}, and deploy again.",
            kind="no-api-key",
        )
    if has_key(change.wanted) and _drops_the_key(change):  # Even if the handler has a use of its own for it.
        raise unchecked_key(str(change.wanted.server), change.audience)


def server_warnings(declared: Deploy, change: Change) -> Iterator[str]:
    wanted = change.wanted
    if declared.image and wanted.container and wanted.container.image.get("url") != declared.image:
        yield "`image` under [deploy] is ignored, since the server is the platform's."
    if wanted.server == "handlerkit" and has_key(wanted) and change.audience != "public":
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
    unpushed = unpushed_files(change.rollout.hub, handler, snapshot)
    if unpushed:
        files = [path for path in unpushed if path != RECEIPT]
        yield f"The folder differs from the commit in {some(files or unpushed)}. It is the commit that will run."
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
    try:
        running = hub.snapshot(*current.source)
    except Failure:
        running = None  # Its commit may be gone from a rewritten history, which is no reason to stay on it.
    if running is None:
        yield f"{current.label} cannot be read, so its weights were not compared with the previous revision's."
    else:
        differences = list(model_differences(hub, running, target))
        if differences:
            yield (
                f"The weights differ between the two commits, and go back with the code: {some(differences)}. "
                "To keep the newer weights, push the older code and deploy that."
            )
    previous = change.wanted
    if current.env.get("BASE_MODEL") != previous.env.get("BASE_MODEL"):
        yield "The weights differ: BASE_MODEL goes back to what it was."
    elif current.server == previous.server == "vllm" and current.label != previous.label:
        yield f"The weights may differ: vLLM goes back from {current.label} to {previous.label}."
    yield from _change_of_server_warnings(change)
    if lacks_key(previous):
        yield f"{API_KEY} is not set here, so the examples cannot be sent."
    if not previous.pinned:
        yield f"The previous revision is the branch {previous.revision!r}, which may have moved since."
    if change.alternatives:
        others = ", then ".join(release.label for release in change.alternatives)
        yield f"{previous.label} could not be tested when it was replaced. If it fails, this goes on to {others}."


def _drops_the_key(change: Change) -> bool:
    def is_guarded(settings: Settings | None) -> bool:
        return settings is not None and settings.server == "handlerkit" and has_key(settings)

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
