"""Errors in OpenAI's form."""

from typing import Any

from ..replies import HttpError

UNSUPPORTED = "unsupported_parameter"


class BadParameter(HttpError):
    def __init__(self, name: str, problem: str, fix: str, *, kind: str = "invalid_value", status: int = 400) -> None:
        super().__init__(status, problem, fix, kind=kind)
        self.name = name


def bad_reply(route: str, needed: str) -> HttpError:
    problem = f"The handler's reply lacks {needed}, which {route} needs."
    return HttpError(500, problem, "Add that to what the handler returns.", kind="bad-reply")


def error_body(error: HttpError) -> dict[str, Any]:
    name = error.name if isinstance(error, BadParameter) else None
    return {"error": {"message": str(error), "type": _type(error.status), "param": name, "code": error.kind}}


def _type(status: int) -> str:
    if status >= 500:
        return "server_error"
    if status == 429:
        return "rate_limit_error"
    return "invalid_request_error"
