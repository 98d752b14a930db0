"""What is wrong or risky about a change, found before anyone is asked to pay for it."""

from collections.abc import Iterator

from huggingface_hub import InferenceEndpoint

from .. import output
from ..common.manifest import Deploy
from ..errors import Failure, UsageError
from ..hub import Hub
from ..hub.receipt import FILENAME as RECEIPT
from ..hub.snapshot import Snapshot
from ..workspace import Handler
from .change import Change
from .container import CUSTOM, Container
from .plan import AUDIENCES, more_open
from .release import declares_hardware, model_differences, some, unpushed_files
from .rollout import Rollout
from .settings import Settings
from .trial import API_KEY, lacks_key

MAX_NAME_CHARS = 32
MIN_IDLE_MINUTES, MAX_IDLE_MINUTES = 15, 720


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
    if server == "platform" and container.kind == CUSTOM:
        output.note(f"warning: the endpoint runs the image {container.image.get('url')}. See that it loads handler.py.")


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


def require_usable_key(declared: Deploy, change: Change) -> None:
    if lacks_key(change.wanted):
        raise Failure(
            f"{change.rollout.label} has the secret {API_KEY}, without which its examples cannot be sent.",
            f"Export {API_KEY}, and deploy again.",
            kind="no-api-key",
        )
    if API_KEY in (*declared.secrets, *declared.variables) and _drops_the_key(change):
        fix = f'Use server = "handlerkit", or take {API_KEY} out of endpoint.toml if that is what you want.'
        raise Failure(_unguarded(change), fix, kind="key-unchecked")


def server_warnings(declared: Deploy, change: Change) -> Iterator[str]:
    wanted = change.wanted
    if declared.image and declared.server == "platform":
        yield "`image` under [deploy] is ignored, since the server is the platform's."
    if wanted.server == "handlerkit" and _has_key(wanted) and change.audience != "public":
        yield f"Clients must send {API_KEY} in the header X-API-Key, since Authorization carries their Hub token."
    yield from _change_of_server_warnings(change)


def _change_of_server_warnings(change: Change) -> Iterator[str]:
    wanted, current = change.wanted, change.current
    if _drops_the_key(change):
        yield _unguarded(change)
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
    minutes = change.release.scale_to_zero_timeout
    if declares_hardware(handler) and minutes and not MIN_IDLE_MINUTES <= minutes <= MAX_IDLE_MINUTES:
        yield (
            f"scale_to_zero_minutes is {minutes}, and the service may refuse what is outside "
            f"{MIN_IDLE_MINUTES} to {MAX_IDLE_MINUTES}."
        )
    if change.endpoint is None or change.current is None:
        return
    yield from _access_warnings(change.endpoint.type, change.access)
    if not change.current.pinned:
        yield f"The endpoint follows {change.current.revision!r}, not a commit, so what runs now cannot be returned to."
    hardware, provider = handler.manifest.hardware, change.endpoint.raw.get("provider") or {}
    place = provider.get("vendor", hardware.vendor), provider.get("region", hardware.region)
    if declares_hardware(handler) and place != (hardware.vendor, hardware.region):
        yield f"The endpoint stays on {' '.join(place)}. Only a new one can go to {hardware.vendor} {hardware.region}."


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


def _has_key(settings: Settings) -> bool:
    return API_KEY in (*settings.secrets, *settings.env)


def _drops_the_key(change: Change) -> bool:
    """Only our server checks it. Under the platform's, a handler may have its own use for that name."""
    wanted, current = change.wanted, change.current
    if wanted.server == "handlerkit" or change.audience == "private":
        return False
    if current and current.server == "handlerkit" and _has_key(current):
        return True
    return wanted.server == "vllm" and _has_key(wanted)


def _unguarded(change: Change) -> str:
    admitted = AUDIENCES.get(change.audience, change.audience)
    return f"The server {change.wanted.server!r} does not check {API_KEY}, so the endpoint would admit {admitted}."


def _access_warnings(found: str, declared: str) -> Iterator[str]:
    if more_open(found, declared):
        yield (
            f"The endpoint is {found}, so it admits {AUDIENCES[found]}, but the manifest's access is {declared}. "
            f'An update cannot change that: delete the endpoint and deploy again, or set access = "{found}" '
            "under [deploy]."
        )
    elif more_open(declared, found):
        yield f"The endpoint stays {found}. Only a new one can be {declared}."
