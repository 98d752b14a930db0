"""The existing endpoint that `logs`, `pause`, `resume` or `delete` names."""

import argparse
import shlex
from dataclasses import dataclass

from huggingface_hub import InferenceEndpoint

from ..common import env
from ..hub import Hub
from ..hub.endpoints import add_endpoint_options, connect, find_endpoint
from ..workspace import Handler, find_handler
from .arguments import DEFAULT_TIMEOUT
from .logs import hide_in_logs
from .rollout import Rollout
from .settings import Settings


@dataclass(frozen=True)
class Target:
    hub: Hub
    handler: Handler
    endpoint: InferenceEndpoint
    arguments: str  # How the command line named it, for the next command that a message suggests.

    @property
    def label(self) -> str:
        return f"{self.endpoint.namespace}/{self.endpoint.name}"

    @property
    def settings(self) -> Settings:
        return Settings.of(self.endpoint)

    def rollout(self, timeout: float = DEFAULT_TIMEOUT) -> Rollout:
        return Rollout(self.hub, self.endpoint.namespace, self.endpoint.name, {}, timeout)


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a handler, or the path of its folder")
    add_endpoint_options(parser)


def find_target(args: argparse.Namespace) -> Target:
    handler = find_handler(args.name).at_stage(args.stage)
    hub = connect()
    endpoint = find_endpoint(handler, args.namespace, args.endpoint, hub)
    remember_secrets(handler, endpoint)
    return Target(hub, handler, endpoint, _arguments(args))


def remember_secrets(handler: Handler, endpoint: InferenceEndpoint) -> None:
    """The API gives their names alone, so a value is known only where this shell has it too."""
    for name in {*handler.manifest.deploy.secrets, *Settings.of(endpoint).secrets}:
        hide_in_logs(env.read(name))


def _arguments(args: argparse.Namespace) -> str:
    words = [args.name]
    for flag in ("stage", "namespace", "endpoint"):
        if getattr(args, flag):
            words += [f"--{flag}", getattr(args, flag)]
    return shlex.join(words)
