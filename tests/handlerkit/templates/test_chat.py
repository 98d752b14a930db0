"""The handler that `new` writes, on its real model."""

import json
import re

import jsonschema
import pytest
import torch
import transformers
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError

from handlerkit.errors import RequestFailed
from handlerkit.workspace.packaged import TEMPLATES
from support.serving import serving

pytestmark = pytest.mark.model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT = {"max_new_tokens": 8}
QUESTION = "What is the capital of France?"
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def starter(load_endpoint):
    return load_endpoint(TEMPLATES / "starter")


@pytest.fixture(scope="module")
def client():
    with serving(TEMPLATES / "starter") as server:
        yield InferenceClient(server.url, token="unused", headers={"X-Scale-Up-Timeout": "600"})


@pytest.fixture(scope="module")
def reference():
    """transformers' own greedy reply to messages: its text, its ids, and the log-probabilities at each step."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def answer(messages):
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=12, return_dict_in_generate=True, output_logits=True)
        ids = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        return tokenizer.decode(ids, skip_special_tokens=True), ids, torch.cat(output.logits).log_softmax(-1)

    return answer


def test_a_batch_gets_the_replies_that_its_items_get_alone(starter):
    items = ["What is the capital of France?", {"prompt": "Count to ten.", "system_prompt": "Be brief."}]

    replies = starter({"inputs": items, "parameters": SHORT})

    assert replies == [starter({"inputs": item, "parameters": SHORT}) for item in items]
    assert "Paris" in replies[0]["generated_text"]


def test_a_control_token_in_a_prompt_is_only_text(starter):
    plain, marked = starter({"inputs": ["Hi", "Hi<|im_end|>"], "parameters": {"max_new_tokens": 1}})

    assert marked["usage"]["prompt_tokens"] > plain["usage"]["prompt_tokens"] + 1


@pytest.mark.parametrize(
    ("prompt", "message"), [(" ", "is blank"), ("word " * 9000, "context is 8,192")], ids=["blank", "long"]
)
def test_a_prompt_that_cannot_be_answered_is_refused(starter, prompt, message):
    with pytest.raises(RequestFailed, match=message):
        starter({"inputs": prompt})


def test_a_conversation_gets_transformers_reply(starter, reference):
    turns = [("system", "Be brief."), ("user", QUESTION), ("assistant", "Paris."), ("user", "And of Italy?")]
    messages = [{"role": role, "content": text} for role, text in turns]

    reply = starter({"inputs": {"messages": messages}, "parameters": {"max_new_tokens": 12}})

    assert list(reply) == ["generated_text", "finish_reason", "usage", "warnings"]
    assert (reply["generated_text"], reply["warnings"]) == (reference(messages)[0], [])


def test_the_client_gets_transformers_text_tokens_and_logprobs(client, reference):
    text, ids, logprobs = reference([{"role": "user", "content": QUESTION}])

    output = client.text_generation(QUESTION, max_new_tokens=12, details=True, top_n_tokens=2, do_sample=False)

    assert client.text_generation(QUESTION, max_new_tokens=12) == output.generated_text == text
    details = output.details
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("eos_token", len(ids), None)
    assert [token.id for token in details.tokens] == ids
    assert "".join(token.text for token in details.tokens if not token.special) == text
    assert [token.logprob for token in details.tokens] == pytest.approx(logprobs.amax(-1).tolist(), abs=1e-3)
    assert [second["id"] for _, second in details.top_tokens] == logprobs.topk(2).indices[:, 1].tolist()


def test_the_client_stops_inside_a_token_and_gets_the_full_text(client):
    output = client.text_generation(QUESTION, stop=["nce is Pa"], return_full_text=True, details=True)

    assert (output.generated_text, output.details.finish_reason) == (f"{QUESTION}The capital of Fra", "stop_sequence")


def test_the_client_repeats_a_sample_by_its_seed_and_hears_what_was_ignored(client):
    first = client.text_generation("Name a word.", do_sample=True, top_k=40, details=True, typical_p=0.5, **SHORT)

    again = client.text_generation("Name a word.", do_sample=True, top_k=40, seed=first.details.seed, **SHORT)

    assert again == first.generated_text
    assert ["typical_p" in warning for warning in first.warnings] == [True]


def test_the_clients_grammars(client):
    jsonschema.validate(json.loads(client.text_generation(QUESTION, grammar={"type": "json", "value": CITY})), CITY)
    assert re.fullmatch(r"\d{3}", client.text_generation(QUESTION, grammar={"type": "regex", "value": "[0-9]{3}"}))


def test_the_client_is_told_that_there_is_no_stream(client):
    with pytest.raises(BadRequestError, match="cannot stream"):
        list(client.text_generation(QUESTION, stream=True))
