"""Rows into requests: which row is the header, which field each column fills, and how numbers are written."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .. import output
from ..common.fields import show
from ..errors import Failure, UsageError
from ..workspace.request_file import BLANK, Line
from .fields import WHOLE_INPUTS, Fields, plain, types_of

ROWS_SAMPLED = 50
MOST_TITLE_ROWS = 10
INDEX = "index"  # What `--keep` calls a first column that has no name.
_UNNAMED = re.compile(r"(Unnamed: [\d.]+)?")  # pandas writes its index with no name, and reads that back as this.
_THOUSANDS_OR_NOT = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL_COMMA = re.compile(r"[+-]?(\d+|\d{1,3}(\.\d{3})+),\d+")
_DECIMAL_POINT = re.compile(r"[+-]?\d*\.\d+")


class Number(str):
    """A cell that its file stores as a number, so that `.` is certainly a decimal point."""


@dataclass(frozen=True)
class Row:
    number: int  # The line on which it starts.
    cells: Sequence[Any]

    @property
    def filled(self) -> list[Any]:
        return [cell for cell in self.cells if not _is_blank(cell)]


class Header:
    """`sent` and `kept` give a column's position by the name that it will have."""

    def __init__(self, row: Row, fields: Fields, name: str) -> None:
        self._name, self._place = name, f"{name}, line {row.number}"
        self.cells = [cell.strip() for cell in row.cells]
        self.headings = {index: cell for index, cell in enumerate(self.cells) if not _UNNAMED.fullmatch(cell)}
        self.width = max(self.headings, default=0) + 1
        if INDEX in fields.keep and INDEX not in map(plain, self.cells) and 0 not in self.headings:
            self.headings[0] = INDEX
        self.sent: dict[str, int] = {}
        self.kept: dict[str, int] = {}
        self._require_kept(fields)
        for index, heading in sorted(self.headings.items()):
            if plain(heading) in fields.keep:
                self._add(self.kept, fields.keep[plain(heading)], index)
            else:
                self._add(self.sent, fields.named_by(heading, self._place), index)
        if not self.sent:
            problem = f"{self._place}: every column is kept, so none is left to send."
            raise UsageError(problem, "Keep only an id or a label.")

    def line(self, row: Row) -> Line:
        """An empty cell is left out, so that its field takes the default. Sorted, so that moved columns resume."""
        if all(_is_blank(row.cells[index]) for index in self.headings):
            return Line.empty(row.number)
        kept = {name: row.cells[index] for name, index in self.kept.items()}
        cells = {name: row.cells[index] for name, index in sorted(self.sent.items())}
        values = {name: cell for name, cell in cells.items() if cell not in ("", None)}
        if WHOLE_INPUTS not in self.sent:
            return Line(row.number, {"inputs": values}, kept)
        body: dict[str, Any] = {"inputs": values.pop(WHOLE_INPUTS, "")}
        if values:
            body["parameters"] = values
        return Line(row.number, body, kept)

    def is_repeated_by(self, row: Row) -> bool:
        """Files that were joined carry a header each. In a single column, the same word may well be data."""
        if self.width == 1:
            return False
        return [cell.strip("\ufeff ") for cell in row.cells[: self.width]] == self.cells[: self.width]

    def require_fit(self, row: Row) -> None:
        place = f"{self._name}, line {row.number}"
        if len(row.cells) < self.width:
            found = f"{len(row.cells)} of the header's {self.width} cells"
            problem = f"{place} has {found}, and starts {show(row.cells[0])}."
            fix = "Add the missing separators, put a cell with a line break in quotes, or delete a line that is no row."
            raise Failure(problem, fix, kind="ragged-row")
        for index in range(min(self.headings), len(row.cells)):
            if index not in self.headings and not _is_blank(row.cells[index]):
                problem = f"{place} has {show(row.cells[index])} in column {index + 1}, which the header does not name."
                fix = "Name that column or delete it. If the text belongs to the cell before it, put that in quotes."
                raise Failure(problem, fix, kind="ragged-row")

    def _require_kept(self, fields: Fields) -> None:
        present = {plain(heading) for heading in self.headings.values()}
        for spelling, name in fields.keep.items():
            if spelling not in present:
                columns = ", ".join(map(show, self.headings.values()))
                problem = f"{self._place} names no column {name!r} to keep."
                raise UsageError(problem, f"Its columns are {columns}.", kind="missing-column")

    def _add(self, positions: dict[str, int], name: str, index: int) -> None:
        if name in positions:
            problem = f"{self._place}: columns {positions[name] + 1} and {index + 1} both stand for {name}."
            raise Failure(problem, "Rename or delete one.", kind="duplicate-column")
        positions[name] = index


