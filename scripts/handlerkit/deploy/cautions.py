"""What is wrong or risky about a change, found before anyone is asked to pay for it."""

import re
from collections.abc import Iterator

from huggingface_hub import InferenceEndpoint

from .. import output
from ..errors import Failure, UsageError
from ..hub import Hub
from ..hub.receipt import FILENAME as RECEIPT
from ..hub.snapshot import Snapshot
from ..workspace import Handler
from .change import Change
from .plan import AUDIENCES, more_open
from .release import declares_hardware, model_differences, some, unpushed_files
from .rollout import Rollout
from .settings import Settings

HANDLER_IMAGES = ("huggingface", "hfServe")
OTHER_SERVERS = re.compile(
    r"vllm|sglang|llama\.?cpp|text-(generation|embeddings)-inference|\b(tgi|tei)\b", re.IGNORECASE
)
MAX_NAME_CHARS = 32
MIN_IDLE_MINUTES, MAX_IDLE_MINUTES = 15, 720


def require_short_name(name: str) -> None:
    if len(name) > MAX_NAME_CHARS:
        raise UsageError(
            f"The endpoint's name, {name!r}, has {len(name)} characters, but at most {MAX_NAME_CHARS} are allowed.",
            "Give a shorter one, with --endpoint or as `name` under [deploy] in endpoint.toml.",
        )


def require_handler_image(endpoint: InferenceEndpoint) -> None:
    """An update leaves the image alone, and another server might well answer the example."""
    for image, details in (endpoint.raw["model"].get("image") or {}).items():
        if image == "custom" and not OTHER_SERVERS.search(str(details.get("url"))):
            output.note(f"warning: the endpoint runs the image {details.get('url')}. See that it loads handler.py.")
        elif image not in HANDLER_IMAGES:
            raise Failure(
                f"{endpoint.namespace}/{endpoint.name} runs the {image} image, not one that loads handler.py.",
                "Choose the default container in its settings, or another name with --endpoint.",
                kind="other-image",
            )


def require_same_repo(rollout: Rollout, current: Settings, repo: str) -> None:
    if current.repository.lower() != repo.lower():
        raise Failure(
            f"The endpoint {rollout.label} serves {current.repository}, not {repo}.",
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
        running = hub.snapshot(current.repository, current.revision)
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
    if not previous.pinned:
        yield f"The previous revision is the branch {previous.revision!r}, which may have moved since."
    if change.alternatives:
        others = ", then ".join(release.label for release in change.alternatives)
        yield f"{previous.label} could not be tested when it was replaced. If it fails, this goes on to {others}."


def _access_warnings(found: str, declared: str) -> Iterator[str]:
    if more_open(found, declared):
        yield (
            f"The endpoint is {found}, so it admits {AUDIENCES[found]}, but the manifest's access is {declared}. "
            f'An update cannot change that: delete the endpoint and deploy again, or set access = "{found}" '
            "under [deploy]."
        )
    elif more_open(declared, found):
        yield f"The endpoint stays {found}. Only a new one can be {declared}."
