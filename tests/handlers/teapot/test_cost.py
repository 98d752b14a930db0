"""What a request costs, counted in the characters that are tokenised, and what a late or refused field becomes."""

import json

import pytest

from common.errors import Refusal
from common.generate import Completion
from common.media import Decoded
from support.media import in_process

FACT, QUESTION = "The vault code is 7391. ", "What is the vault code?"
PROSE = FACT + "The weather was mild and the market was busy that day. " * 3600
FIELDS = {f"field {n}": "string" for n in range(32)}
LONG_FIELDS = {f"field {n}": {"description": "word " * (380 + 2 * n)} for n in range(32)}
QUESTIONS = [{"question": f"What is code {n}?"} for n in range(32)]


@pytest.fixture(scope="module")
def handler():
    return in_process("teapot", BASE_MODEL="google/flan-t5-small", ENGINE="torch")


@pytest.fixture
def says(handler, monkeypatch):
    """Put these words in the model's mouth, since the stand-in rarely refuses."""

    def script(text, finish_reason="stop"):
        ids = handler.model.tokenizer.encode(text, add_special_tokens=False)
        monkeypatch.setattr(handler.model, "generate", lambda jobs: [Completion(ids, finish_reason, 1) for _ in jobs])

    return script


@pytest.fixture
def tokenised(handler, monkeypatch):
    """The length of each text that reaches the tokenizer."""
    tokenizer, lengths = handler.model.tokenizer, []
    encode = tokenizer._encode_plus

    def counted(text, **options):
        lengths.extend(map(len, [text] if isinstance(text, str) else text))
        return encode(text, **options)

    monkeypatch.setattr(tokenizer, "_encode_plus", counted)
    return lengths


BODIES = {
    "long fields": {"inputs": {"context": PROSE, "fields": LONG_FIELDS}},
    "empty documents": {"inputs": {"context": [FACT] + [""] * 200_000, "fields": FIELDS}},
    "a context of few tokens": {"inputs": {"context": FACT + "日" * 200_000, "fields": FIELDS}},
    "a chunk of few tokens": {"inputs": {"context": f"field {'日' * 200_000}. {PROSE[:9000]}", "fields": FIELDS}},
    "a system prompt of few tokens": {"inputs": {"context": FACT, "system_prompt": " " * 200_000, "fields": FIELDS}},
    "a shared context": {"inputs": QUESTIONS, "parameters": {"context": PROSE}},
    "a shared system prompt": {"inputs": QUESTIONS, "parameters": {"system_prompt": "日" * 200_000}},
    "a shared prompt": {"inputs": [{}] * 32, "parameters": {"prompt": PROSE}},
}


@pytest.mark.parametrize("name", BODIES)
def test_a_long_text_is_not_tokenised_again_for_each_field_or_item(handler, says, tokenised, name):
    says("x")
    handler(BODIES[name])
    assert sum(tokenised) < 3 * len(json.dumps(BODIES[name], ensure_ascii=False))
    assert len(tokenised) < 500


def test_a_batch_keeps_only_the_contexts_that_fit_the_budget(handler, monkeypatch):
    monkeypatch.setattr(Decoded, "budget_bytes", 2_500_000)
    requests = [handler.request_type(context=f"{n} {PROSE[:10_000]}", question=QUESTION) for n in range(5)]
    tasks = [handler.prepare(request) for request in requests]
    assert len(handler.model.prompter._documents) == 2
    assert all(FACT.strip() in task.sources[0]["text"] for task in tasks)


def test_a_long_text_waits_for_others_to_be_read_and_a_short_one_does_not(handler, tokenised):
    long, short = (handler.request_type(context=text, question=QUESTION) for text in (PROSE, FACT))
    long.deadline = 0
    with handler.model.reading.take(1_000_000, lambda: None):
        with pytest.raises(Refusal) as raised:
            handler.prepare(long)
        assert (raised.value.kind, tokenised) == ("busy", [])
        assert handler.prepare(short).prompts


def test_no_text_outlives_its_request(handler, says):
    says("x")
    handler({"inputs": {"context": PROSE[:9000], "system_prompt": " " * 9000, "question": QUESTION}})
    assert not handler.model.prompter._documents and not handler.model.prompter._parts


def test_a_prompt_that_is_tokenised_in_parts_has_the_same_ids(handler):
    def ids(context):
        return handler.prepare(handler.request_type(context=context, question=QUESTION)).prompts[0].ids

    assert ids([FACT, *[""] * 9000, FACT]) == ids([FACT, FACT])


@pytest.mark.parametrize(
    "fields",
    [{"context": PROSE, "question": QUESTION}, {"context": FACT, "fields": FIELDS}, {"prompt": PROSE}],
    ids=range(3),
)
def test_the_deadline_holds_inside_an_item(handler, tokenised, fields):
    request = handler.request_type(**fields)
    request.deadline = 0
    with pytest.raises(Refusal) as raised:
        handler.prepare(request)
    assert (raised.value.kind, tokenised) == ("time-limit", [])


@pytest.mark.parametrize(
    ("text", "finish_reason", "refused"),
    [
        ("I don't have information on the height of the tower.", "stop", True),
        ("I'm sorry, but I don't have information on tower 2.", "stop", True),
        ("18", "time_limit", False),
        ("18", "length", False),
    ],
)
def test_a_refusal_or_an_answer_that_was_cut_short_is_no_value(handler, says, text, finish_reason, refused):
    says(text, finish_reason)
    reply = handler({"inputs": {"context": FACT, "fields": {"name": "string", "height": "integer"}}})
    assert reply["values"] == {"name": None, "height": None}
    assert (reply["refused"], reply["finish_reason"]) == (refused, finish_reason)
