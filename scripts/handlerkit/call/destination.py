"""Where `call` sends its requests, and which token goes with them."""

import argparse
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace

from huggingface_hub import InferenceEndpoint

from .. import hub, output
from ..common import env
from ..errors import Failure, RequestFailed, UsageError
from ..hub.endpoints import connect, find_endpoint, get_endpoint, origin, own_endpoint, parse_url
from ..hub.prices import price_per_hour, replicas_of
from ..redact import remember
from ..workspace import Handler
from .sender import Sender
from .workload import Workload

API_KEY = "API_KEY"


@dataclass(frozen=True)
class Destination:
    url: str
    label: str  # It holds no password or key.
    token: str | None = field(repr=False)
    max_replicas: int = 1
    api_key: str | None = field(default=None, repr=False)
    endpoint: InferenceEndpoint | None = None  # If it is one of the user's.

    def connect(self, wait: float, timeout: float) -> Sender:
        return Sender(self.url, token=self.token, api_key=self.api_key, wait=wait, timeout=timeout)

    def wake(self, sender: Sender, workload: Workload) -> None:
        """Send an endpoint that is not running one line, so that its start is not measured as latency and cost."""
        if self.endpoint is None or self.endpoint.status == "running":
            return
        output.note(f"Waking {self.label} with a request that is not timed")
        with suppress(RequestFailed):
            sender.post(*workload.attachments.encode(workload.first))

    def bill(self) -> tuple[float, int] | None:
        """One replica's price an hour, and how many run now, which a load may have changed. None if not known."""
        if self.endpoint is None:
            return None
        client = connect()
        price = price_per_hour(client, self.endpoint)
        if price is None:
            return None
        now = None
        with suppress(Failure):
            now = get_endpoint(client, self.endpoint.namespace, self.endpoint.name)
        return price, max(1, replicas_of(now or self.endpoint))


def add_token_option(parser: argparse.ArgumentParser) -> None:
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
        found = find_endpoint(target, namespace, name)
        _require_handler(found)
        return _at_endpoint(found, token)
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


def _require_handler(endpoint: InferenceEndpoint) -> None:
    if "vLLM" in (endpoint.raw.get("model", {}).get("image") or {}):
        problem = f"{endpoint.namespace}/{endpoint.name} runs vLLM, which takes only OpenAI's requests."
        route = f"{endpoint.url}/v1/chat/completions"
        fix = f"Use the openai client, or send such bodies to the URL {route}. GET /v1/models names its `model`."
        raise Failure(problem, fix, kind="vllm")


def _at_endpoint(endpoint: InferenceEndpoint, token: str | None) -> Destination:
    title = f"{endpoint.namespace}/{endpoint.name}"
    if endpoint.status == "paused":
        fix = "Start it with `handlerkit resume`, or deploy again."
        raise Failure(f"{title} is paused, and requests do not wake it.", fix, kind="paused")
    if endpoint.status == "failed":
        raise Failure(f"{title} failed to start.", "Read `handlerkit logs`, then deploy again or roll back.")
    if not endpoint.url:
        raise Failure(f"{title} has no URL yet, since it is still being made.", "Try again when it is running.")
    revision = endpoint.revision or "main"
    scaling = endpoint.raw.get("compute", {}).get("scaling", {})
    label, max_replicas = f"{title} at {revision[:12]}", scaling.get("maxReplica") or 1
    return Destination(endpoint.url, label, token or hub.token(), max_replicas, _api_key(endpoint), endpoint)


def _api_key(endpoint: InferenceEndpoint) -> str | None:
    """This shell's, for an endpoint that was given one."""
    model = endpoint.raw.get("model", {})
    if not any(API_KEY in (model.get(variables) or {}) for variables in ("secrets", "env")):
        return None
    key = env.read(API_KEY)
    remember(key)
    return key
