"""From a handler's manifest and a commit to the settings that its endpoint should have."""

import tomllib
from collections.abc import Mapping
from dataclasses import replace

from ..checks.endpoint import API_KEY, read_vllm_args
from ..common import env, manifest
from ..common.files import read_text
from ..common.hosting import runtime
from ..common.manifest import Deploy
from ..common.server.options import HEALTH_ROUTE, PORT, ServerSettings
from ..common.server.queue import Abilities
from ..errors import Failure
from ..hub.snapshot import Snapshot
from ..redact import remember
from ..workspace import Handler, own_server
from .commit import Code
from .record import VARIABLE, transition
from .settings import CUSTOM, ENTRY, SOURCE, VLLM, Container, Settings

TORCH_IMAGE = "pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime"
VLLM_IMAGE = "vllm/vllm-openai:v0.23.0"
VLLM_BATCH = 128
BATCH_VARIABLE = "MAX_CONCURRENT_REQUESTS"
QUEUE_FORMS = 1.5  # The platform's own threshold: two requests are pending.


def read_secrets(handler: Handler) -> dict[str, str]:
    declared = handler.manifest.deploy
    clashes = sorted(declared.variables.keys() & set(declared.secrets))
    if clashes:
        raise Failure(f"{', '.join(clashes)} is under both `variables` and `secrets` in endpoint.toml.", "Keep one.")
    for name in (VARIABLE, SOURCE):
        if name in (*declared.variables, *declared.secrets):
            raise Failure(f"{name} is where deploy keeps its own record.", "Remove it from endpoint.toml.")
    secrets = {name: env.read(name) or "" for name in declared.secrets}
    remember(*secrets.values(), declared.variables.get(API_KEY))
    missing = [name for name, value in secrets.items() if not value]
    if missing:
        raise Failure(
            f"endpoint.toml names secrets that are not set here: {', '.join(missing)}.",
            "Export each as an environment variable, and deploy again.",
        )
    return secrets


def release_of(handler: Handler, snapshot: Snapshot, current: Settings | None) -> Settings:
    assert snapshot.commit
    hardware, declared = handler.manifest.hardware, handler.manifest.deploy
    release = Settings(
        repository=snapshot.repo,
        revision=snapshot.commit,
        task="custom",  # Under any other, the server may decode `inputs` before the handler sees it.
        accelerator=hardware.accelerator,
        instance_type=hardware.instance_type,
        instance_size=hardware.instance_size,
        min_replica=hardware.min_replicas,
        max_replica=hardware.max_replicas,
        scale_to_zero_timeout=None if hardware.min_replicas else hardware.scale_to_zero_minutes,
        env=declared.variables,
        secrets=frozenset(declared.secrets),
    )
    if current is None:
        return release
    release = replace(release, secrets=release.secrets | current.secrets)
    if declares_hardware(handler):
        return release
    # The defaults are for a new endpoint. They must not move an existing one off its GPU.
    return replace(release, **current.hardware)


def declares_hardware(handler: Handler) -> bool:
    if handler.stage and handler.at_stage(None).manifest.stages[handler.stage].hardware:
        return True
    return not handler.plain and "hardware" in tomllib.loads(read_text(handler.folder / manifest.FILENAME))


def with_container(
    code: Code, declared: Deploy, audience: str, release: Settings, current: Settings | None
) -> Settings:
    """`audience` is the access that the endpoint has, or will have."""
    variables = transition(current, release).env  # With those from the dashboard.
    running = current.container if current else None
    if declared.server == "handlerkit":
        container = _own_container(code, declared, variables)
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


def _own_container(code: Code, declared: Deploy, variables: Mapping[str, str]) -> Container:
    if not {own_server.ENTRY, runtime.SERVER_LOCK} <= code.snapshot.files.keys():
        raise Failure(
            f"{code.snapshot.repo} has no {own_server.ENTRY} and {runtime.SERVER_LOCK} at that commit, so it cannot "
            "start its own server.",
            f"Run `handlerkit lock {code.handler.name} --server handlerkit`, and push again.",
            kind="no-server",
        )
    return Container(
        kind=CUSTOM,
        image={"url": declared.image or TORCH_IMAGE, "port": PORT, "healthRoute": HEALTH_ROUTE},
        command=["python", ENTRY, "--host", "0.0.0.0", "--port", str(PORT)],
        scaling={"pendingRequests": _threshold(code, variables)},
    )


def _threshold(code: Code, variables: Mapping[str, str]) -> float:
    """The number of pending requests at which the platform adds a replica.

    A replica takes minutes to start, so it is asked for at half a batch. But a stream is pending only until its first
    token, so for a handler that streams, the first sign of load is a queue.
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
