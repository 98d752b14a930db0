"""The settings of an endpoint that `deploy` controls, named as the Hub client names them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from huggingface_hub import InferenceEndpoint

from ..checks.endpoint import API_KEY, AUDIENCES
from ..common import env
from ..common.manifest import Hardware, Server

HARDWARE = ("accelerator", "instance_type", "instance_size", "min_replica", "max_replica", "scale_to_zero_timeout")
SCALARS = ("repository", "revision", "task", *HARDWARE)
SOURCE = "HANDLERKIT_SOURCE"  # Under vLLM, which is given the model's repo: the handler's, as `repo@commit`.
GEO_REGIONS = ("us", "eu")  # In these the platform chooses the cloud.
HANDLER_IMAGES = ("huggingface", "hfServe")
CUSTOM, VLLM = "custom", "vLLM"
OTHER_SERVERS = re.compile(
    r"vllm|sglang|llama\.?cpp|text-(generation|embeddings)-inference|\b(tgi|tei)\b", re.IGNORECASE
)
ENTRY = "/repository/server.py"
# The client cannot unset a threshold, so an unset one is read as the platform's default.
DEFAULT_SCALING = {"hardwareUsage": 80.0}


@dataclass(frozen=True, kw_only=True)
class Container:
    """The default is the platform's default."""

    kind: str = "huggingface"  # The one key of the API's `model.image`.
    image: dict[str, Any] = field(default_factory=dict)  # Its value: `url`, `port`, `healthRoute` and so on.
    command: list[str] = field(default_factory=list)
    args: list[str] = field(default_factory=list)
    scaling: dict[str, float] = field(default_factory=DEFAULT_SCALING.copy)  # One metric, and its threshold.

    @classmethod
    def of(cls, endpoint: InferenceEndpoint) -> Self:
        model = endpoint.raw["model"]
        [(kind, details)] = (model.get("image") or {cls.kind: {}}).items()
        # Credentials are not returned in full, and have no place in the record.
        image = {key: value for key, value in (details or {}).items() if value is not None and key != "credentials"}
        measure = endpoint.raw["compute"]["scaling"].get("measure") or {}
        scaling = {metric: threshold for metric, threshold in measure.items() if threshold is not None}
        return cls(
            kind=kind,
            image=image,
            command=model.get("command") or [],
            args=model.get("args") or [],
            scaling=scaling or dict(DEFAULT_SCALING),
        )

    @property
    def server(self) -> Server | None:
        """None for an image that would not load the handler."""
        if self.kind == VLLM:
            return "vllm"
        if self.kind == CUSTOM and ENTRY in self.command:
            return "handlerkit"
        if self.kind == CUSTOM and not OTHER_SERVERS.search(str(self.image.get("url"))):
            return "platform"  # Perhaps the user's own build of it.
        if self.kind in HANDLER_IMAGES:
            return "platform"
        return None

    def arguments(self, before: "Container") -> dict[str, Any]:
        """For the client's create and update. An image that stays is not sent, which would drop its credentials."""
        arguments: dict[str, Any] = {}
        if (self.kind, self.image) != (before.kind, before.image):
            arguments["custom_image"] = {self.kind: self.image}
        if (self.command, self.args) != (before.command, before.args):
            arguments |= {"container_command": self.command, "container_args": self.args}
        if (self.kind, self.scaling) != (before.kind, before.scaling):
            [(metric, threshold)] = self.scaling.items()
            arguments |= {"scaling_metric": metric, "scaling_threshold": threshold}
        return arguments

    def mismatches(self, found: "Container") -> Iterator[str]:
        """The service may add keys of its own to the image."""
        if found.kind != self.kind:
            yield f"the image is {found.kind}, not {self.kind}"
        for key, wanted in self.image.items():
            if found.image.get(key) != wanted:
                yield f"the image's {key} is {found.image.get(key, 'unset')}, not {wanted}"
        for name in ("command", "args", "scaling"):
            if getattr(found, name) != getattr(self, name):
                yield f"{name} is {getattr(found, name)}, not {getattr(self, name)}"


