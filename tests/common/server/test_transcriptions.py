"""Streams and translations for a handler that has only a three-argument `transcription_inputs`."""

from dataclasses import dataclass
from typing import Any

import openai
import pytest

from common.endpoint import Endpoint, Refusal
from common.fields import field
from common.request import Request
from support.own_server import own_server


@dataclass(kw_only=True)
class Sound(Request):
    audio: Any = field(media="audio", bare=True)


class Whole(Endpoint):
    request_type = Sound

    def load(self, settings):
        pass

    def predict(self, request):
        if request.audio == b"cut":
            request.warnings.append("Heard only the start.")
        return {"text": " Hello there."}

    def transcription_inputs(self, audio, language, timestamps):
        return {"audio": audio}


class Failing(Whole):
    def stream(self, request):
        yield " Hello"
        raise Refusal("The time ran out.")


@pytest.fixture(scope="module")
def audio():
    with own_server(Whole()) as server:
        yield server.openai.audio


def test_a_handler_with_no_stream_gives_its_text_as_one_delta(audio):
    delta, done = audio.transcriptions.create(model="x", file=b"a", stream=True)
    assert (delta.type, delta.delta) == ("transcript.text.delta", "Hello there.")
    assert (done.type, done.text) == ("transcript.text.done", "Hello there.")


def test_subtitles_are_not_streamed(audio):
    with pytest.raises(openai.BadRequestError) as raised:
        audio.transcriptions.create(model="x", file=b"a", stream=True, response_format="srt")
    assert raised.value.param == "stream"


def test_a_stream_has_no_place_for_a_warning(audio):
    with pytest.raises(openai.APIError, match="Heard only the start"):
        list(audio.transcriptions.create(model="x", file=b"cut", stream=True))


def test_an_error_after_the_first_delta_is_raised_by_the_client():
    with own_server(Failing()) as server:
        events = server.openai.audio.transcriptions.create(model="x", file=b"a", stream=True)
        assert next(events).delta == "Hello"
        with pytest.raises(openai.APIError, match="The time ran out"):
            next(events)


def test_translation_is_off_until_a_handler_has_its_method(audio):
    with pytest.raises(openai.NotFoundError, match="translation_inputs"):
        audio.translations.create(model="x", file=b"a")
