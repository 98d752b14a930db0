"""No command replaces what it did not write, or what has been changed since."""

import json
import shutil
from pathlib import Path

import pytest

from handlerkit.workspace.outputs import RECORDS, is_output
from support.media import b64, sound_file, tone

OUT = Path("out.jsonl")
SOUND, OTHER_SOUND = sound_file(tone(0.05)), sound_file(tone(0.06))


def test_compare_replaces_only_its_own_unchanged_output(tool, echo, other, requests):
    arguments = ["compare", echo.url, other.url, requests("a"), "--out", OUT]
    OUT.write_text("my notes")
    assert (tool(*arguments).code, OUT.read_text(), echo.asked) == (1, "my notes", [])

    OUT.unlink()
    other.reply = lambda _: "else"
    tool(*arguments)
    other.reply = lambda _: "again"
    tool(*arguments)
    assert json.loads(OUT.read_text())["b"] == "again"

    OUT.write_text("checked")
    assert "has been changed" in tool(*arguments).log
    assert OUT.read_text() == "checked"


def test_compare_and_call_do_not_take_each_others_output(tool, echo, other, requests):
    tool("call", echo.url, requests("a"), "--out", OUT)
    assert tool("compare", echo.url, other.url, "in.jsonl", "--out", OUT).code == 1
    assert json.loads(OUT.read_text()) == {"echo": "a"}

    other.reply = lambda _: "else"
    tool("compare", echo.url, other.url, "in.jsonl", "--out", "differences.jsonl")
    assert tool("call", echo.url, "in.jsonl", "--out", "differences.jsonl").code == 1
    assert "paths" in Path("differences.jsonl").read_text()


@pytest.mark.parametrize("flags", [[], ["--resume"], ["--restart"]])
@pytest.mark.parametrize("recorded", [True, False], ids=["finished", "killed or of 0.1"])
def test_an_edited_output_is_left_alone(tool, echo, requests, flags, recorded):
    tool("call", echo.url, requests("a", "b"), "--out", OUT)
    edited = OUT.read_text().replace('"b"', '"corrected"')
    OUT.write_text(edited)
    if not recorded:
        shutil.rmtree(RECORDS, ignore_errors=True)

    result = tool("call", echo.url, requests("a", "b", "c"), "--out", OUT, *flags)

    assert (result.code, OUT.read_text(), len(echo.asked)) == (1, edited, 2)
    assert "has been changed" in result.log


def test_an_edited_output_can_be_moved_aside_with_no_request_sent_twice(tool, echo, requests):
    tool("call", echo.url, requests("a"), "--out", OUT)
    OUT.rename("edited.jsonl")

    assert tool("call", echo.url, requests("a", "b"), "--out", OUT, "--resume").code == 0
    assert echo.asked == ["a", "b"]


def test_an_output_that_is_edited_during_the_run_is_left_alone(tool, echo, requests):
    tool("call", echo.url, requests("a"), "--out", OUT)
    echo.before = lambda _: OUT.write_text("edited meanwhile")

    assert tool("call", echo.url, requests("a", "b"), "--out", OUT).code == 1
    assert OUT.read_text() == "edited meanwhile"


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.journal"])
def test_restart_replaces_no_file_of_the_users(tool, echo, requests, name):
    Path(name).write_text("my notes")

    assert tool("call", echo.url, requests("a"), "--out", OUT, "--restart").code == 1
    assert Path(name).read_text() == "my notes"


@pytest.mark.parametrize(
    ("name", "texts", "options"),
    [("june.csv", "abx", []), ("may.csv", "axy", []), ("may.csv", "abc", ["--set", "temperature=1"])],
    ids=["another file", "mostly other rows", "another parameter"],
)
def test_another_input_does_not_drop_earlier_replies(tool, echo, name, texts, options):
    Path("may.csv").write_text("inputs\na\nb\nc\n")
    tool("call", echo.url, "may.csv", "--out", OUT)
    earlier = OUT.read_text()
    Path(name).write_text("\n".join(["inputs", *texts]))
    arguments = ["call", echo.url, name, "--out", OUT, *options]

    for _ in range(2):
        assert (tool(*arguments).code, OUT.read_text(), len(echo.asked)) == (1, earlier, 3)

    assert tool(*arguments, "--resume").code == 0
    assert [json.loads(line)["echo"] for line in OUT.read_text().splitlines()] == list(texts)
    assert "Kept 3 of 3" in tool(*arguments).log


def test_a_renamed_input_that_drops_nothing_goes_on(tool, echo, requests):
    tool("call", echo.url, requests("a"), "--out", OUT)

    assert tool("call", echo.url, requests("a", "b").rename("more.jsonl"), "--out", OUT).code == 0


def test_saved_audio_replaces_only_saved_audio(tool, echo, requests):
    arguments = ["call", echo.url, requests("a"), "--save-audio", "answer.wav"]
    echo.reply = lambda _: {"audio": b64(SOUND)}
    tool(*arguments)
    echo.reply = lambda _: {"audio": b64(OTHER_SOUND)}
    assert (tool(*arguments).code, Path("answer.wav").read_bytes()) == (0, OTHER_SOUND)
    assert is_output(Path("answer.wav"))

    for mine in ("answer.wav", "take-2.wav"):
        Path(mine).write_bytes(b"my recording")
    assert tool(*arguments).code == 1
    assert tool("call", echo.url, requests("a", "b"), "--save-audio", "take").code == 1
    assert {Path(mine).read_bytes() for mine in ("answer.wav", "take-2.wav")} == {b"my recording"}
    assert len(echo.asked) == 2


def test_saved_audio_that_another_output_names_is_not_replaced(tool, echo, requests):
    echo.reply = lambda inputs: {"audio": b64(SOUND if inputs == "a" else OTHER_SOUND)}
    tool("call", echo.url, requests("a"), "--save-audio", "sounds/", "--out", "a.jsonl")

    result = tool("call", echo.url, requests("b"), "--save-audio", "sounds/", "--out", "b.jsonl")

    assert (result.code, Path("sounds/reply.wav").read_bytes()) == (1, SOUND)


def test_a_run_with_saved_audio_resumes_with_no_records(tool, echo, requests):
    echo.reply = lambda _: [{"audio": b64(SOUND), "text": "hi"}]
    arguments = ["call", echo.url, requests("a", "b"), "--save-audio", "answer.wav", "--out", OUT]
    tool(*arguments)
    shutil.rmtree(RECORDS, ignore_errors=True)

    assert (tool(*arguments).code, len(echo.asked)) == (0, 2)
