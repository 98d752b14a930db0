"""OpenAI's routes. Each turns a call into an ordinary request to the handler, and its reply into OpenAI's form.

To add one, give it a module with a `Form` and an `Api`, and list that in `APIS`. Its OpenAPI path follows from them.
"""

from typing import Any

from starlette.routing import Route

from ...fields import schema, specs
from ..openapi import ERRORS, REF, Schema
from ..rules import JSON
from ..service import Service
from . import chat, completions, embeddings, models, responses, tokens, transcriptions
from .forms import Api

APIS: tuple[Api[Any], ...] = (
    chat.API,
    responses.API,
    completions.API,
    embeddings.API,
    transcriptions.API,
    tokens.TOKENIZE,
    tokens.DETOKENIZE,
    tokens.INFO,
)
ROUTES = [
    Route(models.PATH, models.list_models),
    Route(models.PATH + "/{name:path}", models.show_model),
    *(Route(api.path, api.respond, methods=[api.verb]) for api in APIS),
]


def owns(path: str) -> bool:
    """Whether an error on this path has OpenAI's form."""
    return path.startswith("/v1/") or any(api.path == path for api in APIS)


def describe(service: Service) -> tuple[Schema, Schema]:
    """The OpenAPI paths of the routes that a handler has turned on, and the schemas that those refer to."""
    paths = {models.PATH: {"get": _operation("The names that `model` may hold", {JSON: _body_with("data")})}}
    schemas: Schema = {}
    for api in APIS:
        if not api.is_on(service):
            continue
        replies = {JSON: _body_with(*api.reply_keys)} | dict.fromkeys(api.other_replies, Schema())
        operation = _operation(api.summary, replies)
        if api.verb == "POST":
            form = api.form.model_json_schema(mode="serialization", ref_template=REF)
            schemas |= form.pop("$defs", {})
            form["properties"] = _extra_body(service, api) | form["properties"]
            operation["requestBody"] = {"required": True, "content": {api.form.content_type: {"schema": form}}}
        paths[api.path] = {api.verb.lower(): operation}
    return paths, schemas


def _extra_body(service: Service, api: Api[Any]) -> Schema:
    """The handler's own fields, but for the input, which the route fills in."""
    return {spec.name: schema(spec) for spec in specs(service.parser(api.path).cls) if not spec.bare}


def _operation(summary: str, replies: Schema) -> Schema:
    error = _body_with("error")
    error["schema"]["properties"] = {"error": _body_with("message", "type", "param", "code")["schema"]}
    responses = {"200": {"description": "OpenAI's reply.", "content": replies}}
    for status, meaning in (ERRORS | {"404": "There is no such model."}).items():
        responses[status] = {"description": meaning, "content": {JSON: error}}
    return {"summary": summary, "responses": responses}


def _body_with(*keys: str) -> Schema:
    return {"schema": {"type": "object", "required": list(keys)}}
