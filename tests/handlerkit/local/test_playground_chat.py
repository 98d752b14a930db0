import json
import os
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
    end_in_sight,
    in_sight,
    is_post,
    paste_picture,
    run_copied_curl,
    send,
    visiting,
    write_json,
)
from support.serving import chromium, serving

pytestmark = pytest.mark.slow

HANDLER = textwrap.dedent(
    """
    import json, time
    from dataclasses import dataclass
    from pathlib import Path
    from typing import Any

    from common import request
    from common.endpoint import Endpoint
    from common.errors import Refusal
    from common.fields import field
    from common.generation.messages import read_messages
    from common.piece import Piece

    @dataclass(kw_only=True)
    class Request(request.Request):
        prompt: str | None = field(None, "Follows the messages.", bare=True)
        messages: list[Any] | None = field(None, "The conversation.", media="embedded")
        image: Any = field(None, "A picture.", media="image")
        audio: Any = field(None, "A sound.", media="audio")
        system_prompt: str | None = field(None, "Comes first.")
        tools: list[Any] | None = field(None, "The first is called for each word after CALL.")
        gate: str = field("/", "At GATE, the reply waits until this path exists.")

    class EndpointHandler(Endpoint):
        request_type = Request
        reply_keys = {"generated_text": "The last message again."}

        def load(self, settings):
            pass

        def predict(self, request):
            if request.tools:
                return self.calls(request)
            return {"generated_text": "".join(self.words(request))}

        def calls(self, request):
            thought, _, cities = "".join(self.words(request)).partition("CALL")
            name = request.tools[0]["function"]["name"]
            functions = [{"name": name, "arguments": json.dumps({"city": city})} for city in cities.split()]
            calls = [{"id": f"c{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
            return {"generated_text": "" if calls else "Done", "reasoning_content": thought, "tool_calls": calls}

        def stream(self, request):
            if request.tools:
                yield from (Piece("", reasoning=word) for word in self.words(request))
                return self.calls(request)
            said = ""
            for word in self.words(request):
                if word == "SOURCES ":
                    yield {"sources": [{"text": "<b>Bees make honey.", "score": 0.5}]}
                    continue
                yield {"text": word} if word == "EVENT " else word
                said += word
            reason = "time_limit" if "LATE" in said else "stop"
            return {"generated_text": said, "finish_reason": reason, "usage": {"words": len(said.split())}}

        def words(self, request):
            if request.tools:
                text = request.messages[-1]["content"]
            else:
                text = request.prompt or read_messages(request.messages, 100, [])[-1].parts[-1]
            for word in text.split(" "):
                while word == "WAIT" or (word == "GATE" and not Path(request.gate).exists()):
                    request.require_time("Waiting")
                    time.sleep(0.01)
                if word == "REFUSE":
                    raise Refusal("Not that.", "Ask otherwise.")
                if word == "BUG":
                    raise KeyError("colour")
                yield word + " "
    """
)
FILES = {
    "endpoint.toml": 'summary = "Says it back"\n',
    "examples/1-hello.json": '{"inputs": "Hello"}',
    "handler.py": HANDLER,
}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def platform(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("talker"), files=FILES) as server:
        yield server


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("talker"), "--server", "handlerkit", files=FILES) as server:
        yield server


@pytest.fixture
def visit(browser):
    with visiting(browser) as visit:
        yield visit


@pytest.fixture
def page(visit, platform):
    return visit(platform)


def user(content):
    return {"role": "user", "content": content}


def model(content):
    return {"role": "assistant", "content": content}


def say(page, text):
    """The messages that were sent."""
    page.locator("#message").fill(text)
    return send(page)["inputs"]["messages"]


def start_saying(page, text):
    page.locator("#message").fill(text)
    with page.expect_request(is_post):
        page.locator("#message").press("Enter")


def start_gated(page, folder, text):
    """The reply waits at the word GATE, until `folder` has a file named open."""
    page.locator("#settings summary").click()
    page.locator("#setting-gate").fill(str(folder / "open"))
    start_saying(page, text)


def test_a_conversation_is_held_as_text_on_a_server_that_cannot_stream(page):
    expect(page.locator("#no-streaming")).to_be_visible()
    page.locator("#settings").get_by_label("system_prompt").fill("Be brief.")
    assert send(page) == {"inputs": {"system_prompt": "Be brief.", "messages": [user("Hello")]}}
    expect(page.locator("#message")).to_have_value("")

    assert say(page, AWKWARD) == [user("Hello"), model("Hello "), user(AWKWARD)]

    assert page.locator(".said").all_text_contents() == ["Hello", AWKWARD]
    assert page.locator(".answer").all_text_contents() == ["Hello ", f"{AWKWARD} "]
    assert page.locator("main :is(img, b)").count() == 0
    click(page, "Send")
    expect(page.locator("#problem")).to_have_text("Write a message first.")


