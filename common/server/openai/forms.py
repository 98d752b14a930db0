"""What the routes of others' APIs share: reading a call's parameters, refusing one by name, and an error's form."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

import orjson
from pydantic import BaseModel, BeforeValidator, ValidationError, model_validator
from starlette.requests import Request
from starlette.responses import Response

from ...endpoint import Endpoint
from ...fields import misspelt, show
from ...hosting.private import Forwarder
from .. import rules
from ..replies import HttpError
from ..service import Service, service_of

ANY_CASE = BeforeValidator(lambda sent: sent.strip().lower() if isinstance(sent, str) else sent)


class Form(BaseModel, extra="allow"):
    """The parameters that a route reads itself. A refusal says "Send DESCRIPTION.", so each needs a description.

    Any other parameter goes to the handler if its request declares it, and else is refused, but for these two tables.
    """

    ignored: ClassVar[tuple[str, ...]] = ()  # They cannot change the reply.
    neutral: ClassVar[dict[str, list[Any]]] = {}  # Accepted with these values alone, which ask for nothing.
    content_type: ClassVar[str] = rules.JSON

    @classmethod
    async def read(cls, request: Request, raw: bytes) -> Self:
        return await rules.off_loop(len(raw), lambda: cls.model_validate(_json_object(raw)))

    def handler_fields(self, declared: set[str]) -> dict[str, Any]:
        fields = {}
        for name, value in (self.model_extra or {}).items():
            if name in declared:
                fields[name] = value
            elif name not in self.ignored and value not in self.neutral.get(name, []):
                raise self._unsupported(name, value, declared)
        return fields

    def _unsupported(self, name: str, value: Any, declared: set[str]) -> HttpError:
        if name in self.neutral:
            fix = f"Leave it out, or send {json.dumps(self.neutral[name][0])}."
            return unsupported(name, f"{name} is {show(value)}, which", fix)
        nearest = misspelt(name, [*declared, *type(self).model_fields])
        fix = f"The nearest is {nearest!r}." if nearest else "Leave it out."
        return unsupported(name, f"{show(name)} is a parameter that", fix)

    @model_validator(mode="wrap")
    @classmethod
    def _refuse_by_name(cls, sent: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(sent, dict):
            return validate(sent)  # The form around this one names it.
        sent = {name: value for name, value in sent.items() if value is not None}
        try:
            return validate(sent)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
        fix = f"Send {cls.model_fields[name].description}."
        if name not in sent:
            raise BadParameter(name, f"{name} is missing.", fix, kind="missing_required_parameter")
        raise BadParameter(name, f"{name} is {show(sent[name])}.", fix)


def error_body(error: HttpError) -> dict[str, Any]:
    name = error.name if isinstance(error, BadParameter) else None
    return {"error": {"message": str(error), "type": _type(error.status), "param": name, "code": error.kind}}


def tei_error_body(error: HttpError) -> dict[str, Any]:
    """As Text Embeddings Inference writes one."""
    error_type = {429: "Overloaded", 500: "Backend", 503: "Unhealthy"}.get(error.status, "Validation")
    return {"error": str(error), "error_type": error_type, "kind": error.kind}


FormT = TypeVar("FormT", bound=Form)


@dataclass(frozen=True, kw_only=True)
class Api(Generic[FormT]):
    """One route that reaches the handler."""

    path: str
    verb: str = "POST"
    method: str | None = None  # A handler turns the route on with an operation for the path, or else by having this.
    form: type[FormT]
    answer: Callable[[Service, Request, FormT], Awaitable[Response]]
    error_body: Callable[[HttpError], dict[str, Any]] = error_body
    summary: str  # This and the rest are for OpenAPI.
    reply_keys: tuple[str, ...]  # None of them, for a reply that is a list.
    other_replies: tuple[str, ...] = ()  # Content types beside JSON.

    def is_on(self, service: Service) -> bool:
        if self.path in service.queue.operations:
            return True
        return self.method is not None and offers(service.handler, self.method)

    async def respond(self, request: Request) -> Response:
        service = service_of(request)
        if not self.is_on(service):
            fix = f"An `Endpoint` turns it on with the method `{self.method or 'api_operations'}`."
            if isinstance(service.handler, Forwarder):
                fix = "It runs in a private runtime. Unset HANDLER_RUNTIME, or install its packages beside the server."
            raise HttpError(404, f"This handler does not answer {self.path}.", fix, kind="no-route")
        is_json = self.form.content_type == rules.JSON
        form = await self.form.read(request, await service.read(request, is_json=is_json))
        return await self.answer(service, request, form)


def offers(handler: Any, method: str) -> bool:
    """A forwarder has the methods, but the model that they read is in another process."""
    return isinstance(handler, Endpoint) and not isinstance(handler, Forwarder) and hasattr(handler, method)


class BadParameter(HttpError):
    def __init__(self, name: str, problem: str, fix: str, *, kind: str = "invalid_value", status: int = 400) -> None:
        super().__init__(status, problem, fix, kind=kind)
        self.name = name


def unsupported(name: str, subject: str, fix: str = "Leave it out.") -> BadParameter:
    return BadParameter(name, f"{subject} this server does not honour.", fix, kind="unsupported_parameter")


def bad_reply(route: str, needed: str) -> HttpError:
    problem = f"The handler's reply lacks {needed}, which {route} needs."
    return HttpError(500, problem, "Add that to what the handler returns.", kind="bad-reply")


def _type(status: int) -> str:
    if status >= 500:
        return "server_error"
    if status == 429:
        return "rate_limit_error"
    return "invalid_request_error"


def _json_object(raw: bytes) -> dict[str, Any]:
    try:
        body = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        raise HttpError(400, f"The body is not valid JSON: {error}.", "Correct it there.", kind="bad-json") from None
    if not isinstance(body, dict):
        raise HttpError(400, f"The body is {show(body)}.", "Send an object of parameters.", kind="bad-json")
    return body
