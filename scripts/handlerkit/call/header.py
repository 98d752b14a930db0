"""A table's header: which field each column fills, and which columns are kept instead."""

import re
from collections.abc import Sequence
from typing import Any

from .. import output
from ..common.fields import misspelt, show
from ..errors import Failure, UsageError
from .fields import Fields

WHOLE_INPUTS = "inputs"  # A column of this name is `inputs` itself, and the others are then `parameters`.
_FIELD_NAME = re.compile(r"[^\W\d][\w.-]*")


class Naming:
    """What a column may be called. `declared` is None where the handler's fields are unknown."""

    def __init__(self, fields: Fields, keep: Sequence[str]) -> None:
        self.declared = fields.declared
        self.keep = {_plain(name): name for name in keep}
        self.fields = {WHOLE_INPUTS: WHOLE_INPUTS}
        known = self.declared or {name: {} for name in fields.in_examples()}
        for name, field in known.items():
            for spelling in (name, *field.get("x-aliases", [])):
                self.fields[_plain(spelling)] = name

    def knows(self, heading: str) -> bool:
        return _plain(heading) in self.fields or _plain(heading) in self.keep

    def field(self, heading: str, place: str) -> str:
        if _plain(heading) in self.fields:
            return self.fields[_plain(heading)]
        advice = "Rename or delete it, or copy it to the output with --keep. The first line must name the columns."
        if self.declared:
            closest = misspelt(_plain(heading), self.fields)
            hint = f"The nearest is {closest}." if closest else f"They are {', '.join(self.declared)}."
            problem = f"{place}: the column {show(heading)} is none of the handler's fields. {hint}"
            raise Failure(problem, advice, kind="unknown-column")
        if not _FIELD_NAME.fullmatch(heading):
            raise Failure(f"{place}: the column {show(heading)} is no name for a field.", advice, kind="unknown-column")
        if heading[0].isupper():  # As a spreadsheet's headings are, and hardly any field is. `userId` stays.
            output.note(f"The handler's fields are not known, so the column {heading} is sent as {heading.lower()}.")
            return heading.lower()
        return heading


class Header:
    """`sent` and `kept` give a column's position by the name that it will have."""

    def __init__(self, cells: Sequence[str], naming: Naming, place: str) -> None:
        self.headings = {index: cell.strip() for index, cell in enumerate(cells) if cell.strip()}
        self.width = max(self.headings) + 1
        self.sent: dict[str, int] = {}
        self.kept: dict[str, int] = {}
        self._require_kept(naming, place)
        for index, heading in self.headings.items():
            if _plain(heading) in naming.keep:
                self._add(self.kept, naming.keep[_plain(heading)], index, place)
            else:
                self._add(self.sent, naming.field(heading, place), index, place)
        if not self.sent:
            raise UsageError(f"{place}: every column is kept, so none is left to send.", "Keep only an id or a label.")

    def body(self, cells: Sequence[str]) -> dict[str, Any]:
        """An empty cell is left out, so that its field takes the default. Sorted, so that moved columns resume."""
        values = {name: cells[index] for name, index in sorted(self.sent.items()) if cells[index]}
        if WHOLE_INPUTS not in self.sent:
            return {"inputs": values}
        body: dict[str, Any] = {"inputs": values.pop(WHOLE_INPUTS, "")}
        if values:
            body["parameters"] = values
        return body

    def is_repeated_by(self, cells: Sequence[str]) -> bool:
        """Files that were joined carry a header each. In a single column, the same word may well be data."""
        if len(self.headings) == 1:
            return False
        return all(cells[index].strip("\ufeff ") == heading for index, heading in self.headings.items())

    def _require_kept(self, naming: Naming, place: str) -> None:
        present = {_plain(heading) for heading in self.headings.values()}
        for plain, name in naming.keep.items():
            if plain not in present:
                columns = ", ".join(map(show, self.headings.values()))
                problem = f"{place} names no column {name!r} to keep."
                raise UsageError(problem, f"Its columns are {columns}.", kind="missing-column")

    def _add(self, positions: dict[str, int], name: str, index: int, place: str) -> None:
        if name in positions:
            problem = f"{place}: columns {positions[name] + 1} and {index + 1} both stand for {name}."
            raise Failure(problem, "Rename or delete one.", kind="duplicate-column")
        positions[name] = index


def _plain(heading: str) -> str:
    """`Max New Tokens` is `max_new_tokens`."""
    return re.sub(r"[\s_-]+", "_", heading.strip().casefold())
