import json
import random
import re
import textwrap

import pytest
from PIL import Image
from playwright.sync_api import expect

from support.media import b64, image_file, sound_file, tone
from support.playground import (
    AWKWARD,
    LAPTOP,
    PHONE,
    button,
    click,
    drop,
    in_sight,
    is_post,
    paste_picture,
    run_copied_curl,
    send,
    visiting,
    write_json,
)
from support.serving import PARROT, PLAIN, chromium, serving

pytestmark = pytest.mark.slow

HANDLER = textwrap.dedent(
    """
    import time
    from dataclasses import dataclass
    from typing import Any, Literal

    from common import request
    from common.endpoint import Endpoint
    from common.fields import field

    @dataclass(kw_only=True)
    class Request(request.Request):
        text: str = field(help="What to say. <b>Not bold</b>", bare=True, aliases=("say",))
        photo: Any = field(None, "A picture.", media="image")
        clip: Any = field(None, "A sound.", media="audio")
        times: int = field(1, "How often.", ge=0, le=5)
        context: str | list[str] = field("", "A text, or a list of them.")
        loud: bool = field(False, "In capitals.")
        fields: dict[str, Any] | list[Any] | None = field(None, "Come back.")
        mood: Literal["calm", "keen"] = field("calm", "How it feels.")
        think_mode: bool | None = field(None, "Comes back.")
        seed: int | None = field(None, "Comes back.")

    class EndpointHandler(Endpoint):
        request_type = Request
        reply_keys = {"generated_text": "The text."}

        def load(self, settings):
            self.loaded = True

        def predict(self, request):
            if request.text == "bug":
                return {}["colour"]
            while request.text == "wait":
                request.require_time("Waiting")
                time.sleep(0.01)
            text = (request.text.upper() if request.loud else request.text) * request.times
            media = {"audio_base64": request.clip, "found": [{"mask": request.photo}]}
            return {"generated_text": text, "seed": request.seed, **media}
    """
)
FILES = PARROT | {"handler.py": HANDLER, "examples/4-seed.json": '{"inputs": "Hi", "seed": 1234567890123456789}'}
PICTURE = image_file(Image.frombytes("RGB", (300, 300), random.Random(0).randbytes(270_000)))


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parrot")


@pytest.fixture(scope="module")
def parrot(folder):
    with serving(folder, files=FILES) as server:
        yield server


@pytest.fixture
def visit(browser):
    with visiting(browser) as visit:
        yield visit


@pytest.fixture
def page(visit, parrot):
    return visit(parrot)


def unfold_parameters(page):
    page.get_by_text("Parameters", exact=True).click()


def line_of(code):
    return HANDLER[: HANDLER.index(code)].count("\n") + 1


def test_the_first_example_is_ready_to_send_and_edits_keep_an_examples_other_values(page):
    send(page)
    expect(page.locator(".answer")).to_have_text("Hello")
    expect(page.locator("#status")).to_have_text("200 OK")
    expect(page.locator("#time")).to_have_text(re.compile(r"^[\d.]+ m?s$"))
    expect(page.locator("#announcer")).to_have_text("200 OK. Hello")

    click(page, "loud")
    expect(page.locator("#fields summary small")).to_have_text("times, loud")
    page.locator("#field-text").fill("Ho")
    send(page)
    expect(page.locator(".answer")).to_have_text("HOHO")


def test_each_kind_of_field_arrives_as_typed(page):
    unfold_parameters(page)
    page.get_by_label("times").fill("0")
    page.get_by_label("mood").select_option("keen")
    page.get_by_label("fields").fill('{"a": 1}')
    assert send(page)["parameters"] == {"times": 0, "mood": "keen", "fields": {"a": 1}}

    for text in ["[1, 2, 3]", '["a", 2]', '{"a": "b"}', "42", '"quoted"', "null"]:
        page.get_by_label("context").fill(text)
        assert send(page)["parameters"]["context"] == text
    page.get_by_label("context").fill('["a", "b"]')
    expect(page.get_by_text("Sent as a list.")).to_be_visible()
    assert send(page)["parameters"]["context"] == ["a", "b"]