def test_a_conversation_outlives_a_page_load_can_be_edited_as_json_and_started_anew(page):
    send(page)
    page.locator("#message").fill("Half a")
    page.reload()
    expect(page.locator("#message")).to_have_value("Half a")
    click(page, "JSON")
    page.locator("#json").fill(page.locator("#json").input_value().replace("Hello ", "Hi"))
    click(page, "Chat")
    expect(page.locator(".answer")).to_have_text("Hi")

    click(page, "New conversation")
    expect(page.locator("#message")).to_be_focused()
    assert say(page, "Again") == [user("Again")]

    click(page, "Bring back my text")
    assert send(page)["inputs"]["messages"] == [user("Hello"), model("Hi"), user("Half a")]


def test_after_a_reply_curl_and_the_form_repeat_the_last_request_and_the_reply_is_kept(page):
    send(page)
    asked = say(page, "Again")

    assert run_copied_curl(page)["generated_text"] == "Again "
    assert json.loads(page.locator("#curl").text_content().split("'")[-2])["inputs"]["messages"] == asked
    click(page, "Form")
    page.locator("#fields summary").click()
    page.locator("#field-system_prompt").fill("Be brief.")
    sent = send(page)
    assert (sent["inputs"] | sent["parameters"])["messages"] == asked

    click(page, "Chat")
    click(page, "New conversation")
    page.reload()
    click(page, "Bring back my text")
    assert say(page, "More") == [*asked, model("Again "), user("More")]


def test_a_last_message_of_the_models_that_the_user_wrote_is_sent(page):
    messages = [user("Hello"), model("Well,")]
    write_json(page, json.dumps({"inputs": {"messages": messages}}))
    click(page, "Chat")
    page.locator("#setting-system_prompt").fill("Be brief.")
    click(page, "JSON")

    assert send(page)["inputs"]["messages"] == messages


def test_a_setting_in_force_is_in_sight_and_a_new_conversation_starts_without_it(visit, platform):
    page = visit(platform, PHONE)
    write_json(page, '{"inputs": "Hello", "parameters": {"gate": "/tmp", "system_prompt": "Rhyme."}}')
    click(page, "Chat")
    send(page)
    assert in_sight(button(page, "gate")) and in_sight(button(page, "system_prompt"))
    click(page, "gate")
    expect(page.locator("#setting-gate")).to_be_focused()
    assert in_sight(page.locator("#setting-gate"))

    click(page, "New conversation")
    page.locator("#message").fill("A joke?")

    assert send(page) == {"inputs": {"messages": [user("A joke?")]}}
    expect(page.locator("#in-force")).to_be_hidden()


def test_a_turn_that_reaches_a_limit_says_so(visit, own):
    page = visit(own)
    say(page, "Too LATE")

    expect(page.locator("#transcript .notice")).to_have_text("Cut short: the reply reached REQUEST_TIME_LIMIT.")


def test_sources_that_come_before_the_text_are_shown_at_once_and_stay_above_it(visit, own, tmp_path):
    page = visit(own)
    start_gated(page, tmp_path, "SOURCES GATE Honey.")
    expect(page.locator("#transcript li p")).to_have_text("<b>Bees make honey.")

    (tmp_path / "open").touch()

    expect(page.locator("#stop")).to_be_hidden()
    expect(page.locator("#transcript :is(li p, .answer)")).to_have_text(["<b>Bees make honey.", "GATE Honey."])


def test_a_stream_goes_on_behind_the_json_and_enter_draws_a_hint(visit, own, tmp_path):
    page = visit(own)
    start_gated(page, tmp_path, "One GATE two")
    expect(page.locator(".answer")).to_have_text("One")
    page.locator("#message").fill("Next")
    page.keyboard.press("Enter")
    expect(page.locator("#hint")).to_contain_text("The reply is still arriving")
    for view in ["JSON", "Chat", "JSON"]:
        click(page, view)
        expect(button(page, view)).to_have_attribute("aria-pressed", "true")

    (tmp_path / "open").touch()

    expect(page.locator("#stop")).to_be_hidden()
    expect(page.locator("#hint")).to_be_hidden()
    messages = [user("One GATE two"), model("One GATE two "), user("Next")]
    assert json.loads(page.locator("#json").input_value())["inputs"]["messages"] == messages
    click(page, "Chat")
    assert send(page)["inputs"]["messages"] == messages


