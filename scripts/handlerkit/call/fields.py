"""The request fields of whatever will answer, which tell a column or a file where to go."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from ..workspace import Handler
from ..workspace.interface import describe
from ..workspace.request_file import read_requests
from .sender import Sender


class Fields:
    """Asks each source in turn, and only if someone needs to know."""

    def __init__(self, *sources: Handler | Sender) -> None:
        self._sources = sources

    @cached_property
    def declared(self) -> dict[str, Any] | None:
        """Each field's JSON Schema by name. None for a hand-written handler, or a server that does not say."""
        for source in self._sources:
            fields = _of_handler(source) if isinstance(source, Handler) else _of_server(source)
            if fields:
                return fields
        return None

    def in_examples(self) -> Iterator[str]:
        """The keys of `inputs` in the examples, which are all that shows how a hand-written handler spells them."""
        examples = [path for source in self._sources if isinstance(source, Handler) for path in source.examples]
        for path in examples:
            for line in read_requests(path):
                if isinstance(line.body, dict) and isinstance(line.body.get("inputs"), dict):
                    yield from line.body["inputs"]


def _of_handler(handler: Handler) -> dict[str, Any] | None:
    interface = describe(handler)
    if interface is None:
        return None
    return interface["request"]["properties"]


def _of_server(sender: Sender) -> dict[str, Any] | None:
    try:
        fields = sender.get("/openapi.json")["components"]["schemas"]["Fields"]["properties"]
        return {name: dict(field) for name, field in fields.items()}
    except (LookupError, TypeError, AttributeError, ValueError):  # It has no such document, or another kind of one.
        return None
