"""/v1/models, and what a request's `model` chooses."""

import re
import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from ...fields import show
from ..replies import json_response
from ..service import Service, service_of
from .forms import BadParameter, offers

PATH = "/v1/models"
METHOD = "chat_models"
STARTED = int(time.time())
# What clients and their documentation send where a server has only one model.
_PLACEHOLDER = re.compile(r"|-|default|dummy|model|tgi|gpt-.*|https?://.*")


async def list_models(request: Request) -> Response:
    models = [_model(name) for name in _model_names(service_of(request))]
    return json_response({"object": "list", "data": models})


async def show_model(request: Request) -> Response:
    service = service_of(request)
    name = request.path_params["name"]
    if name not in _model_names(service):
        raise _not_found(service, name)
    return json_response(_model(name))


def choose(service: Service, name: str) -> tuple[str, dict[str, Any]]:
    """The name for the reply, and the fields that it sets."""
    choices = _model_choices(service)
    if name in choices:
        return name, choices[name]
    own_names = (service.name, service.handler.manifest.repo)
    if choices and name not in own_names and not _PLACEHOLDER.fullmatch(name):
        raise _not_found(service, name)
    return service.name, {}


def _model_choices(service: Service) -> dict[str, dict[str, Any]]:
    if not offers(service.handler, METHOD):
        return {}
    return dict(service.handler.chat_models())


def _model_names(service: Service) -> list[str]:
    return list(dict.fromkeys([service.name, *_model_choices(service)]))


def _model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": STARTED, "owned_by": "handlerkit"}


def _not_found(service: Service, name: str) -> BadParameter:
    fix = f"Send one of {_model_names(service)}."
    return BadParameter("model", f"There is no model {show(name)}.", fix, kind="model_not_found", status=404)