@pytest.mark.parametrize("size", [PHONE, LAPTOP], ids=["phone", "laptop"])
def test_waiting_an_error_and_a_reply_come_into_sight_from_the_last_parameter(visit, parrot, size):
    page = visit(parrot, size)
    unfold_parameters(page)
    page.locator("#field-text").fill("wait")
    page.get_by_label("seed").fill("1")
    with page.expect_request(is_post):
        click(page, "Send")
    assert in_sight(page.locator(".waiting"))
    assert in_sight(button(page, "Stop"))
    click(page, "Stop")
    expect(page.locator("#status")).to_have_text("Stopped")

    page.locator("#field-text").fill("Hello")
    page.get_by_label("seed").fill("0,7")
    send(page)  # The handler has one thread, so an answer also shows that Stop freed it.
    expect(page.locator("#reply")).to_contain_text("seed is '0,7', but must be a whole number")
    assert in_sight(page.locator("#reply .notice"))

    page.get_by_label("seed").fill("7")
    send(page)
    assert in_sight(page.locator(".answer"))
    assert page.evaluate("document.documentElement.scrollWidth") == size["width"]


@pytest.mark.parametrize("size", [PHONE, LAPTOP], ids=["phone", "laptop"])
def test_tab_goes_through_the_parameters_in_reading_order_and_in_sight(visit, parrot, size):
    page = visit(parrot, size)
    page.locator("#fields summary").press("Enter")
    names = ["times", "context", "loud", "fields", "mood", "think_mode", "seed"]
    boxes = [page.locator(f".field:has(> #field-{name})").bounding_box() for name in names]
    places = [(box["y"], box["x"]) for box in boxes]
    assert places == sorted(places)

    for key, order in [("Tab", names), ("Shift+Tab", names[-2::-1])]:
        for name in order:
            page.keyboard.press(key)
            expect(page.locator(f"#field-{name}")).to_be_focused()
            assert in_sight(page.locator(":focus")), name


def test_the_focus_stays_near_a_button_that_goes_away(page):
    button(page, "Send").press("Enter")
    expect(page.locator("#status")).to_have_text("200 OK")
    expect(button(page, "Send")).to_be_focused()

    drop(page, page.locator(".drop:has(#field-photo)"), PICTURE, "cat.png")
    page.get_by_role("button", name="Remove cat.png").press("Enter")
    expect(button(page, "Choose an image")).to_be_focused()

    page.locator("#field-text").fill("wait")
    page.keyboard.press("Control+Enter")
    button(page, "Stop").press("Enter")
    expect(button(page, "Send")).to_be_focused()

    click(page, "loud")
    button(page, "Bring back my text").press("Enter")
    expect(page.locator("#request-content")).to_be_focused()


def test_what_was_typed_and_attached_outlives_a_page_load_and_an_example(page):
    page.locator("#field-text").fill("Mine")
    drop(page, page.locator(".drop:has(#field-photo)"), PICTURE)
    expect(page.locator("#request img")).to_be_visible()
    typed = send(page)

    page.reload()
    expect(page.locator("#field-text")).to_have_value("Mine")
    assert send(page) == typed

    click(page, "loud")
    click(page, "batch")
    page.reload()
    page.locator("#json").fill('{"unfinished')
    click(page, "Bring back my text")
    expect(page.locator("#field-text")).to_have_value("Mine")
    assert send(page) == typed
    click(page, "Bring back my text")
    expect(page.locator("#json")).to_have_value('{"unfinished')


def test_broken_json_is_named_with_its_place_and_not_sent(page):
    sent = []
    page.on("request", lambda request: is_post(request) and sent.append(request))
    unfold_parameters(page)
    page.get_by_label("fields").fill('{\n"age": "integer",\n}')
    unfold_parameters(page)

    click(page, "Send")

    expect(page.locator("#problem")).to_have_text(re.compile("^fields: Not valid JSON.*line 3 column 1"))
    expect(page.get_by_label("fields")).to_be_focused()
    assert in_sight(page.get_by_label("fields"))
    write_json(page, '{"inputs": "a",}')
    click(page, "Send")
    expect(page.locator("#problem")).to_have_text(re.compile("^Not valid JSON.*line 1 column 16"))
    assert sent == []


def test_the_form_says_why_it_cannot_hold_a_request(page):
    causes = {
        '{"inputs": "a",}': "Not valid JSON",
        "[1]": "The body is not an object",
        '{"inputs": "a", "parameters": 3}': "parameters is not an object",
        '{"inputs": "a", "parameters": {"colour": 1}}': 'no field "colour"',
        '{"inputs": ["One", "Two"]}': "a batch",
    }
    for text, cause in causes.items():
        write_json(page, text)
        click(page, "Form")
        expect(page.locator("#problem")).to_contain_text(cause)
        expect(page.locator("#json")).to_have_value(text)

    send(page)
    expect(page.locator(".answer")).to_have_text(["One", "Two"])


