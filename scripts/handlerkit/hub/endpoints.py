"""Finding an endpoint through the Inference Endpoints API, by its handler or by its URL."""

import argparse
import json
import re
from collections.abc import Iterator
from urllib.parse import urlsplit

import httpx2
from huggingface_hub import InferenceEndpoint, constants

from ..common import env
from ..errors import Failure, UsageError
from ..workspace import Handler
from .client import Hub
from .retry import Refused, retry

API_VARIABLE = "HANDLERKIT_ENDPOINTS_API"
HOSTED_HUB = "https://huggingface.co"
HOSTED_API = "https://api.endpoints.huggingface.cloud/v2"
NEEDS_PERMISSION = "Use a token that may manage Inference Endpoints there, on an account with a payment method."
LOOPBACK = ("127.0.0.1", "::1", "localhost")


def add_endpoint_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--namespace",
        metavar="NS",
        help="the user or organisation (default: the owner in the manifest's repo, else the token's user)",
    )
    parser.add_argument("--endpoint", metavar="NAME", help="the endpoint's name (default: from the manifest)")
    parser.add_argument("--stage", metavar="NAME", help="the endpoint that [stages.NAME] in the manifest describes")


def connect() -> Hub:
    """A Hub whose client reaches the right Endpoints API. The client does not apply HF_ENDPOINT to that."""
    url = env.read(API_VARIABLE)
    if url:
        if not re.match(r"https?://[^/]", url):
            raise UsageError(f"{API_VARIABLE} is {url!r}, which is not a URL.", f"Write it like {HOSTED_API}.")
        constants.INFERENCE_ENDPOINTS_ENDPOINT = url.rstrip("/")
    elif constants.ENDPOINT != HOSTED_HUB and constants.INFERENCE_ENDPOINTS_ENDPOINT == HOSTED_API:
        raise Failure(
            f"HF_ENDPOINT points at {constants.ENDPOINT}, but endpoints would be managed, and billed, on the hosted "
            "service.",
            f"Set {API_VARIABLE} to the API that goes with that Hub, or to {HOSTED_API} if you mean that one.",
        )
    hub = Hub()
    hub.require_token()
    return hub


def endpoint_address(
    hub: Hub, handler: Handler, namespace: str | None = None, name: str | None = None
) -> tuple[str, str]:
    """The namespace and the name."""
    if name is None:
        name = handler.endpoint_name
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]*", name):
        raise UsageError(
            f"{name!r} cannot name an endpoint.",
            "Give lower-case letters, digits and hyphens, "
            "with --endpoint or as `name` under [deploy] in endpoint.toml.",
        )
    if namespace is None:
        namespace = (handler.manifest.repo or "").rpartition("/")[0] or hub.account["name"]
    if not re.fullmatch(r"\w[\w.-]*", namespace):
        raise UsageError(f"{namespace!r} is not a namespace.", "Give the name of a user or an organisation.")
    return namespace, name


def get_endpoint(hub: Hub, namespace: str, name: str) -> InferenceEndpoint | None:
    try:
        return retry(lambda: hub.api.get_inference_endpoint(name, namespace=namespace))
    except Refused as error:
        if error.status == 404:
            return None
        raise Failure(f"Cannot read the endpoints of {namespace} ({error}).", NEEDS_PERMISSION) from error


def find_endpoint(
    handler: Handler, namespace: str | None = None, name: str | None = None, hub: Hub | None = None
) -> InferenceEndpoint:
    hub = hub or connect()
    namespace, name = endpoint_address(hub, handler, namespace, name)
    endpoint = get_endpoint(hub, namespace, name)
    if endpoint is None:
        raise Failure(
            f"There is no endpoint {namespace}/{name}.",
            f"Make it with `handlerkit deploy {handler.arguments}`, or name another with --namespace and --endpoint.",
        )
    return endpoint


def own_endpoint(url: str) -> InferenceEndpoint | None:
    """The endpoint at this URL, if the API lists it for the token's user or their organisations. In doubt, None."""
    wanted = parse_url(url)
    try:
        hub = connect()
        if wanted.host in LOOPBACK and urlsplit(constants.INFERENCE_ENDPOINTS_ENDPOINT).hostname not in LOOPBACK:
            return None  # No need to ask a remote service about this machine.
        for owner in [hub.account, *hub.account.get("orgs", [])]:
            for endpoint in _list_endpoints(hub, owner["name"]):
                if endpoint.url and origin(parse_url(endpoint.url)) == origin(wanted):
                    return endpoint
    except (Failure, OSError):
        pass
    return None


def _list_endpoints(hub: Hub, namespace: str) -> Iterator[InferenceEndpoint]:
    """The client's own call stops at the first page."""
    url = f"{constants.INFERENCE_ENDPOINTS_ENDPOINT}/endpoint/{namespace}"
    query: dict[str, str] = {}
    followed = set()
    while True:
        try:
            page = json.loads(hub.request("GET", url, params=query))
        except Refused:
            return  # A member need not be allowed to see an organisation's endpoints.
        for raw in page["items"]:
            yield InferenceEndpoint.from_raw(raw, namespace=namespace, api=hub.api)
        cursor = page.get("nextCursor")
        if not cursor or cursor in followed:
            return
        followed.add(cursor)
        query = {"cursor": cursor}


def parse_url(text: str) -> httpx2.URL:
    try:
        url = httpx2.URL(text.strip())
        if url.scheme in ("http", "https") and url.host:
            return url
    except httpx2.InvalidURL:
        pass
    raise UsageError(f"{text!r} is not an endpoint's URL.", "Write it as https://host, or http://127.0.0.1:8000.")


def origin(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"
