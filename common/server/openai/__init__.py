"""OpenAI's routes. Each turns a call into an ordinary request to the handler, and its reply into OpenAI's form.

To add one, give it a module with a `Form` and an `Api`, and list that in `APIS`. Its OpenAPI path follows from them.
"""

from typing import Any

from starlette.routing import Route

from ..openapi import ERRORS, REF, Schema
from ..rules import JSON
from . import chat, embeddings, transcriptions
from .forms import Api, offers

APIS = (chat.API, embeddings.API, transcriptions.API)
ROUTES = [
    Route(chat.MODELS_PATH, chat.list_models),
    Route(chat.MODELS_PATH + "/{name:path}", chat.show_model),
    *(Route(api.path, api.respond, methods=["POST"]) for api in APIS),
]


def describe(handler: Any) -> tuple[Schema, Schema]:
    """The OpenAPI paths of the routes that a handler has turned on, and the schemas that those refer to."""
    paths = {chat.MODELS_PATH: {"get": _operation("The names that `model` may hold", {JSON: _body_with("data")})}}
    schemas: Schema = {}
    for api in APIS:
        if offers(handler, api.method):
            form = api.form.model_json_schema(mode="serialization", ref_template=REF)
            schemas |= form.pop("$defs", {})
            form["properties"] = _extra_body(handler) | form["properties"]
            paths[api.path] = {"post": _post(api, form)}
    return paths, schemas


def _extra_body(handler: Any) -> Schema:
    """The handler's own fields, but for the input, which the route fills in."""
    fields = handler.describe()["request"]["properties"]
    return {name: field for name, field in fields.items() if not field.get("x-bare")}


def _post(api: Api[Any], form: Schema) -> Schema:
    replies: Schema = {JSON: _body_with(*api.reply_keys)} | {content_type: {} for content_type in api.other_replies}
    body = {"required": True, "content": {api.form.content_type: {"schema": form}}}
    return _operation(api.summary, replies) | {"requestBody": body}


def _operation(summary: str, replies: Schema) -> Schema:
    error = _body_with("error")
    error["schema"]["properties"] = {"error": _body_with("message", "type", "param", "code")["schema"]}
    responses = {"200": {"description": "OpenAI's reply.", "content": replies}}
    for status, meaning in (ERRORS | {"404": "There is no such model."}).items():
        responses[status] = {"description": meaning, "content": {JSON: error}}
    return {"summary": summary, "responses": responses}


def _body_with(*keys: str) -> Schema:
    return {"schema": {"type": "object", "required": list(keys)}}
