"""Chat completions, responses and completions, through the real client, on a handler that follows a script."""

import threading

import openai
import pydantic
import pytest
from openai.types import responses
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from common.chat_request import ChatRequest, ChatSettings, CompletionRequest
from common.endpoint import Endpoint, Operation, Refusal
from common.piece import Piece
from support.own_server import own_server, read_events
from support.serving import eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

CALLS = [
    {"id": f"c{at}", "type": "function", "function": {"name": "f", "arguments": f'{{"a": {at}}}'}} for at in (0, 1)
]
FUNCTION = {"name": "f", "parameters": {"type": "object"}}
# Each token's bytes, and the reasoning and the text that it adds.
SCRIPT = [(b"Hm", "Hm", ""), (b"a", "", "a"), (b"\xc3", "", ""), (b"\xa9", "", "é"), (b"!", "", "!"), (b"</s>", "", "")]
SPELT = ["Hm", "a", "bytes:\\xc3", "bytes:\\xa9", "!"]
EVENT = pydantic.TypeAdapter(responses.ResponseStreamEvent)


def entry(utf8, logprob):
    return {"bytes": list(utf8), "logprob": logprob}


class Whole(Endpoint[ChatSettings, ChatRequest]):
    concurrent = True

    def load(self, settings):
        self.seen = []
        self.go_on = threading.Event()

    def prepare(self, request):
        self.seen.append(request)
        request.messages[0]["edits"] = request.messages[0].get("edits", 0) + 1
        return request

    def predict(self, request):
        reply = {"generated_text": "aé!", "reasoning_content": "Hm", "seed": request.seed}
        reply |= {"finish_reason": "stop", "usage": {"prompt_tokens": 3, "completion_tokens": 5}}
        if request.tools:
            reply |= {"tool_calls": CALLS, "finish_reason": "tool_calls"}
        if request.max_new_tokens:
            reply["finish_reason"] = "length"
        if request.details:
            tokens = [entry(utf8, -1.0) for utf8, *_ in SCRIPT]
            reply["details"] = {"tokens": tokens, "top_tokens": [[entry(b"z", -0.5)]] * len(SCRIPT)}
        return reply

    def chat_models(self):
        return {}


class Streaming(Whole):
    def stream(self, request):
        question = request.messages[-1]["content"]
        yield {"sources": ["a.txt"]}
        if question == "wait":
            while not self.go_on.wait(0.01):
                yield Piece("")
        if question == "fail":
            raise Refusal("No more.")
        if question != "silent":
            for token, (utf8, reasoning, text) in enumerate(SCRIPT):
                likeliest = (entry(b"z", -0.5),)
                yield Piece(text, token, -1.0, False, reasoning, utf8, likeliest, prompt_tokens=3)
        return self.predict(request)

    def api_operations(self):
        def complete(request):
            if request.prompt == "bad":
                raise Refusal("Not that.")
            usage = {"prompt_tokens": len(request.prompt), "completion_tokens": 1}
            details = {"prefill": [entry(b"p", None), entry("é".encode(), -2.0)], "tokens": [entry(b"</s>", -1.0)]}
            details["prefill_top_tokens"] = [[], [entry(b"z", -0.5), entry(b"z", -0.7)]]
            text = f"{request.prompt} {request.seed}"
            return {"generated_text": text, "usage": usage, "details": details, "scope": request.cache_scope}

        return {"/v1/completions": Operation(CompletionRequest, complete)}


@pytest.fixture(scope="module")
def streaming():
    with own_server(Streaming()) as server:
        yield server


@pytest.fixture(scope="module")
def whole():
    with own_server(Whole()) as server:
        yield server


@pytest.fixture(params=["whole", "streaming"])
def server(request):
    return request.getfixturevalue(request.param)


def ask(server, text="Hi", **options):
    return server.openai.chat.completions.create(model="x", messages=[{"role": "user", "content": text}], **options)


def last_request(server):
    return server.service.handler.seen[-1]


