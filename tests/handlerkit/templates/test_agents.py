"""The chat starter on a model that calls tools, through the `openai` client with nothing set but its URL."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from handlerkit.workspace.packaged import TEMPLATES
from support.own_server import own_server
from support.starters import loaded

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore:deprecated")]

GRANITE = "ibm-granite/granite-4.0-350m"
SECRET = "You are a helpful assistant."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
QUESTION = {"role": "user", "content": "What is the weather in Lisbon?"}
RESULT = "17 degrees and foggy"


@pytest.fixture(scope="module")
def server():
    with own_server(loaded(TEMPLATES / "starter", BASE_MODEL=GRANITE, SYSTEM_PROMPT=SECRET)) as running:
        yield running


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(GRANITE)


def test_a_tool_loop_in_chat_completions_and_in_responses(server):
    chat, responses = server.openai.chat.completions, server.openai.responses
    with chat.stream(model="granite", messages=[QUESTION], tools=TOOLS) as stream:
        (first,) = stream.get_final_completion().choices
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Lisbon"} and not first.message.content
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    answer = chat.create(model="granite", messages=[QUESTION, first.message, result], tools=TOOLS)
    assert "17" in answer.choices[0].message.content and answer.choices[0].finish_reason == "stop"

    options = {"model": "granite", "tools": [{"type": "function", **WEATHER}]}
    (item,) = responses.create(input=[QUESTION], **options).output
    assert (item.name, item.arguments) == (call.function.name, call.function.arguments)
    output = {"type": "function_call_output", "call_id": item.call_id, "output": RESULT}
    with responses.stream(input=[QUESTION, item, output], **options) as stream:
        response = stream.get_final_response()
    assert response.output_text == answer.choices[0].message.content
    assert response.usage.total_tokens == answer.usage.total_tokens


def test_logprobs_are_those_of_transformers(server, tokenizer):
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)

    def scores(ids):
        with torch.inference_mode():
            rows = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        return rows[range(len(ids) - 1), ids[1:]].tolist()

    text = "<|start_of_role|>user<|end_of_role|>Bees make 蜂蜜"
    ids = tokenizer.encode(text)
    options = {"model": "granite", "echo": True, "logprobs": 1, "max_tokens": 0}
    for choice in server.openai.completions.create(prompt=[text, ids], **options).choices:
        assert choice.text == text and choice.logprobs.token_logprobs[1:] == pytest.approx(scores(ids), abs=1e-3)

    messages = [{"role": "system", "content": "Repeat the user's text."}, {"role": "user", "content": "蜂蜜"}]
    options = {"model": "granite", "messages": messages, "logprobs": True, "top_logprobs": 2}
    (whole,) = server.openai.chat.completions.create(**options).choices
    with server.openai.chat.completions.stream(**options) as stream:
        (streamed,) = stream.get_final_completion().choices
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = scores(prompt + tokenizer.encode(whole.message.content))[len(prompt) - 1 :]
    for choice in (whole, streamed):
        assert b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode() == whole.message.content
        assert [token.logprob for token in choice.logprobs.content] == pytest.approx(expected, abs=1e-3)


def test_the_tokenizer_routes(server, tokenizer):
    def post(path, **body):
        return server.client.post(path, json=body).json()

    text = " é<|end_of_text|>"
    ids = tokenizer.encode(text)
    counted = post("/tokenize", prompt=text, model="granite", return_token_strs=True)
    assert (counted["tokens"], counted["count"], counted["token_strs"]) == (ids, len(ids), tokenizer.tokenize(text))
    assert post("/detokenize", tokens=ids)["prompt"] == text and post("/tokenize", prompt="")["tokens"] == []
    assert server.client.get("/tokenizer_info").json()["eos_token"] == tokenizer.eos_token

    turns = [QUESTION, {"role": "assistant", "content": "Foggy."}]
    for messages, opens in ((turns[:1], True), (turns, False)):  # Neither has SYSTEM_PROMPT.
        options = {"tools": TOOLS, "add_generation_prompt": opens}
        expected = tokenizer.apply_chat_template(messages, **options)["input_ids"]
        assert post("/tokenize", messages=messages, **options)["tokens"] == expected
    assert "either prompt or messages" in post("/tokenize")["error"]["message"]
    assert "no token -1" in post("/detokenize", tokens=[-1])["error"]["message"]
    described = server.client.get("/openapi.json").json()["paths"]
    assert {"/v1/responses", "/v1/completions", "/tokenize", "/detokenize", "/tokenizer_info"} <= described.keys()
