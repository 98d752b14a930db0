"""Folders of images and sounds, and several such files."""

import json
from pathlib import Path

import pytest
from PIL import Image

from support import write_files
from support.media import b64, image_file, sound_file, tone
from support.serving import PARROT, PLAIN

PICTURES = {width: image_file(Image.new("RGB", (width, 1))) for width in (1, 2, 3)}
SOUND = sound_file(tone(0.05))


@pytest.fixture(autouse=True)
def files(tmp_path, echo):
    photos = {"b.PNG": PICTURES[2], "a.png": PICTURES[1], "trip/ගම.png": PICTURES[3], "._a.png": b"x", "notes.txt": "x"}
    write_files(tmp_path / "photos", photos)
    write_files(tmp_path, {"sounds/say-1.wav": SOUND, "sounds/say-2.wav": SOUND, "texts/a.txt": "x"})
    write_files(tmp_path / "handlers/parrot", PARROT)
    write_files(tmp_path / "handlers/plain", PLAIN)
    echo.fields = {"photo": {"x-media": "image"}, "audio": {"x-media": "audio"}}


def test_a_plain_handler_gets_each_picture_of_a_folder_and_a_damaged_one_fails_alone(tool):
    write_files(Path("photos"), {"c.png": b"\x89PNG and no more", "d.jpg": b""})

    result = tool("run", "plain", "photos")

    replies = {line["file"]: line["reply"] for line in result.replies}
    assert list(replies) == ["photos/a.png", "photos/b.PNG", "photos/c.png", "photos/d.jpg", "photos/trip/ගම.png"]
    assert [reply.get("size") for reply in replies.values()] == [[1, 1], [2, 1], None, None, [3, 1]]
    assert result.code == 1
    assert "photos/c.png failed" in result.log
    assert "photos/d.jpg is empty" in result.log
    assert "were left out: 1." in result.log


def test_files_fill_the_declared_fields_in_batches_with_the_other_fields_set(tool):
    files = ["photos/b.PNG", "sounds/say-1.wav", "photos/a.png"]

    result = tool("run", "parrot", *files, "--set", "text=Look", "--batch-size", 3)

    assert [line["file"] for line in result.replies] == files
    replies = [line["reply"] for line in result.replies]
    assert [(reply["generated_text"], reply["photo"], reply["audio_base64"]) for reply in replies] == [
        ("Look", b64(PICTURES[2]), None),
        ("Look", None, b64(SOUND)),
        ("Look", b64(PICTURES[1]), None),
    ]
    assert "singly" not in result.log


def test_a_folder_resumes_by_what_its_files_hold(tool, echo):
    tool("call", echo.url, "photos", "--out", "out.jsonl")
    echo.requests.clear()
    Path("photos/a.png").rename("photos/z.png")
    Path("photos/b.PNG").write_bytes(PICTURES[2] + b"edited")

    tool("call", echo.url, "photos", "--out", "out.jsonl")

    assert echo.asked == [{"photo": b64(PICTURES[2] + b"edited")}]
    last = json.loads(Path("out.jsonl").read_text().splitlines()[-1])
    assert last == {"file": "photos/z.png", "reply": {"photo": b64(PICTURES[1])}}


def test_the_sounds_of_a_folder_are_answered_into_another(tool, echo):
    result = tool("call", echo.url, "sounds", "--save-audio", "answers/")

    assert [line["reply"]["audio_file"] for line in result.replies] == ["answers/reply-1.wav", "answers/reply-2.wav"]
    assert Path("answers/reply-2.wav").read_bytes() == SOUND


def test_mistakes_send_nothing(tool, echo):
    causes = {
        ("texts",): "holds no image or sound",
        ("photos", "missing.png"): "There is no missing.png",
        ("photos", "texts/a.txt"): "is not an image or a sound",
        ("photos", "--image", "photos/a.png"): "would fill the same field",
        ("photos", "--keep", "id"): "--keep needs a table",
        ("sounds", "--save-audio", "sounds/say.wav"): "would overwrite the input sounds/say-1.wav",
        ("sounds/say-2.wav", "photos", "--save-audio", "./sounds/say"): "would overwrite the input sounds/say-2.wav",
    }
    for arguments, cause in causes.items():
        result = tool("call", echo.url, *arguments)
        assert (result.code, echo.asked) == (2, [])
        assert cause in result.log

    del echo.fields["audio"]
    assert "declares no audio field" in tool("call", echo.url, "photos", "sounds").log
    assert echo.asked == []