class TestChat:
    @pytest.mark.parametrize("question", ["Hi", "silent"])
    def test_a_stream_adds_up_to_the_whole_reply(self, server, question):
        options = {"tools": [{"type": "function", "function": FUNCTION}], "logprobs": True, "top_logprobs": 1, "n": 2}
        reply = ChatCompletion.model_validate(ask(server, question, **options).to_dict())
        messages = [{"role": "user", "content": question}]
        usage = {"include_usage": True}
        with server.openai.chat.completions.stream(model="x", messages=messages, stream_options=usage, **options) as s:
            for each in s:
                if each.type == "chunk":
                    ChatCompletionChunk.model_validate(each.chunk.to_dict())
            streamed = s.get_final_completion()

        for completion in (reply, streamed):
            assert [choice.index for choice in completion.choices] == [0, 1]
            assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (3, 10)
            for choice in completion.choices:
                message, tokens = choice.message, choice.logprobs.content
                assert (message.reasoning_content, message.content, choice.finish_reason) == ("Hm", "aé!", "tool_calls")
                calls = [(call.id, call.function.arguments) for call in message.tool_calls]
                assert calls == [("c0", '{"a": 0}'), ("c1", '{"a": 1}')]
                assert [token.token for token in tokens] == SPELT
                assert b"".join(bytes(token.bytes) for token in tokens).decode() == "Hmaé!"
                assert {(token.logprob, token.top_logprobs[0].logprob) for token in tokens} == {(-1, -0.5)}

    def test_samples_have_seeds_of_their_own_and_repeat_under_one(self, whole):
        def seeds(**options):
            return [choice.seed for choice in ask(whole, n=4, **options).choices]

        assert seeds(seed=1) == seeds(seed=1) and seeds(seed=1)[0] == 1
        assert len({*seeds(seed=1), *seeds(seed=2), *seeds(), *seeds()}) == 16

    def test_samples_share_no_message(self, whole):
        ask(whole, n=3)
        assert [request.messages[0]["edits"] for request in whole.service.handler.seen[-3:]] == [1, 1, 1]

    def test_usage_comes_with_each_chunk_if_asked(self, streaming):
        chunks = ask(streaming, stream=True, stream_options={"continuous_usage_stats": True})
        usages = [chunk.usage for chunk in chunks if chunk.choices[0].delta.content]
        assert {usage.prompt_tokens for usage in usages} == {3} and usages[-1].completion_tokens == 5

    def test_a_dict_arrives_before_the_text_is_written_and_leaving_ends_every_sample(self, streaming):
        with ask(streaming, "wait", n=3, stream=True) as chunks:
            assert next(chunk.sources for chunk in chunks if "sources" in chunk.to_dict()) == ["a.txt"]
            streaming.await_load(0, 3)
        eventually(lambda: streaming.service.load() == (0, 0))

    def test_options_become_the_handlers_fields(self, whole):
        ask(
            whole, reasoning_effort="none", extra_body={"chat_template_kwargs": {"a": 1}, "add_generation_prompt": True}
        )
        seen = last_request(whole)
        assert seen.chat_template_kwargs == {"a": 1, "enable_thinking": False, "reasoning_effort": "none"}
        assert seen.continue_final_message is False and "separate_reasoning" in seen.sent_fields


class TestResponses:
    @staticmethod
    def outline(response):
        reasoning, message, *calls = response.output
        texts = [reasoning.content[0].text, response.output_text, *(call.call_id + call.arguments for call in calls)]
        return response.status, texts, [each.token for each in message.content[0].logprobs], response.usage.total_tokens

    def test_a_stream_adds_up_to_the_whole_reply(self, server):
        options = {"model": "x", "input": "Hi", "tools": [{"type": "function", **FUNCTION}], "top_logprobs": 1}
        reply = responses.Response.model_validate(server.openai.responses.create(**options).to_dict())
        with server.openai.responses.stream(**options) as stream:
            deltas = [each.delta for each in stream if each.type.endswith(".delta")]
            streamed = stream.get_final_response()

        expected = ("completed", ["Hm", "aé!", 'c0{"a": 0}', 'c1{"a": 1}'], SPELT, 8)
        assert self.outline(reply) == self.outline(streamed) == expected
        assert "".join(deltas) == 'Hmaé!{"a": 0}{"a": 1}'

    @pytest.mark.parametrize(
        ("sent", "last"),
        [
            ({"tools": [{"type": "function", **FUNCTION}]}, "response.completed"),
            ({"max_output_tokens": 5}, "response.incomplete"),
            ({"input": "fail"}, "response.failed"),
        ],
    )
    def test_events_are_valid_named_and_numbered(self, streaming, sent, last):
        body = {"input": "Hi", "stream": True} | sent
        events = list(read_events(streaming.client.post("/v1/responses", json=body).iter_lines()))
        for number, (name, data) in enumerate(events):
            event = EVENT.validate_python(data)
            assert (event.type, event.sequence_number) == (name, number)
        assert events[2][1]["response"]["sources"] == ["a.txt"] and events[-1][0] == last

    def test_a_stream_that_fails_raises(self, streaming):
        with pytest.raises(openai.APIError, match="No more"):
            list(streaming.openai.responses.create(model="x", input="fail", stream=True))

    def test_a_reply_sent_back_is_one_turn_of_the_conversation(self, whole):
        tools = [{"type": "function", **FUNCTION}]
        image = {"type": "input_image", "image_url": "data:,"}
        history = [{"role": "developer", "content": "B"}, {"role": "user", "content": [image]}]
        history += whole.openai.responses.create(model="x", input=history, tools=tools).output
        history.append({"type": "function_call_output", "call_id": "c0", "output": "7"})
        text = {"format": {"type": "json_schema", "name": "n", "schema": {"type": "object"}}}
        choice = {"type": "function", "name": "f"}
        whole.openai.responses.create(
            model="x", instructions="A", input=history, tools=tools, tool_choice=choice, text=text, store=True
        )

        seen = last_request(whole)
        assert seen.messages == [
            {"role": "system", "content": "A\nB", "edits": 1},
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,", "detail": "auto"}}]},
            {"role": "assistant", "content": "aé!", "reasoning_content": "Hm", "tool_calls": CALLS},
            {"role": "tool", "content": "7", "tool_call_id": "c0"},
        ]
        assert seen.tools == [{"type": "function", "function": FUNCTION}]
        assert seen.tool_choice == {"type": "function", "function": {"name": "f"}}
        assert seen.response_format["json_schema"] == {"name": "n", "schema": {"type": "object"}}

    @pytest.mark.parametrize(
        ("sent", "param", "says"),
        [
            ({"previous_response_id": "resp_1"}, "previous_response_id", "keeps no state"),
            ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "store=false"),
            ({"input": []}, "input", "empty"),
            ({"input": [3]}, "input[0]", "is 3"),
            ({"input": [{"type": "reasoning", "summary": 3}]}, "input[0]", "parts with a text"),
            ({"input": [{"role": "user", "content": 3}]}, "input[0].content", "is 3"),
            ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]", "input_file"),
            ({"tools": [{"type": "web_search"}]}, "tools", "only functions"),
            ({"background": True}, "background", "send false"),
            ({"text": {"verbosity": "low"}}, "verbosity", "medium"),
        ],
    )
    def test_refusals(self, whole, sent, param, says):
        response = whole.client.post("/v1/responses", json={"input": "Hi"} | sent)
        error = response.json()["error"]
        assert (response.status_code, error["param"]) == (400, param) and says in error["message"]


