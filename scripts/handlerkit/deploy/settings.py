"""The settings of an endpoint that `deploy` controls, named as the Hub client names them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from huggingface_hub import InferenceEndpoint

from ..common.manifest import Server
from .container import Container

HARDWARE = ("accelerator", "instance_type", "instance_size", "min_replica", "max_replica", "scale_to_zero_timeout")
SCALARS = ("repository", "revision", "task", *HARDWARE)
SOURCE = "HANDLERKIT_SOURCE"  # Under vLLM, which is given the model's repo: the handler's, as `repo@commit`.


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
    passed: bool = field(default=False, compare=False)  # Seen to run, keep its settings and answer its examples.
    first_only: bool = field(default=False, compare=False)  # Went live on its first example, so may fail the rest.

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
        """None for an image that is no deploy's doing, and would not load the handler."""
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
