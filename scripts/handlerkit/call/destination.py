"""Where `call` sends its requests, and which token goes with them."""

import argparse
import re
from dataclasses import dataclass, field, replace

from huggingface_hub import InferenceEndpoint

from .. import hub
from ..common import env
from ..errors import Failure, UsageError
from ..hub.endpoints import add_endpoint_options, find_endpoint, own_endpoint
from ..hub.urls import origin, parse_url
from ..redact import remember
from ..workspace import Handler


@dataclass(frozen=True)
class Destination:
    url: str
    label: str  # Changes when the replies may, and holds no password or key.
    token: str | None = field(repr=False)
    max_replicas: int = 1


def add_destination_options(parser: argparse.ArgumentParser) -> None:
    add_endpoint_options(parser)
    parser.add_argument("--token-env", metavar="VARIABLE", help="send the token in this variable, to any URL")


def is_url(text: str) -> bool:
    """A URL that lacks its scheme counts, so that the error is about that."""
    return bool(re.search(r"://|^[\w.-]+:\d+(/|$)|\.huggingface\.cloud", text))


def find_destination(
    target: Handler | str, namespace: str | None = None, name: str | None = None, token_variable: str | None = None
) -> Destination:
    """The Hub token goes only to an endpoint that the API lists as the user's. No URL earns it by its looks."""
    token = _named_token(token_variable)
    if isinstance(target, Handler):
        return _at_endpoint(find_endpoint(target, namespace, name), token)
    if namespace or name:
        raise UsageError("--namespace and --endpoint find a handler's endpoint.", "Leave them out when you give a URL.")
    url = parse_url(target)
    remember(url.password)
    endpoint = own_endpoint(target)
    if endpoint is None:
        return Destination(target, origin(url) + url.path.rstrip("/"), token)
    return replace(_at_endpoint(endpoint, token), url=target)


def _named_token(variable: str | None) -> str | None:
    if not variable:
        return None
    token = env.read(variable)
    if not token:
        raise UsageError("The variable that --token-env names is not set.", "Give a variable's name, not the token.")
    remember(token)
    return token


def _at_endpoint(endpoint: InferenceEndpoint, token: str | None) -> Destination:
    title = f"{endpoint.namespace}/{endpoint.name}"
    if endpoint.status == "paused":
        fix = "Resume it in the dashboard, or deploy again."
        raise Failure(f"{title} is paused, and requests do not wake it.", fix, kind="paused")
    if endpoint.status == "failed":
        raise Failure(f"{title} failed to start.", "Read its logs in the dashboard, then deploy again or roll back.")
    if not endpoint.url:
        raise Failure(f"{title} has no URL yet, since it is still being made.", "Try again when it is running.")
    revision = endpoint.revision or "main"
    scaling = endpoint.raw.get("compute", {}).get("scaling", {})
    return Destination(
        endpoint.url, f"{title} at {revision[:12]}", token or hub.token(), scaling.get("maxReplica") or 1
    )