class TestCompletions:
    def test_choices_go_by_prompt_and_then_by_sample(self, streaming):
        options = {"model": "x", "prompt": ["ab", [1, 2, 3]], "n": 2, "seed": 7}
        reply = streaming.openai.completions.create(**options)
        *chunks, last = streaming.openai.completions.create(
            **options, stream=True, stream_options={"include_usage": True}
        )
        streamed = [""] * 4
        for chunk in chunks:
            streamed[chunk.choices[0].index] += chunk.choices[0].text

        assert [choice.text for choice in reply.choices] == streamed
        assert streamed[::2] == ["ab 7", "[1, 2, 3] 7"] and len(set(streamed)) == 4
        assert reply.usage == last.usage and (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 4)

    @pytest.mark.parametrize("stream", [False, True])
    def test_echo_scores_the_prompt_and_lists_a_closing_token(self, streaming, stream):
        reply = streaming.openai.completions.create(model="x", prompt=[1, 2], echo=True, logprobs=2, stream=stream)
        first, *_ = reply if stream else [reply]
        assert first.choices[0].logprobs.to_dict(warnings=False) == {
            "tokens": ["p", "é", "</s>"],
            "token_logprobs": [None, -2, -1],
            "top_logprobs": [None, {"z": -0.5, "é": -2}, {"</s>": -1}],
            "text_offset": [0, 1, 2],
        }

    def test_it_goes_round_the_handler_but_keeps_tenants_apart(self, streaming):
        before = len(streaming.service.handler.seen)
        scopes = {streaming.openai.completions.create(model="x", prompt="a", user=user).scope for user in "aab"}
        assert len(scopes) == 2 and len(streaming.service.handler.seen) == before

    @pytest.mark.parametrize(
        ("sent", "says"),
        [
            ({"prompt": []}, "Send a text, its token ids"),
            ({"prompt": [1, "a"]}, "Send a text, its token ids"),
            ({"prompt": [[]]}, "Send a text, its token ids"),
            ({"prompt": ["a", "bad"]}, "inputs[1]: Not that"),
            ({"prompt": ["a"] * 129, "n": 2}, "258 choices; the limit is 256"),
            ({"prompt": ["a"] * 17, "stream": True}, "the limit is 16 in a stream"),
            ({"max_tokens": 10**6}, "MAX_NEW_TOKENS_LIMIT"),
            ({"logprobs": True}, "a number from 0 to 20"),
            ({"suffix": "b"}, "suffix"),
        ],
    )
    def test_refusals(self, streaming, sent, says):
        response = streaming.client.post("/v1/completions", json={"prompt": "a"} | sent)
        assert response.status_code == 400 and says in response.json()["error"]["message"]
