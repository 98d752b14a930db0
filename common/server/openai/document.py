"""The OpenAPI paths of the routes that a handler has turned on."""

from typing import Any, get_args

from ..openapi import ERRORS, Schema
from ..rules import JSON
from . import chat, embeddings, models, transcriptions
from .offer import offers

_TEXT = {"type": "string"}
_FLAG = {"type": "boolean"}


def openapi_paths(handler: Any) -> Schema:
    paths: Schema = {models.PATH: {"get": _operation("The names that `model` may hold", {JSON: _has("data")})}}
    if offers(handler, chat.METHOD):
        paths[chat.PATH] = {"post": _chat(handler.describe()["request"]["properties"])}
    if offers(handler, embeddings.METHOD):
        paths[embeddings.PATH] = {"post": _embeddings()}
    if offers(handler, transcriptions.METHOD):
        paths[transcriptions.PATH] = {"post": _transcriptions()}
    return paths


def _chat(fields: Schema) -> Schema:
    message = _object({"role": {"enum": ["system", "developer", "user", "assistant"]}, "content": {}}, "role")
    properties = fields | {
        "model": _TEXT,
        "messages": {"type": "array", "items": message, "minItems": 1},
        "stream": _FLAG,
        "stream_options": _object({"include_usage": _FLAG}),
    }
    if "max_new_tokens" in properties:
        properties["max_tokens"] = properties.pop("max_new_tokens")
    replies = {JSON: _has("id", "model", "choices"), "text/event-stream": {}}
    return _operation("Answer a conversation", replies, {JSON: {"schema": _object(properties, "messages")}})


def _embeddings() -> Schema:
    properties = {
        "model": _TEXT,
        "input": {"anyOf": [_TEXT, {"type": "array", "items": _TEXT, "minItems": 1}]},
        "encoding_format": {"enum": ["float", "base64"]},
        "dimensions": {"type": "integer", "minimum": 1},
    }
    return _operation("Embed texts", {JSON: _has("data", "usage")}, {JSON: {"schema": _object(properties, "input")}})


def _transcriptions() -> Schema:
    properties = {
        "model": _TEXT,
        "file": {"type": "string", "format": "binary"},
        "language": _TEXT,
        "response_format": {"enum": list(get_args(transcriptions.Format))},
        "timestamp_granularities[]": {"type": "array", "items": {"enum": ["segment", "word"]}},
    }
    form = {"multipart/form-data": {"schema": _object(properties, "file")}}
    return _operation("Transcribe a sound", {JSON: _has("text"), "text/plain": {}}, form)


def _operation(summary: str, replies: Schema, bodies: Schema | None = None) -> Schema:
    error = _object({"error": _has("message", "type", "param", "code")["schema"]}, "error")
    responses = {"200": {"description": "OpenAI's reply.", "content": replies}}
    for status, meaning in (ERRORS | {"404": "There is no such model."}).items():
        responses[status] = {"description": meaning, "content": {JSON: {"schema": error}}}
    operation: Schema = {"summary": summary, "responses": responses}
    if bodies:
        operation["requestBody"] = {"required": True, "content": bodies}
    return operation


def _object(properties: Schema, *required: str) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def _has(*keys: str) -> Schema:
    return {"schema": _object({}, *keys)}
