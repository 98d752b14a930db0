"""The request fields of whatever will answer, which tell a column or a file where to go."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from .. import output
from ..common.fields import misspelt, show
from ..errors import Failure
from ..workspace import Handler
from ..workspace.request_file import read_requests
from ..workspace.shipped import describe
from .sender import Sender

WHOLE_INPUTS = "inputs"  # A column of this name is `inputs` itself, and the others are then `parameters`.
FIELD_NAME = re.compile(r"[^\W\d][\w.-]*")


class Fields:
    """Read lazily from the first source that declares any. `keep` names the columns that are not sent."""

    def __init__(self, *sources: Handler | Sender, keep: Sequence[str] = ()) -> None:
        self._sources = sources
        self.keep = {plain(name): name for name in keep}
        self._lowered: set[str] = set()

    @cached_property
    def declared(self) -> dict[str, Any] | None:
        """Each field's JSON Schema by name. None for a hand-written handler, or a server that does not say."""
        for source in self._sources:
            fields = _of_handler(source) if isinstance(source, Handler) else _of_server(source)
            if fields:
                return fields
        return None

    @property
    def needs_inputs(self) -> bool:
        """False for a URL such as /v1/chat/completions, whose bodies have a form of their own."""
        on_another_route = any(isinstance(source, Sender) and source.root for source in self._sources)
        return not on_another_route or self.declared is not None

    def knows(self, heading: str) -> bool:
        return plain(heading) in self._spellings or plain(heading) in self.keep

    def named_by(self, heading: str, place: str) -> str:
        if plain(heading) in self._spellings:
            return self._spellings[plain(heading)]
        advice = "Rename or delete it, or copy it to the output with --keep. The first line must name the columns."
        if self.declared:
            closest = misspelt(plain(heading), self._spellings)
            hint = f"The nearest is {closest}." if closest else f"They are {', '.join(self.declared)}."
            problem = f"{place}: the column {show(heading)} is none of the handler's fields. {hint}"
            raise Failure(problem, advice, kind="unknown-column")
        if not FIELD_NAME.fullmatch(heading):
            raise Failure(f"{place}: the column {show(heading)} is no name for a field.", advice, kind="unknown-column")
        if not heading[0].isupper():  # A spreadsheet's headings are, and hardly any field is. `userId` stays.
            return heading
        if heading not in self._lowered:
            self._lowered.add(heading)
            output.note(f"The handler's fields are not known, so the column {heading} is sent as {heading.lower()}.")
        return heading.lower()

    @cached_property
    def _spellings(self) -> dict[str, str]:
        spellings = {WHOLE_INPUTS: WHOLE_INPUTS}
        known = self.declared or {name: {} for name in self._in_examples()}
        for name, field in known.items():
            for spelling in (name, *field.get("x-aliases", [])):
                spellings[plain(spelling)] = name
        return spellings

    def _in_examples(self) -> Iterator[str]:
        """The keys of `inputs` in the examples, which are all that shows how a hand-written handler spells them."""
        examples = [path for source in self._sources if isinstance(source, Handler) for path in source.examples]
        for path in examples:
            for line in read_requests(path):
                if isinstance(line.body, dict) and isinstance(line.body.get("inputs"), dict):
                    yield from line.body["inputs"]


def plain(heading: str) -> str:
    """`Max New Tokens` is `max_new_tokens`."""
    return re.sub(r"[\s_-]+", "_", heading.strip().casefold())


def types_of(field: dict[str, Any]) -> set[str | None]:
    return {option.get("type") for option in field.get("anyOf", [field])}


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
