"""A table's rows: from CSV, TSV or one text a line, or from a workbook. Every cell becomes text, and stays so."""

import csv
import io
import itertools
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from .. import output
from ..common.fields import show
from ..errors import Failure, UsageError
from ..workspace.request_file import BLANK, Line
from .fields import Fields
from .table import ROWS_SAMPLED, Number, Row, find_header, has_only_names, rank_as_header, read_table

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\0"  # Text never holds it.
LONGEST_CELL = 2**31 - 1  # The csv module stops at 128 kB, which is short for a document or an image.
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # A first line that Excel reads.
_QUOTES_ARE_TEXT = "If quotation marks are just text in this file, add --quoting none."


def read_delimited(text: Iterator[str], name: str, fields: Fields, quoting: str | None) -> Iterator[Line]:
    """`text` gives the file's lines, and `quoting` is the option of that name."""
    csv.field_size_limit(LONGEST_CELL)
    sample = list(itertools.islice(text, ROWS_SAMPLED))
    text = itertools.chain(sample, text)
    tops = {separator: _top_rows(sample, separator) for separator in SEPARATORS}
    headers = {separator: find_header(top, fields) for separator, top in tops.items() if top}
    if not headers:
        raise Failure(f"{name} has no header.", "Name the columns in its first line.", kind="no-request")
    # Cells may hold any separator, which misleads `csv.Sniffer`.
    separator = max(headers, key=lambda each: rank_as_header(headers[each], fields))
    header, first = headers[separator], tops[separator][0]
    if Path(name).suffix.lower() == ".txt" and not _heads_a_table(header, first, separator, fields):
        return _texts(text)
    _announce_title(header, first, name)
    if len(header.cells) == 1 and fields.knows(header.cells[0]):
        separator = NO_SEPARATOR  # So a comma is text. Where Excel separates by semicolons, it does not quote one.
    rows = _rows(text, header, name, separator, quoting)
    return read_table(rows, next(rows), fields, name, semicolons=separator == ";")


def read_workbook(data: bytes, name: str, fields: Fields, wanted: str | None) -> Iterator[Line]:
    """`wanted` names a sheet."""
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheet = _choose_sheet(book, name, fields, wanted)
    except CalamineError as error:
        problem = f"{name} is not a workbook that can be read: {error}."
        raise Failure(problem, 'Save it as .xlsx with no password, or as "CSV UTF-8".', kind="workbook") from None
    earlier = book.sheets_metadata[: book.sheet_names.index(sheet.name)]
    position = sum(each.typ == SheetTypeEnum.WorkSheet for each in earlier)  # An .xlsx numbers chart sheets apart.
    _require_values(data, position, name)
    top = _top_of_sheet(sheet)
    header = find_header(top, fields)
    _announce_title(header, top[0], name)
    return read_table(itertools.islice(_sheet_rows(sheet), header.number, None), header, fields, name)


def _announce_title(header: Row, first: Row, name: str) -> None:
    if header is not first:
        output.note(f"{name}: the header is line {header.number}, below the title {show(first.filled[0])}.")


def _top_rows(sample: Sequence[str], separator: str) -> list[Row]:
    """Each line alone, since the sample may end within a cell, and the separator may be the wrong one."""
    rows = []
    for number, line in enumerate(sample, 1):
        if line.strip(f'{SEPARATORS}" \n') and not _SEPARATOR_HINT.fullmatch(line):
            rows.append(Row(number, next(csv.reader([line], delimiter=separator))))
    return [row for row in rows if row.filled]


def _heads_a_table(header: Row, first: Row, separator: str, fields: Fields) -> bool:
    """Excel's "Unicode Text" is a .txt too."""
    all_known = all(map(fields.knows, header.filled))
    if fields.keep or (all_known and len(header.filled) > 1):
        return True
    has_tabs = separator == "\t" and len(header.filled) > 1
    return header is first and (all_known or has_tabs or has_only_names(header))


def _texts(text: Iterable[str]) -> Iterator[Line]:
    due = 1
    for number, line in enumerate(text, 1):
        if not BLANK.fullmatch(line):
            yield from map(Line.empty, range(due, number))
            yield Line(number, {"inputs": line.removesuffix("\n").removeprefix("\ufeff")})
            due = number + 1