def test_a_choice_spelt_another_way_is_shown_and_default_leaves_it_out(page):
    write_json(page, '{"inputs": "a", "think_mode": "off", "mood": "KEEN"}')
    click(page, "Form")
    unfold_parameters(page)
    expect(page.get_by_label("think_mode")).to_have_value("off")

    page.get_by_label("think_mode").select_option("default")

    assert send(page)["parameters"] == {"mood": "KEEN"}


@pytest.mark.parametrize(
    "body",
    [
        {"inputs": {"text": "Won", "say": "Lost"}},
        {"inputs": {"say": "Lost", "text": "Won"}},
        {"inputs": {"say": "Won", "text": None}},
        {"inputs": {"text": "Lost"}, "parameters": {"say": "Won"}},
    ],
)
def test_of_a_field_and_its_alias_the_form_shows_the_one_that_the_handler_uses(page, body):
    write_json(page, json.dumps(body))
    send(page)
    expect(page.locator(".answer")).to_have_text("Won")

    click(page, "Form")

    expect(page.locator("#field-text")).to_have_value("Won")


def test_on_a_phone_the_buttons_suit_a_finger_and_a_stopped_server_stays_in_sight(visit, tmp_path):
    with serving(tmp_path, files=FILES) as server:
        page = visit(server, PHONE)
        send(page)
        heights = [each.bounding_box()["height"] for each in page.locator("button:visible").all()]
        assert len(heights) > 8 and min(heights) >= 44
        expect(page.locator("h1")).not_to_be_in_viewport()

    expect(page.locator("#health")).to_have_text("Offline")
    assert in_sight(page.locator("#health"))


def test_long_numbers_keep_their_digits_both_ways(page):
    click(page, "seed")
    page.locator("#field-text").fill("Edited")
    assert send(page)["parameters"] == {"seed": 1234567890123456789}
    expect(page.locator("#reply dl")).to_contain_text("1234567890123456789")
    expect(page.locator("#reply pre")).to_contain_text("1234567890123456789")

    unfold_parameters(page)
    page.get_by_label("seed").fill("18446744073709551615")
    page.get_by_label("fields").fill("[9007199254740993]")
    assert send(page)["parameters"] == {"seed": 2**64 - 1, "fields": [2**53 + 1]}


def test_a_reply_is_marked_as_old_once_the_request_changes(page):
    changes = [
        lambda: drop(page, page.locator(".drop:has(#field-photo)"), PICTURE),
        lambda: click(page, "loud"),
        lambda: page.locator("#field-text").press("x"),
    ]
    for change in changes:
        send(page)
        expect(page.locator("#old")).to_be_hidden()
        change()
        expect(page.locator("#old")).to_have_text("Old reply: the request has changed since.")


def test_replies_warnings_and_help_are_text_and_the_curl_command_survives_a_shell(page):
    write_json(page, json.dumps({"inputs": AWKWARD, "<i>odd</i>": 1}, ensure_ascii=False))

    send(page)

    assert page.locator(".answer").text_content() == AWKWARD
    expect(page.locator("#reply .notice")).to_contain_text("<i>odd</i>")
    assert page.locator("main :is(img, b, i)").count() == 0
    assert run_copied_curl(page)["generated_text"] == AWKWARD


def test_a_dropped_image_is_sent_whole_by_the_page_and_by_curl_and_shown_in_the_reply(page):
    drop(page, page.locator("h1"), PICTURE, '<b>"a\\b»$&.png', "image/png")

    expect(page.locator("#request img")).to_have_js_property("naturalWidth", 300)
    assert send(page)["inputs"]["photo"] == b64(PICTURE)
    expect(page.locator("#reply img")).to_have_js_property("naturalWidth", 300)
    assert len(page.locator(".side").text_content()) < 2000
    assert run_copied_curl(page)["found"] == [{"mask": b64(PICTURE)}]
    page.get_by_role("button", name="Remove").click()
    assert "photo" not in send(page)["inputs"]


@pytest.mark.parametrize("focused", ["h1", "#field-text"])
def test_a_pasted_image_is_taken_and_named_wherever_the_focus_is(page, focused):
    page.locator(focused).click()

    paste_picture(page, PICTURE)

    expect(page.locator(".drop:has(#field-photo) figcaption")).to_contain_text("image.png")
    expect(page.locator("#request img")).to_have_js_property("naturalWidth", 300)


