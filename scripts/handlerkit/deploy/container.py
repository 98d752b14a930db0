"""What an endpoint runs: its image and command, and when it adds a replica."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from huggingface_hub import InferenceEndpoint

from ..common.manifest import Server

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

    def arguments(self, before: "Container | None") -> dict[str, Any]:
        """For the client's create and update. An image that stays is not sent, which would drop its credentials."""
        arguments: dict[str, Any] = {}
        if before is None or (self.kind, self.image) != (before.kind, before.image):
            arguments["custom_image"] = {self.kind: self.image}
        if before is None or (self.command, self.args) != (before.command, before.args):
            arguments |= {"container_command": self.command, "container_args": self.args}
        if before is None or (self.kind, self.scaling) != (before.kind, before.scaling):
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
