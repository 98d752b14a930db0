"""The handler that `new` writes, on its real model."""

import pytest

from handlerkit.errors import RequestFailed
from handlerkit.workspace.packaged import TEMPLATES

SHORT = {"max_new_tokens": 8}


@pytest.fixture(scope="module")
def starter(load_endpoint):
    return load_endpoint(TEMPLATES / "starter")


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
