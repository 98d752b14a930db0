import json
from pathlib import Path

import pytest
from PIL import Image

from handlerkit.call.attachments import Attachments
from handlerkit.call.fields import Fields
from handlerkit.workspace import find_handler
from handlerkit.workspace.request_file import Line
from support import ROOT, write_files
from support.media import b64, image_file, sound_file, tone
from support.serving import PARROT, PLAIN

PICTURE, OLD_PICTURE = (image_file(Image.new("RGB", size)) for size in ((3, 2), (9, 9)))
SOUND = sound_file(tone(0.05))


@pytest.fixture(autouse=True)
def files(tmp_path):
    write_files(tmp_path, {"cat.png": PICTURE, "old.png": OLD_PICTURE, "say.wav": SOUND, "empty": b""})
    write_files(tmp_path / "handlers/parrot", PARROT)
    write_files(tmp_path / "handlers/plain", PLAIN)


def test_run_fills_the_declared_fields_of_the_first_example_and_saves_the_audio(tool):
    [reply] = tool("run", "parrot", "--image", "cat.png", "--audio", "say.wav", "--save-audio", "out/a.wav").replies

    assert (reply["generated_text"], reply["photo"], reply["audio_file"]) == ("Hello", b64(PICTURE), "out/a.wav")
    assert "audio_base64" not in reply
    assert Path("out/a.wav").read_bytes() == SOUND


def test_a_file_replaces_the_requests_own_wherever_that_stands(tool):
    old = b64(OLD_PICTURE)
    bodies = [
        {"inputs": {"text": "a", "img": old}},
        {"inputs": "a", "parameters": {"photo": old}},
        {"inputs": ["a", {"text": "b", "photo": old}], "img": old},
    ]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, bodies)))

    first, second, batch = tool("run", "parrot", "in.jsonl", "--image", "cat.png").replies

    assert [(reply["photo"], reply["warnings"]) for reply in (first, second, *batch)] == [(b64(PICTURE), [])] * 4


def test_each_returned_sound_gets_a_file_of_its_own(tool, requests):
    tool("run", "parrot", requests("a", ["b", "c"]), "--audio", "say.wav", "--save-audio", "sounds/")

    assert sorted(path.name for path in Path("sounds").glob("[!.]*")) == [
        "reply-1.wav",
        "reply-2-0.wav",
        "reply-2-1.wav",
    ]


def test_a_plain_handler_gets_a_lone_file_as_the_platform_gives_it(tool):
    assert tool("run", "plain", "--image", "cat.png").replies == [{"size": [3, 2]}]
    assert tool("run", "plain", "--audio", "say.wav").replies == [{"bytes": len(SOUND)}]


def test_call_uses_the_usual_fields_for_a_url(tool, echo, requests):
    images = ["--image", "cat.png", "--image", "old.png"]

    result = tool("call", echo.url, requests({"text": "a"}), *images, "--audio", "say.wav", "--save-audio", "back")

    assert result.replies == [{"text": "a", "images": [b64(PICTURE), b64(OLD_PICTURE)], "audio_file": "back.wav"}]
    assert Path("back.wav").read_bytes() == SOUND


def test_a_usual_field_is_filled_though_it_is_declared_as_plain_text(tool, echo, requests):
    echo.fields = {"text": {"type": "string"}, "image": {"type": "string"}}

    assert tool("call", echo.url, requests({}), "--image", "cat.png").replies == [{"image": b64(PICTURE)}]


def test_a_changed_file_is_a_new_request(tool, echo, requests):
    arguments = ["call", echo.url, requests({}), "--image", "cat.png", "--out", "out.jsonl"]
    tool(*arguments)
    Path("cat.png").write_bytes(OLD_PICTURE)

    tool(*arguments)

    assert json.loads(Path("out.jsonl").read_text()) == {"image": b64(OLD_PICTURE)}


@pytest.mark.parametrize(
    ("name", "inputs", "expected"),
    [
        ("vision_chat", "What is it?", {"text": "What is it?", "image": b64(PICTURE)}),
        ("vision_chat", b64(OLD_PICTURE), {"image": b64(PICTURE)}),
        ("audio_flamingo", "What is it?", {"prompt": "What is it?", "audio_base64": b64(SOUND)}),
    ],
    ids=["question", "old image", "prompt"],
)
def test_bare_inputs_beside_a_file(tmp_path, name, inputs, expected):
    paths = ([tmp_path / "cat.png"], []) if name == "vision_chat" else ([], [tmp_path / "say.wav"])

    content, _ = Attachments.read(Fields(find_handler(name, ROOT)), *paths).encode(Line(1, {"inputs": inputs}))

    assert json.loads(content) == {"inputs": expected}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["parrot", "--image", "missing.png"], "Cannot read missing.png"),
        (["parrot", "--audio", "empty"], "is empty"),
        (["parrot", "--image", "cat.png", "--image", "old.png"], "takes one"),
        (["parrot", "--audio", "say.wav", "--save-audio", "./say.wav"], "would overwrite"),
        ([ROOT / "handlers/teapot", "--image", "cat.png"], "declares no image field"),
    ],
)
def test_mistakes_are_caught_before_the_model_loads(tool, arguments, message):
    result = tool("run", *arguments)

    assert result.code == 2
    assert message in result.log
