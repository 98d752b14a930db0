"""The microphone button, with a file as Chromium's microphone."""

import itertools
import os
import re
import textwrap
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from support.media import placed, sound_file, speech, tone
from support.playground import AWKWARD, LAPTOP, PHONE, button, click, in_sight, visiting
from support.serving import chromium, serving
from support.starters import new_handler

pytestmark = pytest.mark.slow

KEY = "se/sa=me (50%)"
HANDLER = textwrap.dedent(
    """
    from dataclasses import dataclass
    from typing import Any

    import numpy as np

    from common import live
    from common.endpoint import Endpoint
    from common.errors import Refusal
    from common.fields import field

    @dataclass(kw_only=True)
    class Session(live.Conversation):
        instructions: str = field("Hello", "What to say, or to do.")
        tools: list[dict[str, Any]] = field([], "The first is called.")
        speed: float = field(1.0, "Not used.", le=2)

    class EndpointHandler(Endpoint):
        session_type = Session
        max_calls = 1

        def load(self, settings):
            pass

        def predict(self, request):
            return {}

        def live(self, call):
            for event in call:
                if isinstance(event, live.Sound):
                    break
                session = event
            if session.instructions == "BUG":
                raise KeyError("colour")
            if session.instructions == "BYE":
                return
            if session.instructions == "REFUSE":
                yield Refusal("Not that.", "Ask otherwise.")
            yield from self.hear(call)
            yield live.Words(session.instructions)
            for _ in range(120):
                yield live.Sound(np.full(23_993, 8192, "<i2").tobytes())
            if session.tools:
                yield from self.hear(call)
                yield live.ToolCall(session.tools[0]["name"], '{"city": "<b>Oslo"}')
            for event in call:
                if isinstance(event, live.ToolResult):
                    yield live.Words(f"It is {event.output}")
                    yield live.TurnEnded()

        def hear(self, call):
            "One beep, whose pitch shows that it came at the right rate."
            pieces = (np.frombuffer(event.pcm, "<i2") for event in call if isinstance(event, live.Sound))
            for is_loud in (False, True):
                next((piece for piece in pieces if (piece.max() > 1000) == is_loud), None)
            beep = next(pieces, None)
            if beep is not None:
                hertz = np.abs(np.fft.rfft(beep)).argmax() * live.RATE / len(beep)
                yield live.SpeechStarted(0)
                yield live.Transcript("A beep", final=False)
                yield live.SpeechStopped(1)
                yield live.Transcript(f"A beep of {round(hertz, -2):.0f} Hz")
    """
)
TRANSCRIBER = """
    from common import live
    from common.endpoint import Endpoint

    class EndpointHandler(Endpoint):
        session_type = live.Transcription

        def load(self, settings):
            pass

        def predict(self, request):
            return {}

        def live(self, call):
            next(call)
            yield live.Transcript("So <b>far", final=False)
            for event in call:
                if isinstance(event, live.Commit):
                    yield live.Transcript("So <b>far, so good.")
"""
# It notes what the page plays, and the microphones that it opens.
SPY = """() => {
    Object.assign(window, { played: [], tracks: [] });
    const { start, stop } = AudioBufferSourceNode.prototype;
    AudioBufferSourceNode.prototype.start = function (when) {
        const { length, sampleRate } = this.buffer;
        this.note = { at: when * sampleRate, length, level: this.buffer.getChannelData(0)[0], stopped: false };
        played.push(this.note);
        start.call(this, when);
    };
    AudioBufferSourceNode.prototype.stop = function () {
        this.note.stopped = true;
        stop.call(this);
    };
    const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
    navigator.mediaDevices.getUserMedia = async (wanted) => {
        const stream = await open(wanted);
        tracks.push(...stream.getTracks());
        return stream;
    };
}"""


