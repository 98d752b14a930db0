"""What the commands that act on an endpoint share: their options, the endpoint that those name, and consent."""

import argparse
import shlex
import sys
from dataclasses import dataclass

from huggingface_hub import InferenceEndpoint

from .. import output
from ..call.numbers import positive_seconds
from ..common import env
from ..errors import Failure
from ..hub import Hub
from ..hub.endpoints import add_endpoint_options, connect, find_endpoint
from ..workspace import Handler, find_handler
from .logs import hide_in_logs
from .rollout import Rollout
from .settings import Settings

DEFAULT_TIMEOUT = 1800.0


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


def add_start_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--yes", action="store_true", help="do not ask before billing starts")
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=positive_seconds,
        default=DEFAULT_TIMEOUT,
        help="how long the endpoint may take to start (default: %(default)g)",
    )


def add_change_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    add_start_options(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and change nothing")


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


def require_consent(consequence: str) -> None:
    output.note(f"{consequence} Go ahead? [y/N]")
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        raise Failure("Nothing was changed.", "To go ahead without being asked, add --yes.", kind="declined")
    if answer.strip().lower() not in ("y", "yes"):
        raise Failure("Nothing was changed.", kind="declined")