def find_header(top: Sequence[Row], fields: Fields) -> Row:
    """`top` has a table's first non-empty rows. The first is the header, unless it is clearly a title."""
    candidates = [top[0]]
    for index in range(1, min(len(top), MOST_TITLE_ROWS + 1)):
        if _is_below_title(top[index], top[:index], fields):
            candidates.append(top[index])
    return max(candidates, key=lambda row: rank_as_header(row, fields))


def rank_as_header(row: Row, fields: Fields) -> tuple[int, bool, int, int]:
    """Known names count most, then being a row of names, then coming first, then having many cells."""
    return sum(map(fields.knows, row.filled)), has_only_names(row), -row.number, len(row.cells)


def has_only_names(row: Row) -> bool:
    return len(row.filled) > 1 and all(cell.isidentifier() for cell in row.filled)


def read_table(rows: Iterable[Row], top: Row, fields: Fields, name: str, *, semicolons: bool = False) -> Iterator[Line]:
    """`top` is the header, and `rows` lie below it. One that does not fit it with certainty stops the reading."""
    header = Header(top, fields, name)
    decimals = _Decimals(header, fields, name, semicolons)
    skipped, has_index = 0, False
    empty: list[int] = []
    for row in rows:
        if not row.filled:
            empty.append(row.number)
            continue
        if len(header.headings) == 1:  # Then an empty row is an empty cell, and replies must stay in step.
            yield from map(Line.empty, empty)
        else:
            skipped += len(empty)
        empty.clear()
        header.require_fit(row)
        has_index = has_index or not all(map(_is_blank, row.cells[: min(header.headings)]))
        if not header.is_repeated_by(row):
            yield header.line(decimals.read(row))
    decimals.require_certain()
    if has_index:
        output.note(f"{name}: the first column has no name, so it is taken for an index and not sent.")
    if skipped and not header.kept:
        output.note(f"{name} has {skipped:,} empty rows, which get no output line. --keep an id to match the replies.")


def _is_below_title(row: Row, above: Sequence[Row], fields: Fields) -> bool:
    known = sum(map(fields.knows, row.filled))
    if known > 1 and known == len(row.filled):
        return True
    narrower = all(len(title.filled) < len(row.filled) for title in above)
    set_apart = row.number > above[-1].number + 1
    starts_with_a_name = above[0].filled[0].isidentifier()
    if known and len(row.filled) > 1:
        return narrower
    if known:
        are_comments = all(title.filled[0].startswith("#") for title in above)
        return set_apart or are_comments or (len(above) == 1 and not starts_with_a_name)
    return not fields.declared and has_only_names(row) and narrower and (set_apart or not starts_with_a_name)


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and bool(BLANK.fullmatch(cell)))


class _Decimals:
    """Gives `0,25` to a numeric field as 0.25, and refuses a `1.000` that may be a thousand."""

    def __init__(self, header: Header, fields: Fields, name: str, semicolons: bool) -> None:
        self._name, self._semicolons = name, semicolons
        self._kept = list(header.kept.values())
        self._types: dict[int, set[str | None]] = {}  # Of the columns that may be read as numbers. Empty if unknown.
        for field, index in header.sent.items():
            types = types_of((fields.declared or {}).get(field, {})) - {None}
            if field != WHOLE_INPUTS and types <= {"integer", "number"}:
                self._types[index] = types
        self._in_doubt = self._comma = ""  # The first of each, with its line.
        self._suspect = self._has_point = False

    def read(self, row: Row) -> Row:
        cells = list(row.cells)
        for index in [*self._types, *self._kept]:
            cell, types = cells[index].strip(), self._types.get(index)
            if isinstance(cells[index], Number):
                continue
            if _THOUSANDS_OR_NOT.fullmatch(cell):
                if "." in cell and types is not None:
                    self._in_doubt = self._in_doubt or f"line {row.number} has {show(cell)}"
                    self._suspect |= types == {"integer"} or bool(types and self._semicolons)
            elif _DECIMAL_COMMA.fullmatch(cell):
                self._comma = self._comma or f"line {row.number} has {show(cell)}"
                if types:
                    cells[index] = cell.replace(".", "").replace(",", ".")
            elif _DECIMAL_POINT.fullmatch(cell):
                self._has_point = True
        return Row(row.number, cells)

    def require_certain(self) -> None:
        problem = f"{self._name}, {self._in_doubt}, whose point may mark thousands or decimals"
        fix = "Write it with no mark for thousands, or with fewer or more than three decimals: 1000, or 1.0."
        if self._in_doubt and self._comma:
            raise Failure(f"{problem}, since {self._comma}.", fix, kind="ambiguous-number")
        if self._suspect and not self._has_point:
            raise Failure(f"{problem}.", fix, kind="ambiguous-number")
