"""OpenAI's routes, through the real client, on handlers that show what they were sent."""

import json
from dataclasses import dataclass
from typing import Any

import jsonschema
import openai
import pytest

from common import request
from common.chat_request import ChatRequest, ChatSettings
from common.endpoint import Endpoint, Refusal
from common.env import Settings
from common.fields import field
from support.own_server import own_server

HI = [{"role": "user", "content": "Hi"}]
CHAT = "/v1/chat/completions"


class Whole(Endpoint[ChatSettings, ChatRequest]):
    def load(self, settings):
        pass

    def predict(self, item):
        text = item.messages[-1]["content"]
        if text == "bug":
            raise KeyError("bang")
        if text == "other":
            return {"label": "x"}
        seen = {"most": item.max_new_tokens, "adapter": item.adapter, "top_k": item.top_k, "stop": item.stop}
        finish_reason = "time_limit" if text == "slow" else "stop"
        usage = {"prompt_tokens": 3, "completion_tokens": 2}
        return {"generated_text": text, "finish_reason": finish_reason, "usage": usage, "seen": seen}

    def chat_models(self):
        return {}


class Streaming(Whole):
    def stream(self, item):
        for character in item.messages[-1]["content"]:
            if character == "?":
                raise Refusal("No questions.")
            yield character
        return self.predict(item)

    def chat_models(self):
        return {"team/formal": {"adapter": "formal"}}


@dataclass(kw_only=True)
class Conversation(request.Request):
    messages: list[Any] = field(help="A conversation.")
    n: int = field(1, "Repeats.")


class Bare(Endpoint[Settings, Conversation]):
    """It declares none of OpenAI's options."""

    def load(self, settings):
        pass

    def predict(self, item):
        return {"generated_text": item.messages[-1]["content"] * item.n, "tool_calls": 0}

    def chat_models(self):
        return {}


@dataclass(kw_only=True)
class Text(request.Request):
    text: str = field(help="A text.")
    dimensions: int = field(2, "How many.")


class Lengths(Endpoint[Settings, Text]):
    def load(self, settings):
        pass

    def predict(self, item):
        return [len(item.text) / 4] * item.dimensions

    def embedding_inputs(self, text):
        return {"text": text}


@dataclass(kw_only=True)
class Sound(request.Request):
    audio: Any = field(help="A file.", media="audio")
    language: str | None = field(None, "Comes back.")
    times: Any = field(False, "Which.")


class Listener(Endpoint[Settings, Sound]):
    def load(self, settings):
        pass

    def predict(self, item):
        chunks = [{"text": " a <b>\n\n--> c", "timestamp": [0.5, 3661.0004]}, {"text": " ", "timestamp": [1, 2]}]
        if item.language == "la":
            item.warnings.append("Heard only the start.")
        if item.times == "word":
            chunks = [{"text": " a", "timestamp": [0.5, 1]}]
        return {"text": f" {item.audio.hex()}", "chunks": chunks, "duration": 4.0, "language": item.language}

    def transcription_inputs(self, audio, language, timestamps):
        return {"audio": audio, "language": language, "times": timestamps}


def served(handler):
    @pytest.fixture(scope="module")
    def fixture():
        with own_server(handler()) as server:
            yield server

    return fixture


whole, streaming, lengths, listener = served(Whole), served(Streaming), served(Lengths), served(Listener)
bare = served(Bare)


def ask(server, text="Hi", model="default", **options):
    return server.openai.chat.completions.create(model=model, messages=[{"role": "user", "content": text}], **options)


def refused(call, *arguments, **options):
    with pytest.raises(openai.APIStatusError) as caught:
        call(*arguments, **options)
    return caught.value


def test_parameters_become_the_handlers_fields(whole):
    reply = ask(whole, max_completion_tokens=7, stop=["x"], extra_body={"top_k": 3}, user="me")

    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    assert reply.choices[0].message.content == "Hi" and reply.choices[0].finish_reason == "stop"
    assert reply.seen == {"most": 7, "adapter": None, "top_k": 3, "stop": ["x"]}
    assert reply.usage.total_tokens == 5 and reply.warnings == []


def test_what_cannot_change_the_reply_is_accepted(bare):
    nothing = {"frequency_penalty": 0.0, "tools": [], "logprobs": False, "logit_bias": None, "reasoning_effort": "none"}
    aside = {"store": True, "service_tier": "flex", "prediction": {"type": "content", "content": "x"}}
    assert ask(bare, **nothing, **aside, extra_body={"add_generation_prompt": True}).warnings == []


