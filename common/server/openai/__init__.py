"""OpenAI's routes, on top of the server's core."""

from typing import Any

from starlette.routing import Route

from ..replies import HttpError

ROUTES: list[Route] = []


def error_body(error: HttpError) -> dict[str, Any]:
    return {"error": {"message": str(error), "code": error.kind}}


def openapi_paths(handler: Any) -> dict[str, Any]:
    return {}
