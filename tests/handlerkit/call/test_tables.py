"""CSV and TSV files, as spreadsheets and people save them."""

import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handlerkit.call.fields import Fields
from handlerkit.call.workload import read_file
from support import cli, write_files
from support.serving import PARROT, PLAIN

CLEAN = 'id,text,top_k\n007,"Hello, café",05\n1e3,"Two\nlines; ""quoted""",\n'
EXPECTED = [
    {"id": "007", "reply": {"text": "Hello, café", "top_k": "05"}},
    {"id": "1e3", "reply": {"text": 'Two\nlines; "quoted"'}},
]
SEMICOLONS = 'id;text;top_k\n007;Hello, café;05\n1e3;"Two\nlines; ""quoted""";\n'
TABS = 'id\ttext\ttop_k\n007\tHello, café\t05\n1e3\t"Two\nlines; ""quoted"""\t\n'
SAVED = {
    "clean": CLEAN.encode(),
    "BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "semicolons": SEMICOLONS.encode(),
    "Excel in Europe": SEMICOLONS.replace("\n", "\r\n").encode("utf-8-sig"),
    "separator hint": f"sep=;\n{SEMICOLONS}".encode(),
    "tabs": TABS.encode(),
    "Excel's Unicode text": TABS.replace("\n", "\r\n").encode("utf-16"),
    "empty rows": ("\n,,\n" + CLEAN.replace("05\n", "05\n\n,,\n \n") + ",,\n\n").encode(),
    "no last line break": CLEAN.rstrip().encode(),
    "capitals": CLEAN.replace("id,text,top_k", "ID,Text,TOP_K").encode(),
    "padded header": CLEAN.replace("id,text,top_k", "id ,text , top_k").encode(),
    "empty column": CLEAN.replace("top_k\n", "top_k,\n").replace("05\n", "05,\n").encode(),
    "joined files": CLEAN.replace("05\n", "05\n\ufeffid,text,top_k\n").encode(),
}
FIELDS = {"text": {"x-aliases": ["say"]}, "top_k": {}}


@pytest.fixture(params=[FIELDS, None], ids=["declared", "unknown"])
def any_fields(request, echo):
    echo.fields = request.param