def test_a_handler_keeps_a_parameter_that_it_declares_and_a_key_of_its_own(bare):
    reply = ask(bare, n=3)
    assert ([choice.message.content for choice in reply.choices], reply.tool_calls) == (["HiHiHi"], 0)


@pytest.mark.parametrize(
    "sent",
    [
        {"presence_penalty": 0.5},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"logprobs": True},
        {"reasoning_effort": "high"},
        {"add_generation_prompt": False},
        {"web_search_options": {}},
        {"temprature": 1},
    ],
    ids=lambda sent: next(iter(sent)),
)
def test_a_parameter_that_is_not_honoured_is_refused_by_name(bare, sent):
    error = refused(ask, bare, extra_body=sent)

    assert isinstance(error, openai.BadRequestError)
    assert (error.param, error.code, error.type) == (*sent, "unsupported_parameter", "invalid_request_error")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": HI, "stream": "perhaps"}, "stream"),
        ({"messages": HI, "model": ["a"]}, "model"),
        ({"messages": HI, "top_logprobs": 2}, "top_logprobs"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}, *HI]}, "messages[0].tool_calls"),
        ({"messages": [{"role": "user", "content": [{"image_url": {"detail": "low"}}]}]}, "messages[0].content"),
        ([], None),
    ],
)
def test_a_bad_body_is_refused(bare, body, param):
    response = bare.client.post(CHAT, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("sent", "param", "code", "message"),
    [
        ({"messages": None}, "messages", "missing_required_parameter", "messages is missing. Send a list of at least"),
        ({"stream": "perhaps"}, "stream", "invalid_value", "stream is 'perhaps'. Send true or false."),
        ({"stream_options": 3}, "stream_options", "invalid_value", "stream_options is 3. Send an object"),
        ({"stream_options": {"include_usage": 3}}, "include_usage", "invalid_value", "is 3. Send true or false."),
        ({"stream_options": {"colour": 1}}, "colour", "unsupported_parameter", "Leave it out."),
        ({"n": 17}, "n", "invalid_value", "n is 17. Send a whole number from 1 to 16."),
        ({"best_of": 2}, "best_of", "unsupported_parameter", "does not honour. Leave it out, or send 1."),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_completion_tokens", "invalid_value", "only one of them"),
        ({"max_token": 2}, "max_token", "unsupported_parameter", "The nearest is 'max_tokens'."),
        ({"neutral": 2}, "neutral", "unsupported_parameter", "Leave it out."),
    ],
)
def test_a_refusal_names_the_value_and_the_fix(whole, sent, param, code, message):
    error = whole.client.post(CHAT, json={"messages": HI} | sent).json()["error"]
    assert (error["param"], error["code"]) == (param, code) and message in error["message"]


def test_openapi_describes_each_form_with_the_handlers_fields(whole, lengths, listener):
    def form(server, path):
        document = server.client.get("/openapi.json").json()
        (body,) = document["paths"][path]["post"]["requestBody"]["content"].values()
        return body["schema"] | {"components": document["components"]}

    chat = jsonschema.Draft202012Validator(form(whole, CHAT))
    assert chat.is_valid({"messages": HI, "max_tokens": 1, "top_k": 3, "stream_options": {"include_usage": True}})
    for wrong in ({"messages": [{}]}, {"max_tokens": "x"}, {"top_k": "x"}, {"stream_options": {"include_usage": 3}}):
        assert not chat.is_valid({"messages": HI} | wrong)
    assert {"input", "dimensions"} <= form(lengths, "/v1/embeddings")["properties"].keys()
    transcription = form(listener, "/v1/audio/transcriptions")
    assert transcription["required"] == ["file"] and "timestamp_granularities[]" in transcription["properties"]


def test_a_bug_and_a_reply_of_another_kind_are_the_servers_errors(whole):
    assert [refused(ask, whole, text).code for text in ("bug", "other")] == ["bug", "bad-reply"]
    assert isinstance(refused(ask, whole, "bug"), openai.InternalServerError)


def test_a_reply_cut_by_the_time_limit_says_so(whole):
    reply = ask(whole, "slow")
    assert reply.choices[0].finish_reason == "length" and "REQUEST_TIME_LIMIT" in reply.warnings[0]