def test_a_stream_that_ends_behind_the_json_leaves_an_edit_there_alone(visit, own, tmp_path):
    page = visit(own)
    start_gated(page, tmp_path, "One GATE two")
    write_json(page, '{"inputs": "Mine"}')
    click(page, "Chat")
    expect(page.locator("#problem")).to_contain_text("Wait for it, or stop it.")

    (tmp_path / "open").touch()

    expect(page.locator("#stop")).to_be_hidden()
    expect(page.locator("#json")).to_have_value('{"inputs": "Mine"}')


@pytest.mark.parametrize("name", ["platform", "handlerkit"])
def test_the_conversation_stays_under_the_error_of_a_broken_edit(visit, tmp_path, name):
    with serving(tmp_path, "--reload", "--server", name, files=FILES) as server:
        page = visit(server)
        send(page)

        (tmp_path / "handler.py").write_text(HANDLER + "def (")

        for _ in range(2):
            expect(page.locator("#broken")).to_contain_text("handler.py")
            expect(page.locator("#transcript .answer")).to_be_visible()
            page.reload()


def test_pictures_and_sound_go_in_their_message_and_stay_in_the_conversation(page):
    picture, sound = image_file(Image.new("RGB", (30, 20))), sound_file(tone(0.1))
    drop(page, page.locator("#message"), picture, "dark.png", "image/png")
    expect(page.locator("#attached img")).to_be_visible()
    drop(page, page.locator("#message"), sound, "tone.wav", "audio/wav")
    send(page)

    first, *_ = say(page, "And?")

    assert first["content"] == [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64(picture)}"}},
        {"type": "input_audio", "input_audio": {"data": b64(sound), "format": "wav"}},
        {"type": "text", "text": "Hello"},
    ]
    expect(page.locator("#transcript img")).to_have_js_property("naturalWidth", 30)
    expect(page.locator("#transcript audio")).to_be_visible()
    expect(page.locator("#attached figure")).to_have_count(0)


def test_a_turn_that_fails_or_is_stopped_gives_its_message_back(page):
    paste_picture(page, image_file(Image.new("RGB", (30, 20))))
    expect(page.locator("#attached img")).to_be_visible()
    say(page, "REFUSE")
    expect(page.locator("#transcript .bad")).to_have_text("Not that. Ask otherwise.")
    expect(page.locator("#message")).to_have_value("REFUSE")
    page.get_by_role("button", name="Remove image.png").click()

    start_saying(page, "WAIT")
    page.locator("#message").press_sequentially("Next")
    page.keyboard.press("Escape")

    expect(page.locator("#message")).to_have_value("WAIT\n\nNext")
    assert say(page, "Fine") == [user("Fine")]
    expect(page.locator("#transcript .notice")).to_have_count(0)


@pytest.mark.parametrize("size", [PHONE, LAPTOP], ids=["phone", "laptop"])
def test_the_latest_turn_is_in_sight(visit, platform, size):
    page = visit(platform, size)
    say(page, "line\n" * 40)
    say(page, "The last")

    assert in_sight(page.locator(".answer").last)
    assert in_sight(page.locator("#message"))

    page.locator(".mine h3").first.scroll_into_view_if_needed()
    page.reload()
    expect(page.locator(".answer").last).to_be_in_viewport()
    assert in_sight(page.locator(".answer").last)


@pytest.mark.parametrize("view", ["Chat", "Form"])
def test_text_is_shown_as_it_streams_and_ends_as_the_whole_reply(visit, own, tmp_path, view):
    page = visit(own)
    page.locator("#message").fill(f"{AWKWARD} EVENT GATE end")
    page.locator("#settings summary").click()
    page.locator("#setting-gate").fill(str(tmp_path / "open"))
    click(page, view)

    click(page, "Send")

    expect(page.locator(".answer")).to_contain_text("EVENT")
    assert page.locator(".answer").text_content() == f"{AWKWARD} EVENT "
    assert page.locator("main :is(img, b)").count() == 0
    (tmp_path / "open").touch()
    expect(page.locator("#stop")).to_be_hidden()
    assert page.locator(".answer").text_content() == f"{AWKWARD} EVENT GATE end "
    expect(page.locator(".raw pre")).to_contain_text('"usage"')


