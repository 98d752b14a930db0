"""/v1/models, and what the `model` of a call chooses."""

import re
import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from ...fields import show
from ..replies import json_response
from ..service import Service
from .errors import BadParameter
from .offer import offers

PATH = "/v1/models"
STARTED = int(time.time())

# What clients and their documentation send where a server has only one model.
_PLACEHOLDER = re.compile(r"|-|default|dummy|model|tgi|gpt-.*|https?://.*")


async def list_models(request: Request) -> Response:
    service: Service = request.app.state.service
    return json_response({"object": "list", "data": [_model(name) for name in _names(service)]})


async def show_model(request: Request) -> Response:
    service: Service = request.app.state.service
    name = request.path_params["name"]
    if name not in _names(service):
        raise _not_found(service, name)
    return json_response(_model(name))


def choose(service: Service, name: str | None) -> tuple[str, dict[str, Any]]:
    """The name for the reply, and the fields that it sets."""
    choices = _choices(service)
    if name in choices:
        return name, choices[name]
    own_names = (service.name, service.handler.manifest.repo)
    if choices and name not in own_names and not _PLACEHOLDER.fullmatch(name or ""):
        raise _not_found(service, name)
    return service.name, {}


def _choices(service: Service) -> dict[str, dict[str, Any]]:
    if not offers(service.handler, "chat_models"):
        return {}
    return dict(service.handler.chat_models())


def _names(service: Service) -> list[str]:
    return list(dict.fromkeys([service.name, *_choices(service)]))


def _model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": STARTED, "owned_by": "handlerkit"}


def _not_found(service: Service, name: str | None) -> BadParameter:
    fix = f"Send one of {_names(service)}."
    return BadParameter("model", f"There is no model {show(name)}.", fix, kind="model_not_found", status=404)
