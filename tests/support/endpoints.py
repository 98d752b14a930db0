"""An Inference Endpoints API on loopback. Its endpoints really serve their repo, at their revision.

with Hub() as hub, Endpoints(hub) as cloud:
    cli("deploy", "teapot", "--yes", env=cloud.environ())  # Or `cloud.patch(monkeypatch)` in this process.
    endpoint = cloud["tester/teapot"]  # It has `url`, `state`, `settings`, `requests`, `sleep()` and `pause()`.
"""

import copy

from .endpoint_operations import Operations
from .hosted import HostedEndpoint
from .hub import WRITE_TOKEN, account, require_write
from .loopback import Refusal, Service, route

INSTANCE_TYPES = ("intel-", "nvidia-")
GEO_REGIONS = {"us": "us-east-1", "eu": "eu-west-1"}
WHOLE = ("env", "secrets", "image", "measure")
ONE = "/v2/endpoint/([^/]+)/([^/]+)"


class Endpoints(Operations, Service):
    """An update replaces each of `WHOLE`. Names put in `lose` vanish from the next request that has them."""

    page_size = 20
    types = ("private", "authenticated", "public")

    def __init__(self, hub):
        super().__init__()
        self.hub, self.endpoints, self.lose = hub, {}, set()

    def __getitem__(self, address):
        return self.endpoints[address]

    def environ(self, token=WRITE_TOKEN):
        return self.hub.environ(token) | {"HANDLERKIT_ENDPOINTS_API": f"{self.url}/v2"}

    def patch(self, monkeypatch, token=WRITE_TOKEN):
        from huggingface_hub import constants

        self.hub.patch(monkeypatch, token)
        monkeypatch.setenv("HANDLERKIT_ENDPOINTS_API", f"{self.url}/v2")
        monkeypatch.setattr(constants, "INFERENCE_ENDPOINTS_ENDPOINT", f"{self.url}/v2")

    def close(self):
        super().close()
        for endpoint in self.endpoints.values():
            endpoint.close()

    @route("GET", "/v2/endpoint/([^/]+)")
    def _list(self, request, namespace):
        _require_member(request, namespace)
        items = [each.describe() for each in self.endpoints.values() if each.namespace == namespace]
        start = int(request.query.get("cursor", 0))
        end = start + self.page_size
        return {"items": items[start:end], "nextCursor": str(end) if end < len(items) else None}

    @route("POST", "/v2/endpoint/([^/]+)")
    def _create(self, request, namespace):
        require_write(request, namespace)
        settings = self._accept(request.json)
        if settings["type"] not in self.types:
            raise Refusal(400, "Bad Request: this type is not available")
        if len(settings["name"]) > 32:
            raise Refusal(400, "Bad Request: the name is too long")
        _place(settings)
        if (address := f"{namespace}/{settings['name']}") in self.endpoints:
            raise Refusal(409, f"Conflict: endpoint name already exists: {settings['name']}")
        self.endpoints[address] = HostedEndpoint(self.hub, namespace, settings)
        return self[address].describe()

    @route("GET", ONE)
    def _get(self, request, namespace, name):
        return self._open(request, namespace, name).describe()

    @route("PUT", ONE)
    def _update(self, request, namespace, name):
        endpoint = self._open(request, namespace, name, write=True)
        settings = _merge(copy.deepcopy(endpoint.settings), request.json)
        return endpoint.update(self._accept(settings | {"type": endpoint.settings["type"]}))

    @route("DELETE", ONE)
    def _delete(self, request, namespace, name):
        self._open(request, namespace, name, write=True).close()
        del self.endpoints[f"{namespace}/{name}"]
        return {}

    @route("POST", f"{ONE}/(pause|resume|scale-to-zero)")
    def _act(self, request, namespace, name, action):
        endpoint = self._open(request, namespace, name, write=True)
        if action == "resume" and endpoint.state != "paused":
            raise Refusal(400, "Bad Request: the endpoint is already running")
        {"pause": endpoint.pause, "resume": endpoint.start, "scale-to-zero": endpoint.sleep}[action]()
        return endpoint.describe()

    def _open(self, request, namespace, name, *, write=False):
        (require_write if write else _require_member)(request, namespace)
        if f"{namespace}/{name}" not in self.endpoints:
            raise Refusal(404, f"Not Found: no endpoint {name}")
        return self[f"{namespace}/{name}"]

    def _accept(self, settings):
        model = settings["model"]
        if not settings["compute"]["instanceType"].startswith(INSTANCE_TYPES):
            # It quotes the request, secrets and all, as a careless validator would.
            raise Refusal(400, f"Bad Request: the instance is not available: {settings}")
        idle = settings["compute"]["scaling"].get("scaleToZeroTimeout")
        if idle is not None and not 15 <= idle <= 2880:
            raise Refusal(400, "Bad Request: scaleToZeroTimeout must be between 15 and 2880")
        repo = self.hub.repos.get(model["repository"])
        if not (repo and (commit := repo.at(model.get("revision") or "main"))):
            raise Refusal(400, "Bad Request: no such repository or revision")
        model["revision"] = commit.sha
        [image] = model["image"].values()
        for values in (model.setdefault("env", {}), model.setdefault("secrets", {}), image):
            for name in self.lose & values.keys():
                self.lose.remove(name)
                del values[name]
        return settings


def _place(settings):
    """A `provider` names a cloud's own region. Without one, the service chooses within `geoRegion`."""
    if settings.get("provider", {}).get("region") in GEO_REGIONS:
        raise Refusal(400, "Bad Request: the vendor has no such region")
    region = GEO_REGIONS[settings["compute"].get("geoRegion", "us")]
    settings.setdefault("provider", {"vendor": "aws", "region": region})


def _require_member(request, namespace):
    user, orgs, _ = account(request, required=True)
    if namespace not in (user, *orgs):
        raise Refusal(403, f"Forbidden: you are not a member of {namespace}")


def _merge(settings, update):
    for key, value in update.items():
        nested = isinstance(value, dict) and key not in WHOLE
        settings[key] = _merge(settings.get(key, {}), value) if nested else value
    return settings
