"""The routes of others' APIs, most of them OpenAI's. Each turns a call into an ordinary request, and the reply back.

To add one, give it a module with a `Form` and an `Api`, and list that in `APIS`. Its OpenAPI path follows from them.
"""

from typing import Any

from starlette.routing import Route

from ...fields import schema, specs
from ..openapi import ERRORS, REF, Schema
from ..replies import HttpError
from ..rules import JSON
from ..service import Service
from . import chat, completions, embeddings, models, rerank, responses, tokens, transcriptions
from .forms import Api, error_body

APIS: tuple[Api[Any], ...] = (
    chat.API,
    responses.API,
    completions.API,
    embeddings.API,
    embeddings.TEI,
    transcriptions.API,
    transcriptions.TRANSLATIONS,
    *rerank.APIS,
    tokens.TOKENIZE,
    tokens.DETOKENIZE,
    tokens.INFO,
)
ROUTES = [
    Route(models.PATH, models.list_models),
    Route(models.PATH + "/{name:path}", models.show_model),
    *(Route(api.path, api.respond, methods=[api.verb]) for api in APIS),
]


def error_body_on(path: str, error: HttpError) -> dict[str, Any] | None:
    """The error as the clients of this path's API read it. None for a path of our own."""
    for api in APIS:
        if api.path == path:
            return api.error_body(error)
    return error_body(error) if path.startswith("/v1/") else None


def describe(service: Service) -> tuple[Schema, Schema]:
    """The OpenAPI paths of the routes that a handler has turned on, and the schemas that those refer to."""
    listing = _operation(models.PATH, "The names that `model` may hold", {JSON: _body_with("data")})
    paths = {models.PATH: {"get": listing}}
    schemas: Schema = {}
    for api in APIS:
        if not api.is_on(service):
            continue
        replies = {JSON: _body_with(*api.reply_keys)} | dict.fromkeys(api.other_replies, Schema())
        operation = _operation(api.path, api.summary, replies)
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


def _operation(path: str, summary: str, replies: Schema) -> Schema:
    error = {"schema": _schema_like(error_body_on(path, HttpError(400, "")))}
    responses = {"200": {"description": "The reply.", "content": replies}}
    for status, meaning in (ERRORS | {"404": "There is no such model."}).items():
        responses[status] = {"description": meaning, "content": {JSON: error}}
    return {"summary": summary, "responses": responses}


def _body_with(*keys: str) -> Schema:
    if not keys:
        return {"schema": {"type": "array"}}
    return {"schema": {"type": "object", "required": list(keys)}}


def _schema_like(example: Any) -> Schema:
    if not isinstance(example, dict):
        return {}
    properties = {key: _schema_like(value) for key, value in example.items()}
    return {"type": "object", "required": list(example), "properties": properties}