@contextmanager
def speaking(samples, folder):
    """Gives a function that opens a playground whose microphone hears the samples, over and over."""
    (folder / "microphone.wav").write_bytes(sound_file(samples))
    flag = f"--use-file-for-fake-audio-capture={folder / 'microphone.wav'}"
    with chromium(flag) as browser, visiting(browser) as visit:
        yield visit


def state(page):
    return page.locator("#call-state")


def last_line(page):
    return page.locator("#call-log > .notice").last


def start_call(page, **settings):
    page.locator("#call-settings details").evaluate("(folded) => (folded.open = true)")
    for name, value in settings.items():
        page.locator(f"#session-{name}").fill(value)
    click(page, "Talk")


class TestScripted:
    @pytest.fixture(scope="class")
    @classmethod
    def visit(cls, tmp_path_factory):
        with speaking(placed(tone(0.4, hertz=1000), [0.6], 1.2), tmp_path_factory.mktemp("beeps")) as visit:
            yield visit

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        options = {"files": {"handler.py": HANDLER}, "env": os.environ | {"API_KEY": KEY}}
        with serving(tmp_path_factory.mktemp("talker"), "--server", "handlerkit", **options) as server:
            yield server

    @pytest.fixture
    def page(self, visit, server, request):
        with visit(server, getattr(request, "param", LAPTOP), key=KEY) as page:
            page.evaluate(SPY)
            yield page

    @pytest.mark.parametrize("page", [PHONE, LAPTOP], ids=["phone", "laptop"], indirect=True)
    def test_the_caller_speaks_listens_interrupts_answers_a_tool_and_hangs_up(self, page, server):
        page.locator("#call-settings summary").click()
        click(page, "Use an example tool")
        start_call(page, instructions=AWKWARD)

        result = page.get_by_label("Result of get_weather")
        expect(result).to_be_focused()
        assert in_sight(result) and in_sight(button(page, "Hang up"))
        result.fill("<b>21")
        result.press("Enter")

        expect(page.locator("#call-log .answer").last).to_have_text("It is <b>21")
        beep, call = "A beep of 1000 Hz", 'get_weather({"city": "<b>Oslo"})'
        said = page.locator("#call-log :is(.said, .answer, pre)").all_text_contents()
        assert said == [beep, AWKWARD, beep, call, "<b>21", "It is <b>21"]
        assert in_sight(page.locator("#call-log .answer").last)
        assert page.locator("main :is(img, b)").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]

        played = page.evaluate("played")
        assert len(played) == 120 and {piece["level"] for piece in played} == {0.25}
        for before, after in itertools.pairwise(played[10:]):  # The first may be late on a busy machine.
            assert after["at"] == pytest.approx(before["at"] + before["length"], abs=0.001)
        assert played[-1]["stopped"]

        click(page, "Hang up")
        expect(last_line(page)).to_have_text("You hung up.")
        assert page.evaluate("tracks.map((track) => track.readyState)") == ["ended"]
        assert "sa=me" not in server.log + page.content()

    @pytest.mark.parametrize(
        ("settings", "line"),
        [
            ({"instructions": "BUG"}, "The call ended. 'colour'"),
            ({"instructions": "BYE"}, "The handler ended the call."),
            ({"speed": "3"}, "speed is 3, but must be at most 2. Change that value."),
        ],
    )
    def test_a_call_that_ends_by_itself_says_why_and_frees_the_microphone(self, page, settings, line):
        start_call(page, **settings)

        expect(page.locator("#call-log > .notice")).to_have_text([line])
        expect(button(page, "Talk")).to_be_visible()
        assert page.evaluate("tracks.map((track) => track.readyState)") == ["ended"]

    def test_a_call_goes_on_after_a_refusal_and_one_too_many_is_told_so(self, page, visit, server):
        start_call(page, instructions="REFUSE")
        expect(last_line(page)).to_have_text("Not that. Ask otherwise.")

        with visit(server, key=KEY) as second:
            start_call(second)
            expect(last_line(second)).to_contain_text("The server is busy")

        expect(state(page)).to_have_text("Listening")

    def test_a_wrong_key_and_a_refused_microphone_are_named(self, page):
        page.get_by_label("API_KEY").fill("other")
        start_call(page)
        expect(last_line(page)).to_have_text("The call needs the server's API_KEY.")

        refuse = "async () => { throw new DOMException('Permission denied', 'NotAllowedError'); }"
        page.evaluate(f"() => {{ navigator.mediaDevices.getUserMedia = {refuse}; }}")
        click(page, "Talk")
        expect(last_line(page)).to_contain_text("Cannot use the microphone: permission was refused.")
        expect(state(page)).to_have_text("Ended")

        # Both are missing from a page that came over plain HTTP from another machine.
        page.evaluate("delete Navigator.prototype.mediaDevices; delete BaseAudioContext.prototype.audioWorklet")
        click(page, "Talk")
        expect(last_line(page)).to_contain_text("only on localhost or over HTTPS")

    def test_a_refused_handshake_and_an_unplugged_microphone_are_named(self, page):
        start_call(page)
        expect(state(page)).to_have_text("Listening")
        page.evaluate("tracks[0].dispatchEvent(new Event('ended'))")
        expect(last_line(page)).to_have_text("The microphone was disconnected, so the call ended.")

        misdirected = (
            "class extends WebSocket { constructor(url, protocols) { super(url.replace('v1', 'v0'), protocols); } }"
        )
        page.evaluate(f"() => {{ WebSocket = {misdirected}; }}")
        click(page, "Talk")
        expect(last_line(page)).to_contain_text("The WebSocket was refused.")

    def test_the_last_words_outlast_a_hang_up_and_a_reload_or_a_stop_is_named(self, visit, tmp_path):
        with serving(tmp_path, "--reload", "--server", "handlerkit", files={"handler.py": TRANSCRIBER}) as server:
            page = visit(server)

            def dictate():
                click(page, "Dictate")
                expect(state(page)).to_have_text("Listening")
                expect(page.locator("#call-log .said")).to_have_text("So <b>far")

            dictate()
            click(page, "Hang up")
            expect(page.locator("#call-log p")).to_have_text(["So <b>far, so good.", "You hung up."])

            dictate()
            (tmp_path / "handler.py").write_text("raise OSError('no weights')")
            expect(page.locator("#call-log p")).to_have_text(["So <b>far", "The call ended. The handler was reloaded."])
            expect(page.locator("#broken")).to_be_visible()
            click(page, "Dictate")
            expect(last_line(page)).to_contain_text("no weights")

            (tmp_path / "handler.py").write_text(textwrap.dedent(TRANSCRIBER))
            expect(page.locator("#health")).to_have_text("Ready")
            dictate()
        expect(last_line(page)).to_have_text(re.compile("^The call ended. The server (is stopping|has stopped)"))

    def test_the_platform_server_says_which_server_takes_calls(self, visit, tmp_path):
        with serving(tmp_path, files={"handler.py": TRANSCRIBER}) as server, visit(server) as page:
            expect(page.get_by_text("To use the microphone, serve with --server handlerkit")).to_be_visible()
            expect(page.locator("#call")).to_be_hidden()


@pytest.mark.model
def test_whisper_writes_down_each_sentence_while_the_microphone_is_open(tmp_path):
    handler = new_handler(tmp_path / "mine", "openai/whisper-tiny")
    with (
        serving(handler.folder, "--server", "handlerkit") as server,
        speaking(placed(speech(), [1], 6), tmp_path) as visit,
    ):
        page = visit(server)
        click(page, "Dictate")

        expect(page.locator("#call-log")).to_contain_text(re.compile("morning.*you today", re.IGNORECASE | re.DOTALL))

        expect(state(page)).to_have_text("Listening")
        click(page, "Hang up")
        expect(last_line(page)).to_have_text("You hung up.")