@pytest.mark.parametrize("name", ["platform", "own"])
def test_a_tool_is_declared_called_and_given_its_results(visit, request, name):
    page = visit(request.getfixturevalue(name))
    click(page, "Use an example tool")
    question = f"{AWKWARD} CALL <b>Oslo Rome"
    say(page, question)
    signatures = ['get_weather({"city": "<b>Oslo"})', 'get_weather({"city": "Rome"})']
    oslo, rome = (page.get_by_label(f"Result of {each}") for each in signatures)
    expect(oslo).to_be_focused()
    oslo.fill(AWKWARD)

    for _ in range(2):
        assert page.locator(".call pre").all_text_contents() == signatures
        assert page.locator(".reasoning p").text_content() == f"{AWKWARD} "
        assert page.locator("main :is(img, b, .answer)").count() == 0
        page.reload()
        expect(oslo).to_have_value(AWKWARD)

    click(page, "Send")
    expect(page.locator("#problem")).to_have_text("Type the result of get_weather first.")
    expect(rome).to_be_focused()
    rome.fill("REFUSE")
    rome.press("Enter")
    expect(page.locator("#transcript .bad")).to_be_visible()
    expect(oslo).to_have_value(AWKWARD)
    rome.fill("21")
    asked, called, *results = send(page)["inputs"]["messages"]

    assert (asked, called["reasoning_content"]) == (user(question), f"{AWKWARD} ")
    assert [call["id"] for call in called["tool_calls"]] == ["c0", "c1"]
    assert results == [
        {"role": "tool", "tool_call_id": "c0", "content": AWKWARD},
        {"role": "tool", "tool_call_id": "c1", "content": "21"},
    ]
    expect(page.locator(".answer")).to_have_text("Done")
    assert page.locator(".tool .said").all_text_contents() == [AWKWARD, "21"]
    assert page.locator("main :is(img, b, .result)").count() == 0


@pytest.mark.parametrize("view", ["Chat", "Form"])
def test_reasoning_is_shown_as_it_streams_and_stays_after_a_stop(visit, own, view):
    page = visit(own)
    click(page, "Use an example tool")
    page.locator("#message").fill("<b>Hm WAIT")
    click(page, view)
    click(page, "Send")
    expect(page.locator(".reasoning p")).to_have_text("<b>Hm")

    click(page, "Stop")

    expect(page.locator("main")).to_contain_text("Stopped.")
    expect(page.locator(".reasoning p")).to_have_text("<b>Hm")


def test_stop_keeps_what_was_said_and_frees_the_handler(visit, own):
    page = visit(own)
    start_saying(page, "So far WAIT")
    expect(page.locator(".answer")).to_have_text("So far")

    click(page, "Stop")

    expect(page.locator("#transcript")).to_contain_text("Stopped.")
    assert say(page, "Go on") == [user("So far WAIT"), model("So far "), user("Go on")]
    expect(page.locator(".answer").last).to_have_text("Go on")  # The handler has one thread.


def test_a_stream_that_fails_keeps_its_text_beside_the_cause(visit, own):
    page = visit(own)
    say(page, "So far BUG")

    expect(page.locator(".answer")).to_have_text("So far")
    line = HANDLER[: HANDLER.index("raise KeyError")].count("\n") + 1
    expect(page.locator("#transcript .bad")).to_contain_text(f"handler.py:{line}")
    expect(page.locator("#message")).to_have_value("So far BUG")


def test_a_batch_or_a_cleared_box_asks_for_no_stream(visit, own):
    page = visit(own)
    assert send(page)["stream"] is True
    page.get_by_label("Stream", exact=True).uncheck()
    page.locator("#message").fill("Whole")
    assert "stream" not in send(page)

    page.get_by_label("Stream", exact=True).check()
    click(page, "JSON")
    page.locator("#json").fill('{"inputs": ["One", "Two"]}')
    send(page)
    expect(page.locator("#reply .answer")).to_have_text(["One", "Two"])


@pytest.mark.parametrize("size", [PHONE, LAPTOP], ids=["phone", "laptop"])
def test_the_page_follows_a_long_stream_until_the_reader_scrolls_away(visit, own, tmp_path, size):
    page = visit(own, size)
    start_gated(page, tmp_path, "line\n " * 60 + "middle GATE " + "line\n " * 60)
    expect(page.locator(".answer")).to_contain_text("middle")
    assert end_in_sight(page.locator(".answer"))

    page.locator(".mine h3").scroll_into_view_if_needed()
    (tmp_path / "open").touch()
    expect(page.locator("#stop")).to_be_hidden()
    expect(page.locator(".mine h3")).to_be_in_viewport()


@pytest.mark.parametrize("name", ["platform", "handlerkit"])
def test_the_page_asks_for_the_servers_key_and_keeps_it_out_of_the_command(visit, tmp_path, name):
    with serving(tmp_path, "--server", name, files=FILES, env=os.environ | {"API_KEY": "sesame"}) as server:
        page = visit(server, key="sesame")

        assert send(page)["inputs"] == {"messages": [user("Hello")]}

        expect(page.locator(".answer")).to_have_text("Hello")
        expect(page.locator("#curl")).to_contain_text("Bearer $API_KEY")
        assert "sesame" not in page.content() + page.evaluate("JSON.stringify(sessionStorage)")