@pytest.mark.parametrize("server", ["whole", "streaming"])
def test_the_chunks_join_to_the_reply(request, server):
    text = "é\u2028 😀\n\ndata: [DONE]"
    *chunks, last = ask(request.getfixturevalue(server), text, stream=True, stream_options={"include_usage": True})

    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks if chunk.choices[0].finish_reason] == ["stop"]
    assert (last.choices, last.usage.completion_tokens) == ([], 2)


def test_a_stream_that_fails_raises_before_or_after_its_first_piece(streaming):
    assert refused(ask, streaming, "?", stream=True).status_code == 400
    with pytest.raises(openai.APIError, match="No questions"):
        list(ask(streaming, "so?", stream=True))


def test_model_picks_a_choice_and_a_slip_gets_no_other_weights(streaming, whole):
    assert [model.id for model in streaming.openai.models.list()] == ["test", "team/formal"]
    assert streaming.openai.models.retrieve("team/formal").id == "team/formal"
    assert ask(streaming, model="team/formal").seen["adapter"] == "formal"
    assert [ask(streaming, model=name).model for name in ("test", "gpt-4o", "")] == ["test"] * 3
    assert isinstance(refused(ask, streaming, model="team/fromal"), openai.NotFoundError)
    assert refused(ask, streaming, model="team/formal", extra_body={"adapter": "none"}).param == "adapter"
    assert ask(whole, model="anything").model == "test"


def test_a_route_that_is_off_names_its_method(lengths):
    assert "chat_models" in refused(ask, lengths).message
    assert "api_operations" in lengths.client.post("/tokenize", json={}).json()["error"]["message"]
    assert lengths.client.get("/info").json()["routes"] == ["/", "/predict", "/v1/models", "/v1/embeddings", "/embed"]


def test_the_key_is_asked_for_in_openais_form():
    with own_server(Whole(), api_key="secret") as server:
        assert isinstance(refused(ask, server), openai.AuthenticationError)
        assert server.openai.with_options(api_key="secret").models.list().data


@pytest.mark.parametrize("encoding", ["float", openai.omit], ids=["float", "base64"])
def test_embeddings(lengths, encoding):
    reply = lengths.openai.embeddings.create(model="x", input=["a", "abc"], dimensions=3, encoding_format=encoding)
    assert [(each.index, each.embedding) for each in reply.data] == [(0, [0.25] * 3), (1, [0.75] * 3)]


@pytest.mark.parametrize("sent", [[], [1, 2], [[1, 2]], ["a"] * 1000])
def test_what_is_no_list_of_texts_is_refused(lengths, sent):
    assert refused(lengths.openai.embeddings.create, model="x", input=sent).param == "input"


def transcribe(server, **options):
    return server.openai.audio.transcriptions.create(model="x", file=("a.wav", b"\r\n\xff"), **options)


def test_a_transcription_in_each_format(listener):
    assert transcribe(listener, temperature=0).text == "0d0aff"
    assert transcribe(listener, response_format="text") == "0d0aff\n"
    assert transcribe(listener, response_format="srt") == "1\n00:00:00,500 --> 01:01:01,000\na <b> -> c\n\n"
    vtt = "WEBVTT\n\n00:00:00.500 --> 01:01:01.000\na &lt;b&gt; --&gt; c\n\n"
    assert transcribe(listener, response_format="vtt") == vtt


@pytest.mark.parametrize("form", ["json", "srt"])
def test_a_transcription_has_no_place_for_a_warning(listener, form):
    assert "Heard only the start" in refused(transcribe, listener, language="la", response_format=form).message


def test_segments_and_words_together(listener):
    options = {"language": "si", "response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    heard = transcribe(listener, **options)

    assert (heard.language, heard.duration, heard.segments[0].start) == ("si", 4.0, 0.5)
    assert [word.to_dict() for word in heard.words] == [{"word": "a", "start": 0.5, "end": 1}]


@pytest.mark.parametrize(
    "sent", [{"prompt": "x"}, {"temperature": 0.2}, {"timestamp_granularities": ["word"]}, {"include": ["logprobs"]}]
)
def test_a_transcription_refuses_by_name(listener, sent):
    assert refused(transcribe, listener, **sent).param == next(iter(sent))


@pytest.mark.parametrize("content_type", ["application/json", "multipart/form-data", "multipart/form-data; boundary=x"])
def test_a_body_that_is_no_form_is_refused(listener, content_type):
    response = listener.client.post(
        "/v1/audio/transcriptions", content=json.dumps({}), headers={"Content-Type": content_type}
    )
    assert (response.status_code, response.json()["error"]["code"]) == (400, "bad-form")