@dataclass(frozen=True, kw_only=True)
class Settings:
    repository: str
    revision: str
    task: str | None
    accelerator: str
    instance_type: str
    instance_size: str
    min_replica: int
    max_replica: int
    scale_to_zero_timeout: int | None  # Minutes. None where a replica always runs.
    env: Mapping[str, str] = field(default_factory=dict)
    secrets: frozenset[str] = frozenset()  # Names: the API never returns a value.
    container: Container | None = None  # None leaves the endpoint's as it is.
    passed: bool = field(default=False, compare=False)  # It started, kept its settings and answered its examples.
    first_only: bool = field(default=False, compare=False)  # Only its first example was tested when it went live.

    @classmethod
    def of(cls, endpoint: InferenceEndpoint) -> Self:
        model, compute = endpoint.raw["model"], endpoint.raw["compute"]
        scaling = compute["scaling"]
        return cls(
            repository=endpoint.repository,
            revision=endpoint.revision or "main",
            task=endpoint.task,
            accelerator=compute["accelerator"],
            instance_type=compute["instanceType"],
            instance_size=compute["instanceSize"],
            min_replica=scaling["minReplica"],
            max_replica=scaling["maxReplica"],
            scale_to_zero_timeout=None if scaling["minReplica"] else scaling.get("scaleToZeroTimeout"),
            env=dict(model.get("env") or {}),
            secrets=frozenset(model.get("secrets") or ()),
            container=Container.of(endpoint),
        )

    @property
    def hardware(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in HARDWARE}

    @property
    def arguments(self) -> dict[str, Any]:
        """For the client's create and update. `env` is always whole, since the API may replace it and not merge."""
        return {name: getattr(self, name) for name in SCALARS} | {"env": dict(self.env)}

    @property
    def server(self) -> Server | None:
        """None for an image that was chosen in the dashboard, and does not load the handler."""
        server = (self.container or Container()).server
        if server == "vllm" and SOURCE not in self.env:
            return None
        return server

    @property
    def source(self) -> tuple[str, str]:
        """The handler's repo and revision."""
        if self.server != "vllm":
            return self.repository, self.revision
        repo, _, revision = self.env[SOURCE].partition("@")
        return repo, revision

    @property
    def has_key(self) -> bool:
        return API_KEY in self.secrets or bool(env.read(API_KEY, self.env))

    @property
    def lacks_key(self) -> bool:
        """Whether its server wants a key that this machine does not have."""
        return self.server == "handlerkit" and API_KEY in self.secrets and not env.read(API_KEY)

    @property
    def instance(self) -> tuple[str, str]:
        return self.instance_type, self.instance_size

    @property
    def pinned(self) -> bool:
        return re.fullmatch(r"[0-9a-f]{7,64}", self.revision) is not None

    @property
    def label(self) -> str:
        return f"{self.repository}@{self.revision[:12]}"


def mismatches(sent: Settings, found: Settings) -> Iterator[str]:
    """How the settings read back differ from those sent. No variable's value is quoted."""
    for name in SCALARS:
        wanted, value = getattr(sent, name), getattr(found, name)
        if wanted is not None and wanted != value:
            yield f"{name} is {value}, not {wanted}"
    if sent.container and found.container:
        yield from sent.container.mismatches(found.container)
    for name in sorted(sent.env.keys() | found.env.keys()):
        if name not in found.env:
            yield f"the variable {name} is missing"
        elif name not in sent.env:
            yield f"the variable {name} is still set"
        elif sent.env[name] != found.env[name]:
            yield f"the variable {name} has another value"
    for name in sorted(sent.secrets - found.secrets):
        yield f"the secret {name} is missing"


def place(hardware: Hardware) -> str:
    if hardware.region in GEO_REGIONS:
        return hardware.region
    return f"{hardware.vendor} {hardware.region}"


def more_open(access: str, than: str) -> bool:
    """An access that is not known, such as the former `protected`, counts as `authenticated`."""
    ranks = {"private": 0, "public": 2}
    return ranks.get(access, 1) > ranks.get(than, 1)


def access_row(access: str) -> tuple[str, str]:
    if access not in AUDIENCES:
        return "access", access
    return "access", f"{access} ({AUDIENCES[access]})"
