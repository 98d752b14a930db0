"""Which routes a handler has turned on."""

from typing import Any

from starlette.requests import Request

from ...endpoint import Endpoint
from ...hosting.private import Forwarder
from ..replies import HttpError
from ..service import Service


def offers(handler: Any, method: str) -> bool:
    """A forwarder has the methods, but the model that they read is in another process."""
    return isinstance(handler, Endpoint) and not isinstance(handler, Forwarder) and hasattr(handler, method)


def service_offering(request: Request, method: str) -> Service:
    service: Service = request.app.state.service
    if offers(service.handler, method):
        return service
    fix = f"An `Endpoint` turns it on with the method `{method}`."
    if isinstance(service.handler, Forwarder):
        fix = "It runs in a private runtime. Unset HANDLER_RUNTIME, or install its packages beside the server."
    raise HttpError(404, f"This handler does not answer {request.scope['path']}.", fix, kind="no-route")
