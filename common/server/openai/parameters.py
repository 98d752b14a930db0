"""A call's parameters. A route takes those that it knows, and the rest must be fields of the handler's request."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import orjson
from starlette.requests import Request

from ...errors import Refusal
from ...fields import Spec, misspelt, show, specs
from .. import rules
from ..replies import HttpError
from ..service import Service
from .errors import UNSUPPORTED, BadParameter


class Parameters:
    def __init__(self, sent: Mapping[str, Any]) -> None:
        self._left = {name: value for name, value in sent.items() if value is not None}

    def take(self, name: str, type: Any = Any) -> Any:
        """The parsed value, or None if none was sent."""
        if name not in self._left:
            return None
        try:
            return Spec(type=type).parse(self._left.pop(name), name)
        except Refusal as refusal:
            raise BadParameter(name, refusal.problem, refusal.fix) from None

    def require(self, name: str, type: Any = Any) -> Any:
        if name not in self._left:
            raise BadParameter(name, f"{name} is missing.", "Send it.", kind="missing_required_parameter")
        return self.take(name, type)

    def ignore(self, names: Iterable[str]) -> None:
        for name in names:
            self._left.pop(name, None)

    def rename(self, name: str, field: str) -> None:
        if name not in self._left:
            return
        value = self._left.pop(name)
        if self._left.setdefault(field, value) != value:
            raise BadParameter(name, f"{name} differs from another limit of its kind.", "Send only one of them.")

    def allow_only(self, neutral: Mapping[str, list[Any]], declared: set[str]) -> None:
        """Clients often send a parameter with a value that asks for nothing. Any other value is refused."""
        for name, values in neutral.items():
            if name in declared or name not in self._left:
                continue
            value = self._left.pop(name)
            if value not in values:
                fix = f"Leave it out, or send {json.dumps(values[0])}."
                raise unsupported(name, f"{name} is {show(value)}, which", fix)

    def fields(self, declared: set[str]) -> dict[str, Any]:
        """All that is left."""
        for name in self._left:
            if name not in declared:
                nearest = misspelt(name, declared)
                fix = f"The nearest is {nearest!r}." if nearest else "Leave it out."
                raise unsupported(name, f"{show(name)} is a parameter that", fix)
        return self._left


def unsupported(name: str, subject: str, fix: str = "Leave it out.") -> BadParameter:
    return BadParameter(name, f"{subject} this server does not honour.", fix, kind=UNSUPPORTED)


def declared_fields(handler: Any) -> set[str]:
    return {name for spec in specs(handler.request_type) for name in spec.names}


async def read_json(request: Request) -> Parameters:
    service: Service = request.app.state.service
    raw = await service.read(request)
    try:
        body = await rules.off_loop(len(raw), orjson.loads, raw)
    except orjson.JSONDecodeError as error:
        raise HttpError(400, f"The body is not valid JSON: {error}.", "Correct it there.", kind="bad-json") from None
    if not isinstance(body, dict):
        raise HttpError(400, f"The body is {show(body)}.", "Send an object of parameters.", kind="bad-json")
    return Parameters(body)
