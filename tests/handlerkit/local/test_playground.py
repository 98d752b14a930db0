import json
import random
import re
import subprocess

import pytest
from PIL import Image
from playwright.sync_api import expect

from support.media import b64, image_file, sound_file, tone
from support.serving import PARROT, PLAIN, chromium, serving

pytestmark = pytest.mark.slow

AWKWARD = 'It\'s "$HOME" `id` \\n ! <img src=x onerror="document.title=1"><b>සිංහල</b>\nEND_OF_BODY'


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("parrot"), files=PARROT) as server:
        yield server


@pytest.fixture
def visit(browser):
    """Opens a playground, and holds the page to no script errors and no other host."""
    errors, foreign = [], []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:

        def visit(server):
            page = context.new_page()
            page.on("pageerror", lambda error: errors.append(error))
            page.on("request", lambda request: server.url in request.url or foreign.append(request.url))
            page.goto(f"{server.url}/playground")
            expect(page.locator("#health")).to_have_text("Ready")
            return page

        yield visit
    assert (errors, foreign) == ([], [])


@pytest.fixture
def page(visit, parrot):
    return visit(parrot)


def click(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def send(page):
    with page.expect_response(lambda response: response.request.method == "POST") as posted:
        click(page, "Send")
    expect(page.locator("#send")).to_be_enabled()
    return posted.value.json()


def drop(page, target, data):
    transfer = page.evaluate_handle(
        """(encoded) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([Uint8Array.from(atob(encoded), (byte) => byte.charCodeAt(0))], "file"));
            return transfer;
        }""",
        b64(data),
    )
    target.dispatch_event("drop", {"dataTransfer": transfer})


def run_copied_curl(page):
    click(page, "Copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    command = page.evaluate("navigator.clipboard.readText()")
    return json.loads(subprocess.run(["sh"], input=command.encode(), capture_output=True, check=True).stdout)


def test_the_first_example_is_ready_to_send(page):
    expect(page.locator("#field-text")).to_have_value("Hello")

    send(page)

    expect(page.locator(".answer")).to_have_text("Hello")
    expect(page.locator("#status")).to_have_text("200 OK")
    expect(page.locator("#time")).to_have_text(re.compile(r"^[\d.]+ m?s$"))


def test_an_example_fills_the_form_and_edits_keep_its_other_values(page):
    click(page, "loud")
    expect(page.locator("#field-text")).to_have_value("Hey")
    expect(page.locator("#fields summary small")).to_have_text("times, loud")
    page.locator("#field-text").fill("Ho")

    assert send(page)["generated_text"] == "HOHO"


def test_each_kind_of_field_arrives_as_typed(page):
    page.get_by_text("Parameters", exact=True).click()
    page.get_by_label("times").fill("0")
    page.get_by_label("mood").select_option("keen")
    page.get_by_label("seed").fill("18446744073709551615")
    page.get_by_label("tags").fill('["a", "b"]')

    reply = send(page)

    assert [reply[key] for key in ("generated_text", "mood", "tags")] == ["", "keen", ["a", "b"]]
    assert reply["seed"] == "18446744073709551615"


def test_a_refusal_shows_the_handlers_message(page):
    page.get_by_text("Parameters", exact=True).click()
    page.get_by_label("times").fill("0,7")

    send(page)

    expect(page.locator("#status")).to_have_text("400 Bad Request")
    expect(page.locator("#reply")).to_contain_text("times is '0,7', but must be a whole number")


def test_a_batch_stays_json_and_gets_a_reply_an_item(page):
    click(page, "batch")
    click(page, "Form")
    expect(page.locator("#problem")).to_be_visible()

    send(page)

    expect(page.locator(".answer")).to_have_text(["One", "Two"])


def test_replies_warnings_and_help_are_text_and_the_curl_command_survives_a_shell(page):
    click(page, "JSON")
    page.locator("#json").fill(json.dumps({"inputs": AWKWARD, "<i>odd</i>": 1}, ensure_ascii=False))

    reply = send(page)

    assert page.locator(".answer").text_content() == AWKWARD
    expect(page.locator("#reply .notice")).to_contain_text("<i>odd</i>")
    assert page.locator("main :is(img, b, i)").count() == 0
    assert run_copied_curl(page) == reply


def test_a_dropped_image_is_sent_whole_by_the_page_and_by_curl(page):
    picture = image_file(Image.frombytes("RGB", (300, 300), random.Random(0).randbytes(270_000)))

    drop(page, page.locator(".drop:has(#field-photo)"), picture)

    expect(page.locator("#request img")).to_have_js_property("naturalWidth", 300)
    assert send(page)["photo"] == b64(picture)
    assert len(page.locator("#curl").text_content()) < 500
    assert run_copied_curl(page)["photo"] == b64(picture)
    click(page, "Remove")
    assert send(page)["photo"] is None


def test_chosen_audio_comes_back_and_plays(page):
    sound = {"name": "tone.wav", "mimeType": "audio/wav", "buffer": sound_file(tone(0.5))}
    page.locator("#field-clip").set_input_files(sound)
    expect(page.locator("#request audio")).to_be_visible()

    send(page)

    player = page.locator("#reply audio")
    player.evaluate("(audio) => audio.play()")
    expect(player).to_have_js_property("ended", True)
    assert player.evaluate("(audio) => audio.duration") == pytest.approx(0.5, abs=0.01)


def test_a_recording_is_audio_that_handlers_can_decode(page):
    from common.audio import decode_audio

    click(page, "Record")
    expect(page.get_by_role("button", name="Stop recording")).to_be_visible()
    page.wait_for_timeout(1500)
    click(page, "Stop recording")
    expect(page.locator("#request audio")).to_be_visible()

    assert len(decode_audio(send(page)["audio_base64"], 16_000, max_seconds=600)) > 1600


def test_a_plain_handler_gets_a_json_editor_and_the_page_follows_a_reload(visit, tmp_path):
    with serving(tmp_path, "--reload", files=PLAIN) as server:
        page = visit(server)
        expect(page.locator("#modes")).to_be_hidden()
        page.locator("#json").fill('{"inputs": ""}')
        page.locator("#json").evaluate("(editor) => editor.setSelectionRange(12, 12)")
        drop(page, page.locator("#json"), b"abc")
        expect(page.locator("#json")).to_have_value('{"inputs": "YWJj"}')
        assert send(page)["got"] == {"inputs": "YWJj"}

        (tmp_path / "handler.py").write_text("raise OSError('<b>no weights</b>')")

        expect(page.locator("#broken")).to_contain_text("<b>no weights</b>")
        expect(page.locator("#json")).to_have_value('{"inputs": "YWJj"}')
    expect(page.locator("#health")).to_have_text("Offline")
