"""From `[deploy] server` to the container that a release runs in."""

from collections.abc import Mapping
from dataclasses import replace

from ..common import env, runtime
from ..common.manifest import Deploy
from ..common.server.options import HEALTH_ROUTE, PORT, ServerSettings
from ..errors import Failure
from ..hub import Hub
from ..hub.snapshot import Snapshot
from ..workspace import Handler, own_server
from .container import CUSTOM, ENTRY, NAME_FLAG, VLLM, Container
from .record import transition
from .settings import Settings

TORCH_IMAGE = "pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime"
VLLM_IMAGE = "vllm/vllm-openai:v0.23.0"
VLLM_BATCH = 128
BATCH_VARIABLE = "MAX_CONCURRENT_REQUESTS"
ONE_AT_A_TIME = 1.5  # The platform's own threshold, which suits a handler that cannot batch.


def with_container(
    hub: Hub, handler: Handler, declared: Deploy, snapshot: Snapshot, release: Settings, current: Settings | None
) -> Settings:
    variables = transition(current, release).env  # With those from the dashboard.
    if declared.server == "handlerkit":
        _require_server(handler, snapshot)
        container = _own_container(declared, _batch_size(hub, snapshot, variables))
    elif declared.server == "vllm":
        container = _vllm_container(handler, declared, release, variables)
    else:
        container = Container()
    running = current.container if current else None
    if running and _will_do(running, container):
        container = running
    return replace(release, container=container)


def _will_do(running: Container, wanted: Container) -> bool:
    """Then it stays, with whatever the dashboard has added. Any container that loads handler.py is the platform's."""
    if wanted.server == "platform":
        return running.server == "platform"
    return not any(wanted.mismatches(running))


def _require_server(handler: Handler, snapshot: Snapshot) -> None:
    if not {own_server.ENTRY, runtime.SERVER_LOCK} <= snapshot.files.keys():
        raise Failure(
            f"{snapshot.repo} has no {own_server.ENTRY} and {runtime.SERVER_LOCK} at that commit, so it cannot start "
            "its own server.",
            f"Run `handlerkit lock {handler.name} --server handlerkit`, and push again.",
            kind="no-server",
        )


def _own_container(declared: Deploy, batch: int) -> Container:
    return Container(
        kind=CUSTOM,
        image={"url": declared.image or TORCH_IMAGE, "port": PORT, "healthRoute": HEALTH_ROUTE},
        command=["python", ENTRY, "--host", "0.0.0.0", "--port", str(PORT)],
        scaling=_scaling(batch),
    )


def _vllm_container(handler: Handler, declared: Deploy, release: Settings, variables: Mapping[str, str]) -> Container:
    batch = _most_at_once({BATCH_VARIABLE: str(VLLM_BATCH), **variables})
    image = {"url": declared.image or VLLM_IMAGE, "port": 8000, "healthRoute": "/health"}
    gpus = release.instance_size.removeprefix("x")
    if release.accelerator == "gpu" and gpus.isdigit():
        image["tensorParallelSize"] = int(gpus)
    # Named as under our own server, so that clients need no change.
    args = [NAME_FLAG, handler.name, "--max-num-seqs", str(batch)]
    return Container(kind=VLLM, image=image, args=args, scaling=_scaling(batch))


def _batch_size(hub: Hub, snapshot: Snapshot, variables: Mapping[str, str]) -> int:
    most = _most_at_once(variables)
    if b"common.endpoint" not in hub.read(snapshot, "handler.py"):
        return 1  # Only an `Endpoint` takes several requests at once.
    return most


def _most_at_once(variables: Mapping[str, str]) -> int:
    return env.load_settings(ServerSettings, variables).max_concurrent_requests


def _scaling(batch: int) -> dict[str, float]:
    """A new replica takes minutes, so it is asked for when the batch is half full."""
    return {"pendingRequests": max(batch / 2, ONE_AT_A_TIME)}
