"""Other forms of a table give the requests of a clean CSV, and no row is lost, shifted or misread."""

import datetime
import json
from pathlib import Path

import openpyxl
import pandas
import pytest

from support import write_files
from support.serving import PARROT

FIELDS = {"text": {"type": "string"}, "top_k": {"type": "integer"}, "top_p": {"type": "number"}}
FRAME = pandas.DataFrame({"id": ["007", "x"], "text": ["Hello, café", 'Two\n"lines"'], "top_k": ["5", None]})
EXPECTED = [
    {"id": "007", "reply": {"text": "Hello, café", "top_k": "5"}},
    {"id": "x", "reply": {"text": 'Two\n"lines"'}},
]


def below(title, **options):
    return lambda name: Path(name).write_text(title + FRAME.to_csv(index=False, **options))


def workbook(name, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return book


def titled_workbook(name):
    rows = [["id", "text", "top_k"], ["007", "Hello, café", 5], [], ["x", 'Two\n"lines"']]
    workbook(name, Data=[["Tickets of May"], [], *rows], Empty=[])


WRITERS = {
    "index.csv": FRAME.to_csv,
    "index.tsv": lambda name: FRAME.to_csv(name, sep="\t"),
    "saved twice.csv": lambda name: (FRAME.to_csv(name), pandas.read_csv(name, dtype=str).to_csv(name)),
    "title.csv": below("Tickets of May\n\n"),
    "padded title.csv": below("Tickets, May;;\nExported today;;\n", sep=";"),
    "title that names a field.csv": below("Text\n"),
    "records.jsonl": lambda name: FRAME.to_json(name, orient="records", lines=True),
    "records.json": lambda name: FRAME.to_json(name, orient="records", indent=2),
    "unicode text.txt": lambda name: FRAME.to_csv(name, sep="\t", index=False, encoding="utf-16"),
    "pandas.xlsx": FRAME.to_excel,
    "offset.xlsx": lambda name: FRAME.to_excel(name, index=False, startrow=3, startcol=2),
    "title.xlsx": titled_workbook,
}


@pytest.fixture
def send(tool, echo):
    echo.fields = FIELDS

    def file(name, content=None, *options):
        if content is not None:
            Path(name).write_text(content)
        return tool("call", echo.url, name, "--concurrency", 1, *options)

    return file


def texts(result):
    return [reply.get("text", reply.get("echo")) for reply in result.replies]


@pytest.mark.parametrize("fields", [FIELDS, None], ids=["declared", "unknown"])
@pytest.mark.parametrize("name", WRITERS)
def test_each_form_gives_the_clean_tables_requests(send, echo, name, fields):
    echo.fields = fields
    WRITERS[name](name)

    result = send(name, None, "--keep", "id")

    assert (result.code, result.replies) == (0, EXPECTED)


def test_run_and_compare_take_them_too(tool, echo, other, tmp_path):
    write_files(tmp_path / "handlers/parrot", PARROT)
    pandas.DataFrame({"Say": ["a", "007"], "Times": [2, None], "Loud": [True, False]}).to_excel("in.xlsx")
    Path("in.jsonl").write_text('{"text": "a"}\n')

    assert [reply["generated_text"] for reply in tool("run", "parrot", "in.xlsx").replies] == ["AA", "007"]
    assert tool("compare", echo.url, other.url, "in.jsonl").code == 0
    assert echo.bodies == other.bodies == [{"inputs": {"text": "a"}}]


def test_the_index_can_be_kept(send):
    FRAME[["text"]].set_axis([10, 20]).to_csv("in.csv")

    assert [line["index"] for line in send("in.csv", None, "--keep", "index").replies] == ["10", "20"]


@pytest.mark.parametrize("fields", [FIELDS, None], ids=["declared", "unknown"])
@pytest.mark.parametrize("first", ["Hello", "Yes, please", "[1] A note", '"Open', "{name} is here", "Text, please"])
def test_each_line_of_a_txt_is_a_text_exactly(send, echo, fields, first):
    echo.fields = fields
    lines = [first, "text", "a\tb; c", 'shut"', "007"]

    assert texts(send("in.txt", "\r\n".join(lines) + "\r\n\r\n")) == lines


def test_a_txt_may_still_hold_json_or_a_header(send):
    assert texts(send("in.txt", '{"inputs": "a"}\n{"inputs": "b"}\n')) == ["a", "b"]
    assert texts(send("in.txt", '[\n  {"inputs": "a"}\n]\n')) == ["a"]
    assert texts(send("in.txt", "text\na\nb\n")) == ["a", "b"]


def test_a_record_is_checked_like_a_row_and_keeps_its_types(send, echo):
    assert send("in.jsonl", '{"Top K": 0, "text": "a"}\n').replies == [{"text": "a", "top_k": 0}]
    assert "line 2: the column 'txet'" in send("in.jsonl", '{"text": "a"}\n{"txet": "b"}\n').log


def test_a_route_with_bodies_of_its_own_gets_them_as_written(tool, echo):
    Path("in.jsonl").write_text('{"messages": []}\n')
    echo.fail("POST", 400)

    tool("call", f"{echo.url}/v1/chat/completions", "in.jsonl")

    assert echo.bodies == [{"messages": []}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.tsv", 'top_k\ttext\n1\t"Hello\n2\tb\n3\tbye"\n'),
        ("in.tsv", 'text\ttop_k\n"Hello\t1\nb\t2\nbye"\t3\n'),
        ("in.csv", 'top_k,text\n1,"Hello\n2,b\n3,bye"\n'),
        ("in.csv", 'text,top_k\n"Hello,100\nb,200\nbye",300\n'),
        ("in.tsv", 'text\n"Hello\nb\nbye"\n'),
    ],
)
def test_stray_quotes_swallow_no_rows(send, echo, name, content):
    result = send(name, content)

    assert (result.code, echo.asked) == (1, [])
    assert "lines 2 to 4" in result.log
    assert texts(send(name, content, "--quoting", "none")) == ['"Hello', "b", 'bye"']
    assert len(send(name, content, "--quoting", "csv").replies) == 1


