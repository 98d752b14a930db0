"""Requests from a CSV or TSV file, as a spreadsheet or a person saves it. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..common.fields import show
from ..errors import Failure
from ..workspace.request_file import BLANK, Line
from .header import Header, Naming

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\0"  # Text never holds it.
LINES_SAMPLED = 50
LONGEST_CELL = 2**31 - 1  # The csv module stops at 128 kB, which is short for a document or an image.
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # A first line that Excel reads.


@dataclass(frozen=True)
class _Row:
    number: int  # The line on which it starts.
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if not BLANK.fullmatch(cell)]


def read_table(text: Iterator[str], name: str, naming: Naming) -> Iterator[Line]:
    """`text` gives the file's lines. A row that cannot be matched to the header with certainty stops the reading."""
    csv.field_size_limit(LONGEST_CELL)
    sample = list(itertools.islice(text, LINES_SAMPLED))
    if sample and _SEPARATOR_HINT.fullmatch(sample[0]):
        sample[0] = "\n"
    separator = _separator(sample)
    top = _sample_rows(sample, separator)
    if not top:
        raise Failure(f"{name} holds no request.", "Write a header that names the fields, and a row for each request.")
    _refuse_title(top[0], sample, name, naming)
    if len(top[0].cells) == 1 and naming.knows(top[0].cells[0]):
        separator = NO_SEPARATOR  # So a comma is text. Where Excel separates by semicolons, it does not quote one.
    spaced = len(top[0].cells) > 1 and all(cell.startswith(" ") for cell in top[0].cells[1:] if cell)

    rows = _rows(itertools.chain(sample, text), name, separator, spaced=spaced)
    first = next(rows)
    header = Header(first.cells, naming, f"{name}, line {first.number}")
    for row in rows:
        _require_fit(row, header, name)
        if not header.is_repeated_by(row.cells):
            kept = {column: row.cells[index] for column, index in header.kept.items()}
            yield Line(row.number, header.body(row.cells), kept)


def _rows(text: Iterable[str], name: str, separator: str, *, spaced: bool) -> Iterator[_Row]:
    """Those that hold anything. `spaced` says that a space follows each separator."""
    reader = csv.reader(text, delimiter=separator, skipinitialspace=spaced, strict=True)
    number = 1
    try:
        for cells in reader:
            row = _Row(number, cells)
            if row.filled:
                yield row
            number = reader.line_num + 1
    except csv.Error:
        problem = f"{name}, line {number}: a cell opens with a quotation mark, and does not end with one."
        fix = 'Put the whole cell in quotes, and double those within it: """Yes"", she said".'
        raise Failure(problem, fix, kind="open-quote") from None


def _sample_rows(sample: Sequence[str], separator: str) -> list[_Row]:
    """Lenient, since the sample may end within a cell, and the separator may be the wrong one."""
    reader = csv.reader(sample, delimiter=separator)
    rows = [_Row(reader.line_num, cells) for cells in reader]
    return [row for row in rows if row.filled]


def _separator(sample: Sequence[str]) -> str:
    """The one that splits the header most. Cells may hold any of them, which misleads `csv.Sniffer`."""

    def columns(separator: str) -> int:
        for line in sample:
            if line.strip(f'{SEPARATORS}" \n'):
                return len(next(csv.reader([line], delimiter=separator)))
        return 0

    return max(SEPARATORS, key=columns)


def _refuse_title(first: _Row, sample: Sequence[str], name: str, naming: Naming) -> None:
    if any(map(naming.knows, first.filled)):
        return
    for separator in SEPARATORS:  # A title tells nothing about the separator below it.
        for row in _sample_rows(sample, separator)[1:]:
            if _looks_like_header(row, first, naming):
                problem = (
                    f"{name}: line {first.number} ({show(first.filled[0])}) looks like a title, "
                    f"above a header on line {row.number}."
                )
                raise Failure(problem, "Delete the lines above the header.", kind="title")


def _looks_like_header(row: _Row, first: _Row, naming: Naming) -> bool:
    if any(map(naming.knows, row.filled)):
        return True
    if naming.declared or len(first.filled) > 1:
        return False
    return len(row.filled) > 1 and all(cell.isidentifier() for cell in row.filled)


def _require_fit(row: _Row, header: Header, name: str) -> None:
    place = f"{name}, line {row.number}"
    if len(row.cells) < header.width:
        problem = f"{place} has {len(row.cells)} of the header's {header.width} cells, and starts {show(row.cells[0])}."
        fix = "Add the missing separators, put a cell with a line break in quotes, or delete a line that is no row."
        raise Failure(problem, fix, kind="ragged-row")
    for index, cell in enumerate(row.cells):
        if index not in header.headings and not BLANK.fullmatch(cell):
            problem = f"{place} has {show(cell)} in column {index + 1}, which the header does not name."
            fix = "Name that column or delete it. If the text belongs to the cell before it, put that cell in quotes."
            raise Failure(problem, fix, kind="ragged-row")
