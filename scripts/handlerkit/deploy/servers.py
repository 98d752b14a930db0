"""From `[deploy] server` to the container that a release runs in."""

from collections.abc import Mapping
from dataclasses import replace

from ..checks.endpoint import read_vllm_args
from ..common import env
from ..common.hosting import runtime
from ..common.manifest import Deploy
from ..common.server.options import HEALTH_ROUTE, PORT, ServerSettings
from ..common.server.queue import Abilities
from ..errors import Failure
from ..hub.snapshot import Snapshot
from ..workspace import Handler, own_server
from .code import Code
from .container import CUSTOM, ENTRY, VLLM, Container
from .record import transition
from .settings import Settings

TORCH_IMAGE = "pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime"
VLLM_IMAGE = "vllm/vllm-openai:v0.23.0"
VLLM_BATCH = 128
BATCH_VARIABLE = "MAX_CONCURRENT_REQUESTS"
QUEUE_FORMS = 1.5  # The platform's own threshold: two requests are pending.


def with_container(
    code: Code, declared: Deploy, audience: str, release: Settings, current: Settings | None
) -> Settings:
    """`audience` is the access that the endpoint has, or will have."""
    variables = transition(current, release).env  # With those from the dashboard.
    running = current.container if current else None
    if declared.server == "handlerkit":
        _require_server(code.handler, code.snapshot)
        container = _own_container(declared, _threshold(code, variables))
    elif declared.server == "vllm":
        container = _vllm_container(code.handler, declared, audience, release, variables)
    elif running and running.server == "platform":
        container = running  # Any container that loads handler.py will do.
    else:
        container = Container()
    threshold = code.handler.manifest.hardware.scale_out_at
    if threshold:
        container = replace(container, scaling={"pendingRequests": threshold})
    if running and not any(container.mismatches(running)):
        container = running  # With whatever the dashboard has added.
    return replace(release, container=container)


def _require_server(handler: Handler, snapshot: Snapshot) -> None:
    if not {own_server.ENTRY, runtime.SERVER_LOCK} <= snapshot.files.keys():
        raise Failure(
            f"{snapshot.repo} has no {own_server.ENTRY} and {runtime.SERVER_LOCK} at that commit, so it cannot start "
            "its own server.",
            f"Run `handlerkit lock {handler.name} --server handlerkit`, and push again.",
            kind="no-server",
        )


def _own_container(declared: Deploy, threshold: float) -> Container:
    return Container(
        kind=CUSTOM,
        image={"url": declared.image or TORCH_IMAGE, "port": PORT, "healthRoute": HEALTH_ROUTE},
        command=["python", ENTRY, "--host", "0.0.0.0", "--port", str(PORT)],
        scaling={"pendingRequests": threshold},
    )


def _threshold(code: Code, variables: Mapping[str, str]) -> float:
    """A request is pending until it has a status: a whole one to its end, but a stream only until its first piece.

    A new replica takes minutes, so it is asked for at half a batch where that can be seen. Streams that run cannot be
    counted, so for them the first sign is a queue.
    """
    abilities = Abilities.of(code.handler_class())
    if abilities.streams or not (abilities.concurrent or abilities.gathers):
        return QUEUE_FORMS
    return max(_most_at_once(variables) / 2, QUEUE_FORMS)


def _vllm_container(
    handler: Handler, declared: Deploy, audience: str, release: Settings, variables: Mapping[str, str]
) -> Container:
    """It scales on the hardware's usage, since vLLM gives even a queued stream its status at once."""
    flags, given = read_vllm_args(declared.args)
    image = {"url": declared.image or VLLM_IMAGE, "port": given.port, "healthRoute": "/health"}
    gpus = release.instance_size.removeprefix("x")
    if release.accelerator == "gpu" and gpus.isdigit():
        groups = max(given.data_parallel_size * given.pipeline_parallel_size, 1)
        image["tensorParallelSize"] = given.tensor_parallel_size or max(int(gpus) // groups, 1)
    if given.data_parallel_size > 1:
        image["dataParallelSize"] = given.data_parallel_size

    ours = {
        # vLLM refuses any other `model`, so it gets the names that a client of our own server is likely to send.
        "--served-model-name": list(dict.fromkeys([handler.name, handler.manifest.repo or handler.name, "default"])),
        "--max-num-seqs": [str(_most_at_once({BATCH_VARIABLE: str(VLLM_BATCH), **variables}))],
        "--max-model-len": ["auto"],  # Otherwise it stops unless the model's whole context fits.
    }
    if audience != "private" and "--enable-prefix-caching" not in flags:
        ours["--no-enable-prefix-caching"] = []  # A quick reply would tell one caller what another has sent.
    args = []
    for flag, values in ours.items():
        if flag not in flags:
            args += [flag, *values]
    return Container(kind=VLLM, image=image, args=[*args, *declared.args])


def _most_at_once(variables: Mapping[str, str]) -> int:
    return env.load_settings(ServerSettings, variables).max_concurrent_requests