def test_a_single_column_of_csv_is_read_as_csv_and_names_the_doubt(send):
    result = send("in.csv", 'text\n"Hello\nbye"\n')

    assert (texts(result), "--quoting none" in result.log) == (["Hello\nbye"], True)


@pytest.mark.parametrize("separator", ",\t")
def test_prose_with_line_breaks_is_in_no_doubt(send, separator):
    prose = ["Dear all\nHello, you", "It costs\n1,000 now", "a\n\nb"]
    pandas.DataFrame({"top_k": 1, "text": prose}).to_csv("in.csv", sep=separator, index=False)

    assert texts(send("in.csv")) == prose


@pytest.mark.parametrize("name", ["excel.csv", "pandas.csv", "index.csv", "in.xlsx", "in.txt", "in.jsonl"])
def test_a_blank_cell_in_a_single_column_has_its_own_output_line(send, echo, name):
    frame = pandas.DataFrame({"text": [None, "a", None, "b"]})
    frame.to_csv("pandas.csv", index=False)
    frame.to_csv("index.csv")
    frame.to_excel("in.xlsx", index=False)
    frame.to_json("in.jsonl", orient="records", lines=True)
    write_files(Path(), {"excel.csv": b"text\r\n\r\na\r\n\r\nb\r\n\r\n", "in.txt": b"\na\n\nb\n\n"})

    result = send(name, None, "--batch-size", 1 + 3 * (name == "in.txt"))

    assert texts(result) == [None, "a", None, "b"]
    assert "is empty" in result.replies[2]["error"]
    assert len(echo.asked) == 2


@pytest.mark.parametrize("fields", [FIELDS, None], ids=["declared", "unknown"])
@pytest.mark.parametrize("rows", ["a;1.000;0,25", "a;;0,25\nb;;1.000", "a;;1.000\nb;;0,25"])
def test_a_point_beside_a_decimal_comma_is_in_doubt(send, echo, rows, fields):
    echo.fields = fields

    result = send("in.csv", f"text;top_k;top_p\n{rows}\n")

    assert (result.code, echo.asked) == (1, [])
    assert "'1.000'" in result.log and "'0,25'" in result.log


