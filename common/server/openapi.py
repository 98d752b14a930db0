"""An OpenAPI 3.1 document for a handler: the platform's routes, and what our own server adds to them."""

from collections.abc import Mapping
from typing import Any

from . import rules

Schema = dict[str, Any]

REF = "#/components/schemas/{model}"
ERRORS = {
    "400": "The request is refused.",
    "401": "The key is missing or wrong.",
    "403": "The Host or Origin is not allowed.",
    "413": "The body is over the limit.",
    "429": "The queue is full. See Retry-After.",
    "500": "The handler failed.",
    "503": "The model is loading, has failed, or is stopping.",
}


def platform_document(
    name: str, summary: str, interface: Schema | None, examples: Mapping[str, Any], version: str
) -> Schema:
    """`interface` is what `Endpoint.describe` gives. Without one, any `inputs` and any reply are allowed."""
    bodies = {
        rules.JSON: {
            "schema": _ref("Request"),
            "examples": {key: {"value": body} for key, body in examples.items()},
        },
        **{content_type: {} for content_type in _raw_types(interface)},
    }
    predict = {
        "summary": "Answer a request",
        "requestBody": {"required": True, "content": bodies},
        "responses": {
            "200": _response("The handler's reply.", rules.JSON, _ref("Response")),
            "400": _response("The server or the handler refused the request, or failed.", rules.JSON, _ref("Error")),
        },
    }
    error = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}
    plain = {"Request": {"type": "object", "properties": {"inputs": {}}, "required": ["inputs"]}, "Response": {}}
    schemas = _schemas(interface) if interface else plain
    description = interface.get("doc", "") if interface else ""
    return {
        "openapi": "3.1.0",
        "info": {"title": name, "summary": summary, "description": description, "version": version},
        "paths": {
            "/": {"post": predict, "get": _text("Health")},
            "/predict": {"post": predict},
            "/health": {"get": _text("Health")},
            "/metrics": {"get": _text("Requests running and waiting")},
        },
        "components": {"schemas": schemas | {"Error": error}},
    }


def own_document(name: str, summary: str, interface: Schema | None, *, keyed: bool) -> Schema:
    document = platform_document(name, summary, interface, {}, "1")
    paths, components = document["paths"], document["components"]
    errors = {status: _response(meaning, rules.JSON, _ref("Error")) for status, meaning in ERRORS.items()}

    responses = paths["/"]["post"]["responses"]  # /predict has the same object.
    responses |= errors
    responses["200"]["content"]["text/event-stream"] = {}
    stream = {"type": ["boolean", "null"], "description": "Reply with server-sent events."}
    components["schemas"]["Request"]["properties"]["stream"] = stream

    offer = _response("What the server offers.", rules.JSON, {"type": "object"})
    paths["/info"] = {"get": {"summary": "What the server offers", "responses": {"200": offer}}}
    paths["/metrics"] = {"get": _text("Metrics for Prometheus")}
    for path in ("/info", "/metrics"):
        paths[path]["get"]["responses"]["401"] = errors["401"]
    paths["/live"] = {"get": _text("Liveness: 503 only when a restart would help")}
    for path in ("/", "/health", "/live"):
        paths[path]["get"]["responses"]["503"] = errors["503"]
        paths[path]["get"]["security"] = []
    if keyed:
        components["securitySchemes"] = {
            "bearer": {"type": "http", "scheme": "bearer"},
            "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
        }
        document["security"] = [{"bearer": []}, {"header": []}]
    return document


def _raw_types(interface: Schema | None) -> list[str]:
    """The content types, other than JSON, that the handler has a field for."""
    media = {"image", "audio"}
    if interface:
        media = {field.get("x-media") for field in interface["request"]["properties"].values()}
    types: list[str] = []
    if "image" in media:
        types += rules.IMAGE_TYPES
    if "audio" in media:
        types += rules.AUDIO_TYPES
    return types


def _schemas(interface: Schema) -> dict[str, Schema]:
    declared = interface["request"]["properties"]
    # A required field may stand in any of three places, so no one of them can require it.
    required = ", ".join(f"`{name}`" for name in interface["request"]["required"])
    fields = {"type": "object", "properties": declared, "description": f"Required: {required or 'none'}."}
    bare = [field for field in declared.values() if field.get("x-bare")]
    batch = {"type": "array", "items": _ref("Item"), "minItems": 1, "description": "A batch."}
    replies = {"type": "array", "items": _ref("Reply"), "description": "One reply an item, in order."}
    response: Schema = {"anyOf": [_ref("Reply"), replies]}
    if "warnings" not in interface["reply"]:
        response = {}  # The handler shapes it.
    elif interface["always_list"]:
        response = replies
    return {
        "Fields": fields,
        "Item": {"anyOf": [_ref("Fields"), *bare]},
        "Request": {
            "type": "object",
            "properties": {"inputs": {"anyOf": [_ref("Item"), batch]}, "parameters": _ref("Fields")},
            "required": ["inputs"],
        },
        "Reply": {
            "type": "object",
            "properties": {key: {"description": text} for key, text in interface["reply"].items()},
        },
        "Response": response,
    }


def _ref(name: str) -> Schema:
    return {"$ref": REF.format(model=name)}


def _response(description: str, content_type: str, schema: Schema) -> Schema:
    return {"description": description, "content": {content_type: {"schema": schema}}}


def _text(summary: str) -> Schema:
    return {"summary": summary, "responses": {"200": _response(summary, "text/plain", {"type": "string"})}}