def test_chosen_audio_comes_back_and_plays(page):
    sound = {"name": "tone.wav", "mimeType": "audio/wav", "buffer": sound_file(tone(0.2))}
    page.locator("#field-clip").set_input_files(sound)

    send(page)

    player = page.locator("#reply audio")
    player.evaluate("(audio) => audio.play()")
    expect(player).to_have_js_property("ended", True)
    assert player.evaluate("(audio) => audio.duration") == pytest.approx(0.2, abs=0.01)


def test_send_ends_a_recording_and_sends_it_in_place_of_the_sound_before(page):
    from common.audio import decode_audio

    before = sound_file(tone(0.05))
    drop(page, page.locator(".drop:has(#field-clip)"), before)
    click(page, "Record")
    expect(button(page, "Stop recording")).to_be_visible()
    page.wait_for_timeout(1000)

    recording = send(page)["inputs"]["clip"]

    assert len(decode_audio(recording, 16_000, max_seconds=600)) > 1600
    expect(page.locator("#request figcaption")).to_contain_text("Recording")
    expect(button(page, "Record")).to_be_visible()


def test_a_large_file_is_a_short_label_in_json_whether_chosen_or_pasted(page, tmp_path):
    (tmp_path / "long.wav").write_bytes(sound_file(tone(0.1)).ljust(21_000_000, b"\1"))
    page.locator("#field-clip").set_input_files(tmp_path / "long.wav")

    click(page, "JSON")

    expect(page.locator("#json")).to_have_value(re.compile(r'"clip": "«long.wav, 21.0 MB #\w+»"'))
    assert len(page.content()) < 20_000

    pasted = {"inputs": {"text": "a", "photo": f"data:image/png;base64,{b64(PICTURE)}"}}
    page.evaluate("(text) => navigator.clipboard.writeText(text)", json.dumps(pasted))
    page.locator("#json").press("Control+A")
    page.keyboard.press("Control+V")
    expect(page.locator("#json")).to_have_value(re.compile("«image.png"))
    assert send(page) == pasted


@pytest.mark.parametrize("kind", ["platform", "handlerkit"])
def test_typing_goes_on_through_reloads_and_a_bug_is_shown_with_its_line(visit, tmp_path, kind):
    with serving(tmp_path, "--reload", "--server", kind, files=FILES) as server:
        page = visit(server)
        unfold_parameters(page)
        page.get_by_label("context").fill("()")
        page.keyboard.press("ArrowLeft")
        send(page)
        page.get_by_label("context").focus()

        (tmp_path / "handler.py").write_text(HANDLER.replace("time.sleep(0.01)", "time.sleep(0.02)"))
        expect(page.locator("#old")).to_have_text("Old reply: the handler has reloaded since.")
        (tmp_path / "handler.py").write_text(HANDLER.replace("How often.", "How many times."))
        typed = ""
        while not typed or page.get_by_text("How often.").count():
            page.keyboard.type("word ", delay=20)
            typed += "word "
        page.keyboard.type("end")

        expect(page.get_by_text("How many times.")).to_be_visible()
        assert send(page)["parameters"] == {"context": f"({typed}end)"}

        page.locator("#field-text").fill("bug")
        send(page)
        place = f"{tmp_path / 'handler.py'}:"
        expect(page.locator("#reply .bad")).to_contain_text(f"KeyError at {place}{line_of('return {}[')}")
        (tmp_path / "handler.py").write_text(HANDLER.replace("loaded = True", "loaded = true"))
        expect(page.locator("#broken")).to_contain_text(f"NameError at {place}{line_of('self.loaded')}")
        expect(page.locator("#field-text")).to_have_value("bug")


def test_a_plain_handler_gets_a_json_editor_and_the_page_follows_a_reload(visit, tmp_path):
    with serving(tmp_path, "--reload", files=PLAIN) as server:
        page = visit(server)
        expect(page.locator("#views")).to_be_hidden()
        page.locator("#json").fill('{"inputs": ""}')
        page.locator("#json").evaluate("(editor) => editor.setSelectionRange(12, 12)")
        drop(page, page.locator("#json"), b"abc")
        assert send(page) == {"inputs": "YWJj"}

        (tmp_path / "handler.py").write_text("raise OSError('<b>no weights</b>')")

        expect(page.locator("#broken")).to_contain_text("<b>no weights</b>")
    expect(page.locator("#health")).to_have_text("Offline")
    send(page)
    expect(page.locator("#status")).to_have_text("No reply")