def _rows(text: Iterable[str], header: Row, name: str, separator: str, quoting: str | None) -> Iterator[Row]:
    """From the header on."""
    text, copy = itertools.tee(itertools.islice(text, header.number - 1, None))
    spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:] if cell)
    style: Any = csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL
    reader = csv.reader(text, delimiter=separator, skipinitialspace=spaced, quoting=style, strict=True)
    number, joined = header.number, 0
    try:
        for cells in reader:
            lines = list(itertools.islice(copy, header.number + reader.line_num - number))
            if len(lines) > 1 and not quoting and _are_rows(lines, len(cells), separator, name):
                problem = (
                    f"{name}, lines {number} to {number + len(lines) - 1} look like rows, "
                    "but quotation marks in the first and the last make them one."
                )
                raise Failure(problem, f"{_QUOTES_ARE_TEXT} If it is one row, add --quoting csv.", kind="stray-quote")
            yield Row(number, cells)
            number += len(lines)
            joined += len(lines) > 1
    except csv.Error:
        problem = f"{name}, line {number}: a cell opens with a quotation mark, and does not end with one."
        fix = f'Put the whole cell in quotes, and double those within it: """Yes"", she said". {_QUOTES_ARE_TEXT}'
        raise Failure(problem, fix, kind="open-quote") from None
    if joined and len(header.cells) == 1 and not quoting:
        output.note(f"{name}: {joined:,} cells in quotation marks span several lines each. {_QUOTES_ARE_TEXT}")


def _are_rows(lines: list[str], width: int, separator: str, name: str) -> bool:
    """Whether the lines of one row would fit the table each by itself, which those of a real cell hardly ever do."""
    if width == 1:
        return Path(name).suffix.lower() in (".tsv", ".txt")  # Nothing else tells, and CSV does quote.
    if separator == "\t":
        return min(lines[0].count("\t"), lines[-1].count("\t")) >= width - 1
    not_in_prose = re.compile(rf"(?!(?<=\d),\d{{3}}\b){re.escape(separator)}(?! )")  # Unlike "a, b" and "1,000".
    return all(len(not_in_prose.findall(line)) == width - 1 for line in lines if line.strip())


def _choose_sheet(book: CalamineWorkbook, name: str, fields: Fields, wanted: str | None) -> CalamineSheet:
    """The one that holds anything, or else the one whose header names a field."""
    names = [each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible]
    if wanted:
        names = [each for each in book.sheet_names if each == wanted]
    sheets = [sheet for sheet in map(book.get_sheet_by_name, names) if _top_of_sheet(sheet)]
    if len(sheets) == 1:
        return sheets[0]
    sheets = [each for each in sheets if any(map(fields.knows, find_header(_top_of_sheet(each), fields).filled))]
    if len(sheets) != 1:
        problem = f"{name} has the sheets {', '.join(map(repr, book.sheet_names))}."
        raise UsageError(problem, "Name one that holds requests with --sheet.", kind="which-sheet")
    output.note(f"{name}: reading the sheet {sheets[0].name!r}, since no other names a field.")
    return sheets[0]


def _top_of_sheet(sheet: CalamineSheet) -> list[Row]:
    return list(itertools.islice((row for row in _sheet_rows(sheet) if row.filled), ROWS_SAMPLED))


def _sheet_rows(sheet: CalamineSheet) -> Iterator[Row]:
    """A cell that is merged downwards stands in each of its rows."""
    if sheet.start is None:
        return
    continued: dict[int, list[int]] = {}
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
        for index in range(top + 1, min(bottom, sheet.total_height) + 1):
            continued.setdefault(index, []).append(left - sheet.start[1])
    above: list[str] = []
    for index, values in enumerate(sheet.iter_rows()):
        cells = list(map(_as_text, values))
        for column in continued.get(index, []):
            if any(cells) and 0 <= column < len(cells):
                cells[column] = above[column]
        yield Row(index + 1, cells)
        above = cells


def _as_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return Number(str(value).removesuffix(".0"))  # A workbook has no other kind of whole number.
    return str(value).replace("\r\n", "\n")


def _require_values(data: bytes, position: int, name: str) -> None:
    """calamine reads #N/A, and a formula that was never calculated, as an empty cell. Its field would default."""
    part = f"xl/worksheets/sheet{position + 1}.xml"
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if part not in archive.namelist():
            return
        for _, element in ElementTree.iterparse(archive.open(part)):
            if not element.tag.endswith("}c"):
                continue
            kind, value = element.get("t"), element.findtext("{*}v")
            if kind == "e" or (kind != "str" and not value and element.find("{*}f") is not None):
                problem = f"{name}: the cell {element.get('r')} holds {value or 'a formula with no stored result'}."
                raise Failure(problem, "Correct or clear it in a spreadsheet program, and save.", kind="no-value")
            element.clear()
