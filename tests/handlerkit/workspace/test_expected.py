import pytest

from handlerkit.errors import Failure
from handlerkit.workspace import Handler, all_handlers
from handlerkit.workspace.expected import examples_in, examples_of, expected_faults
from support import ROOT, write_files

FILES = {
    "examples/a.json": b'{"inputs": 1}',
    "examples/a.expected": b'\xef\xbb\xbf{"format": 1,\r\n"reply": {"score": 0.5, "n": 1}, "tolerance": 0.1}\r\n',
    "examples/b.jsonl": b'{"inputs": 2}\n\n{"inputs": 3}\n',
    "examples/b.expected": b'{}\n{"reply": null}\n',
    "examples/c.json": b'{"inputs": 4}',
    "examples/.hidden.json": b"{",
    "examples/deeper/d.json": b"{",
}


@pytest.fixture
def handler(tmp_path):
    write_files(tmp_path, FILES)
    return Handler(tmp_path)


def test_a_folder_and_a_commit_give_the_same_examples(handler):
    examples = examples_of(handler)

    assert examples == examples_in(FILES, FILES.get)
    assert [each.place for each in examples] == [
        f"examples/{each}" for each in ("a.json:1", "b.jsonl:1", "b.jsonl:3", "c.json:1")
    ]
    assert [path.name for path in handler.examples] == ["a.json", "b.jsonl", "c.json"]
    assert not list(expected_faults(handler))


def test_a_reply_is_held_to_its_own_line(handler):
    scored, anything, nothing, without_a_file = examples_of(handler)
    scored.require({"score": 0.6, "n": 1, "more": True})
    anything.require("a")
    without_a_file.require("a")

    with pytest.raises(Failure, match='reply is "a", expected null'):
        nothing.require("a")
    with pytest.raises(Failure) as caught:
        scored.require({"score": 0.7})
    assert caught.value.kind == "unexpected-reply" and "examples/a.expected" in caught.value.fix
    assert caught.value.problem == "reply.score is 0.7, expected 0.5; reply.n is absent, expected 1."


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("", "bad-expectation"),
        ("{'reply': 1}", "bad-expectation"),
        ('"Paris"', "bad-expectation"),
        ('{"generated_text": "Paris"}', "bad-expectation"),
        ("{}\n{}", "bad-expectation"),
        ('{"reply": 1, "tolerance": -1}', "bad-expectation"),
        ('{"reply": 1, "tolerance": NaN}', "bad-expectation"),
        ('{"reply": [{"$contains": "a", "score": 1}]}', "bad-expectation"),
        ('{"format": "one"}', "bad-expectation"),
        ('{"format": 2, "replies": []}', "newer-format"),
        (b'{"reply": "caf\xe9"}', "not-text"),
    ],
)
def test_a_broken_file_is_reported(handler, text, kind):
    write_files(handler.folder, {"examples/c.expected": text})

    assert [(path, error.kind) for path, error in expected_faults(handler)] == [("examples/c.expected", kind)]
    with pytest.raises((Failure, ValueError), match=r"c\.expected"):
        examples_of(handler)


def test_a_file_without_its_example_is_reported(handler):
    (handler.folder / "examples/a.json").unlink()

    faults = [(path, error.kind) for path, error in expected_faults(handler)]
    assert faults == [("examples/a.expected", "orphaned-expectation")]


@pytest.mark.parametrize("shipped", all_handlers(ROOT), ids=lambda each: each.name)
def test_the_shipped_files_are_sound(shipped):
    assert not list(expected_faults(shipped))