@pytest.fixture
def send(tool, echo):
    def table(content, *options):
        Path("in.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return tool("call", echo.url, "in.csv", *options)

    return table


@pytest.mark.usefixtures("any_fields")
def test_a_table_gives_the_clean_files_result_however_it_was_saved(send):
    results = {name: send(content, "--keep", "id") for name, content in SAVED.items()}

    assert {name: result.replies for name, result in results.items()} == dict.fromkeys(SAVED, EXPECTED)
    assert {result.code for result in results.values()} == {0}


CELLS = st.text(',;\t|"\n 0aé\u2028ස', max_size=6)


@settings(max_examples=150)
@given(
    rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_whatever_a_csv_writer_saves_is_read_back_exactly(tmp_path, rows, separator, quoting, encoding):
    numbered = [(f"{index:03}", *row) for index, row in enumerate(rows)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("id", "a", "b"), *numbered])
    (tmp_path / "in.csv").write_bytes(text.getvalue().encode(encoding))

    lines = list(read_file(str(tmp_path / "in.csv"), Fields(keep=["id"]), quoting="csv"))

    read = [(line.kept["id"], line.body["inputs"].get("a", ""), line.body["inputs"].get("b", "")) for line in lines]
    assert read == numbered


@pytest.mark.usefixtures("any_fields")
def test_a_table_in_doubt_names_the_cause_and_sends_nothing(send, echo):
    causes = {
        CLEAN.encode("cp1252"): "may be in a legacy encoding",
        b"PK\x03\x04 and so on": "is not a workbook that can be read",
        "id,text\n1,a\n2,Hello, you\n": "line 3 has ' you' in column 3",
        "id,text\n1,Two\nlines\n": "line 3 has 1 of the header's 2 cells",
        'id,text\n1,"Open\n2,b\n': "line 2: a cell opens with a quotation mark",
        "id,text,Text\n1,a,b\n": "columns 2 and 3 both stand for text",
        "key,text\n1,a\n": "names no column 'id' to keep",
        "id\n1\n": "every column is kept",
        "id,text\n": "holds no request",
        "": "holds no request",
    }
    for content, cause in causes.items():
        result = send(content, "--keep", "id")
        assert result.code != 0
        assert cause in result.log
    assert echo.asked == []


def test_a_byte_of_another_encoding_far_down_is_found_before_anything_is_sent(send, echo):
    result = send(b"text\n" + b"plain\n" * 5000 + b"caf\xe9\n")

    assert (result.code, echo.asked) == (1, [])
    assert "caf\\xe9" in result.log


def test_headings_are_matched_to_the_declared_fields(send, echo):
    echo.fields = FIELDS

    assert send("Say,Top K\na,1\n").replies == [{"text": "a", "top_k": "1"}]
    assert "'txet' is none of the handler's fields. The nearest is text" in send("txet\na\n").log
    assert "--keep" in send("id,text\n1,a\n").log
    assert "The first line must name the columns" in send("Hello,5\nBye,6\n").log


def test_a_single_column_may_hold_any_separator(send, echo):
    echo.fields = FIELDS

    result = send('text\nYes, please; now\n"No, thanks"\ntext\n')

    assert [reply["text"] for reply in result.replies] == ["Yes, please; now", "No, thanks", "text"]


def test_a_column_named_inputs_is_the_whole_of_it(send, echo):
    send("Inputs,top_k\nHello,2\nBye,\n", "--set", "seed=7", "--concurrency", 1)

    assert echo.bodies == [
        {"inputs": "Hello", "parameters": {"top_k": "2", "seed": 7}},
        {"inputs": "Bye", "parameters": {"seed": 7}},
    ]


def test_a_cell_may_be_as_long_as_a_document(send):
    assert send(f"text,top_k\n{'a' * 200_000},1\n").replies == [{"text": "a" * 200_000, "top_k": "1"}]


def test_a_refused_row_keeps_its_id_and_is_named_by_its_line(send):
    result = send('id,inputs\n1,"a\nb"\n\n2,bad\n', "--keep", "id")

    assert (result.code, result.replies[1]) == (1, {"id": "2", "reply": {"error": "inputs is bad"}})
    assert "line 5 failed" in result.log


def test_keep_takes_keys_out_of_request_lines(tool, echo):
    Path("in.jsonl").write_text('{"id": 7, "inputs": {"text": "a", "gold": null}}\n')

    result = tool("call", echo.url, "in.jsonl", "--keep", "id", "--keep", "gold")

    assert result.replies == [{"id": 7, "gold": None, "reply": {"text": "a"}}]
    assert echo.bodies == [{"inputs": {"text": "a"}}]
    assert "line 1 has no key 'name'" in tool("call", echo.url, "in.jsonl", "--keep", "name").log
    assert "would clash" in tool("call", echo.url, "in.jsonl", "--keep", "reply").log


def test_one_array_of_requests_is_sent_item_by_item(tool, echo):
    Path("in.json").write_text(json.dumps([{"inputs": "a"}, {"inputs": "b"}], indent=2))
    assert tool("call", echo.url, "in.json").replies == [{"echo": "a"}, {"echo": "b"}]

    Path("in.json").write_text('["a", "b"]')
    assert "item 1, 'a', is not a request" in tool("call", echo.url, "in.json").log


def test_a_table_resumes_though_it_was_sorted_renumbered_and_saved_another_way(send, echo):
    options = ["--keep", "id", "--out", "out.jsonl", "--concurrency", 1]
    echo.fail("POST", 500, skip=1)
    assert send("id,text,top_k\n1,a,5\n2,b,5\n3,c,5\n", *options).code == 1
    echo.requests.clear()

    result = send("\ufeffID;Text;top_k\r\n30;c;5\r\n20;b;5\r\n10;a;5\r\n40;d;5\r\n", *options)

    lines = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [line["id"] + line["reply"]["text"] for line in lines] == ["30c", "20b", "10a", "40d"]
    assert (result.code, [inputs["text"] for inputs in echo.asked]) == (0, ["b", "d"])


def test_a_table_resumes_though_its_columns_were_moved(send, echo):
    send("text,top_k\na,5\n", "--out", "out.jsonl")
    send("top_k,text\n5,a\n", "--out", "out.jsonl")

    assert len(echo.asked) == 1


def test_a_table_may_come_through_a_pipe(cloud, echo):
    result = cli("call", echo.url, "-", "--keep", "id", stdin=SEMICOLONS)

    assert list(map(json.loads, result.stdout.splitlines())) == EXPECTED


def test_run_lets_the_handler_read_each_cell_as_its_fields_type(tool, tmp_path):
    write_files(tmp_path / "handlers/parrot", PARROT)
    Path("in.tsv").write_text("ID\tSay\tTimes\tLoud\n01\t007\t2\t\n02\thi\t\tTRUE\n03\thi\tmany\t\n")

    result = tool("run", "parrot", "in.tsv", "--keep", "id", "--batch-size", 3)

    first, second, third = result.replies
    assert (first["id"], first["reply"]["generated_text"], second["reply"]["generated_text"]) == ("01", "007007", "HI")
    assert third["reply"]["error"].startswith("times is 'many'")
    assert result.code == 1


def test_run_spells_a_plain_handlers_fields_as_its_examples_do_and_resumes_until_the_code_changes(tool, tmp_path):
    write_files(tmp_path / "handlers/plain", PLAIN | {"examples/1.json": '{"inputs": {"userName": "a"}}'})
    Path("in.csv").write_text("USERNAME\nAda\n")
    arguments = ["run", "plain", "in.csv", "--out", "out.jsonl"]

    tool(*arguments)

    assert json.loads(Path("out.jsonl").read_text())["got"] == {"inputs": {"userName": "Ada"}}
    assert "Kept 1 of 1" in tool(*arguments).log
    write_files(tmp_path / "handlers/plain", {"handler.py": PLAIN["handler.py"].replace("v1", "v2")})
    assert "--restart" in tool(*arguments).log
    assert '"v1"' in Path("out.jsonl").read_text()
