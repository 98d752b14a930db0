"""From `[deploy] server` to the container that a release runs in."""

import re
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
# The two ways in which handler.py lets requests share its model. It is read as text, since none of its code may run.
SHARES_THE_MODEL = re.compile(rb"^\s+(concurrent\b[^=\n]*=\s*True\b|def predict_batch\()", re.MULTILINE)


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
    # vLLM refuses any other `model`, so it gets the names that a client of our own server is likely to send.
    names = dict.fromkeys([handler.name, handler.manifest.repo or handler.name, "default"])
    args = [NAME_FLAG, *names, "--max-num-seqs", str(batch)]
    return Container(kind=VLLM, image=image, args=args, scaling=_scaling(batch))


def _batch_size(hub: Hub, snapshot: Snapshot, variables: Mapping[str, str]) -> int:
    most = _most_at_once(variables)
    if SHARES_THE_MODEL.search(hub.read(snapshot, "handler.py")):
        return most
    return 1


def _most_at_once(variables: Mapping[str, str]) -> int:
    return env.load_settings(ServerSettings, variables).max_concurrent_requests


def _scaling(batch: int) -> dict[str, float]:
    """A new replica takes minutes, so it is asked for when the batch is half full."""
    return {"pendingRequests": max(batch / 2, ONE_AT_A_TIME)}