def test_numbers_that_can_be_read_one_way_are(send):
    assert send("in.csv", "text;top_p\n1.000;0,25\n").replies == [{"text": "1.000", "top_p": "0.25"}]
    assert send("in.csv", "text,top_p\na,1.000\n").replies == [{"text": "a", "top_p": "1.000"}]
    assert send("in.csv", "text;top_p\na;1.000\nb;0.250\n").code == 0
    assert "'1.000'" in send("in.csv", "text;top_p\na;1.000\n").log
    assert "'2.048'" in send("in.csv", "text,top_k\na,2.048\n").log


def test_a_workbooks_cells_are_sent_as_a_person_would_type_them(send):
    moment = datetime.datetime(2024, 1, 2, 3, 4)
    cells = [7, 10**14 + 1, 1.125, True, moment.date(), moment, moment.time(), "007", "a\r\nb"]
    workbook("in.xlsx", Data=[["text", "top_p"], *([cell, 1.125] for cell in cells), ["0,25", 1]])

    assert texts(send("in.xlsx")) == [
        *("7", "100000000000001", "1.125", "TRUE"),
        *("2024-01-02", "2024-01-02 03:04:00", "03:04:00", "007", "a\nb", "0,25"),
    ]


def test_a_cell_that_is_merged_down_stands_in_each_of_its_rows(send):
    pandas.DataFrame({"text": ["a", "a"], "top_k": [1, 2], "top_p": 1}).set_index(["text", "top_k"]).to_excel("in.xlsx")

    assert texts(send("in.xlsx")) == ["a", "a"]


@pytest.mark.parametrize("cell", ["#N/A", "=1+1"])
def test_a_cell_with_no_value_is_not_taken_for_an_empty_one(send, echo, cell):
    workbook("in.xlsx", Notes=[[cell]], Data=[["text", "top_k"], ["a", cell]])

    result = send("in.xlsx", None, "--sheet", "Data")

    assert (result.code, echo.asked) == (1, [])
    assert "B2" in result.log


def test_a_chart_sheet_in_front_does_not_hide_such_a_cell(send, echo):
    book = workbook("in.xlsx", Data=[["text", "top_k"], ["a", "#N/A"]])
    book.create_chartsheet("Chart", 0).add_chart(openpyxl.chart.BarChart())
    book.save("in.xlsx")

    result = send("in.xlsx")

    assert (result.code, echo.asked) == (1, [])
    assert "B2" in result.log


def test_one_of_several_sheets_is_never_guessed(send, echo):
    workbook("in.xlsx", May=[["text"], ["a"]], June=[["text"], ["b"]])
    assert "'May', 'June'" in send("in.xlsx").log
    assert "'May', 'June'" in send("in.xlsx", None, "--sheet", "July").log
    assert texts(send("in.xlsx", None, "--sheet", "June")) == ["b"]

    workbook("in.xlsx", Notes=[["Made in May"]], Data=[["text"], ["c"]])
    assert texts(send("in.xlsx")) == ["c"]


@pytest.mark.parametrize("title", ["Tickets of May\n", "Tickets\n\n", "# Exported today\n# By Ada\n"])
def test_a_single_column_may_have_a_title(send, title):
    assert texts(send("in.csv", f"{title}text\na\nb\n")) == ["a", "b"]


def test_rows_above_a_word_that_names_a_field_are_not_taken_for_a_title(send, echo):
    for content in ("review\ngood\ntext\nbad\n", "Very good\nVery bad\ntext\nfine\n", "a,b\nc,d\ntext,e\nf,g\n"):
        assert (send("in.csv", content).code, echo.asked) == (1, [])


def test_a_table_resumes_in_another_form(send, echo):
    FRAME.to_csv("in.csv", index=False)
    FRAME.to_excel("in.xlsx")

    for name in ("in.csv", "in.xlsx"):
        assert send(name, None, "--keep", "id", "--out", "out.jsonl").code == 0

    assert len(echo.asked) == 2
    assert list(map(json.loads, Path("out.jsonl").read_text().splitlines())) == EXPECTED
