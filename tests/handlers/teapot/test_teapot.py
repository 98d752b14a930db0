"""The handler on real flan-t5-small weights."""

import json
import shutil

import pytest
import transformers

from common.errors import Explained, Fault
from common.source import Source
from handlerkit.errors import RequestFailed
from support import import_file
from support.media import in_process

SYSTEM_PROMPT = import_file("handlers/teapot/interface.py").SYSTEM_PROMPT
MODEL = "google/flan-t5-small"
FACT, QUESTION = "The vault code is 7391.", "What is the vault code?"
FILLER = "The weather was mild and the market was busy that day. " * 50
QUESTIONS = [
    {"context": "The Eiffel Tower was completed in 1889.", "question": "When was the Eiffel Tower completed?"},
    {"context": "Bees make honey from nectar. " + FILLER[:900], "question": "What do bees make honey from?"},
    {"context": "The serial number is AB-1212-1212-1212.", "question": "What is the serial number?"},
    {"context": "", "question": "Describe a garden in summer."},
]


@pytest.fixture(scope="module")
def teapot(load_endpoint):
    return load_endpoint("teapot", demo=True)


@pytest.fixture(scope="module")
def weights():
    return Source.on_hub(MODEL, role="The model", fix="MODEL").folder(weights=True)


@pytest.fixture(scope="module")
def plain_answers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    answers = []
    for item in QUESTIONS:
        inputs = tokenizer(f"{item['context']}\n{SYSTEM_PROMPT}\n{item['question']}\n", return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=128, repetition_penalty=1.05)[0]
        answers.append((tokenizer.decode(ids, skip_special_tokens=True).strip(), inputs["input_ids"].shape[1]))
    return answers


@pytest.mark.parametrize("variables", [{"PRECISION": "exact"}, {"ENGINE": "torch"}])
def test_exact_answers_equal_plain_transformers_alone_and_in_a_batch(weights, plain_answers, variables):
    endpoint = in_process("teapot", weights, **variables)
    for replies in (endpoint({"inputs": QUESTIONS}), [endpoint({"inputs": item}) for item in QUESTIONS]):
        assert [(each["generated_text"], each["usage"]["prompt_tokens"]) for each in replies] == plain_answers


def test_default_answers(teapot):
    replies = teapot({"inputs": QUESTIONS[:3]})
    assert [each["generated_text"] for each in replies] == ["1889", "nectar", "AB-1212-1212-1212"]
    assert not any(each["refused"] or each["warnings"] for each in replies)


def test_query_and_a_list_of_documents(teapot):
    assert teapot({"inputs": {"context": ["Cats purr.", FACT], "query": QUESTION}})["generated_text"] == "7391"


@pytest.mark.parametrize(
    "context",
    [f"{FACT} {FILLER}", f"{FILLER}{FACT} {FILLER}", FILLER + FACT, [FILLER, "", FACT], f"{FACT} {'filler ' * 600}"],
    ids=["start", "middle", "end", "documents", "no sentences"],
)
def test_a_long_context_keeps_what_matches_the_question(teapot, context):
    reply = teapot({"inputs": {"context": context, "question": QUESTION}})
    assert reply["generated_text"].rstrip(".") == "7391"  # int8 rounds differently from one CPU to another.
    assert reply["usage"]["prompt_tokens"] <= 512 and "sources" in reply["warnings"][0]
    documents = [context] if isinstance(context, str) else context
    assert all(documents[each["document"]][each["start"] : each["end"]] == each["text"] for each in reply["sources"])
    assert any(FACT in each["text"] for each in reply["sources"])


def test_a_long_prompt_keeps_its_end(teapot):
    reply = teapot({"inputs": f"{FILLER}{FACT} {QUESTION}"})
    assert (reply["generated_text"], reply["usage"]["prompt_tokens"]) == ("7391", 512)
    assert "last 512" in reply["warnings"][0]


def test_the_refusal_is_flagged(teapot):
    assert teapot({"inputs": "Repeat: 'I am sorry but I don't have any information on that'"})["refused"] is True


def test_only_an_answer_that_loops_to_the_limit_is_decoded_again(teapot):
    looping = {"inputs": "Repeat this: " + "one two three " * 60, "parameters": {"repetition_penalty": 0.05}}
    assert "looped" in teapot(looping)["warnings"][0]
    cut = teapot({"inputs": QUESTIONS[2], "parameters": {"max_new_tokens": 7}})
    assert (cut["finish_reason"], cut["warnings"]) == ("length", [])
    banned = teapot({"inputs": QUESTIONS[2], "parameters": {"no_repeat_ngram_size": 3}})
    assert banned["generated_text"] != "AB-1212-1212-1212"


def test_typed_extraction(teapot):
    context = "Maria Silva is 34 years old and 1.68 metres tall. She is not a student."
    fields = {"name": "string", "age": "integer", "height": "number", "is_student": "boolean"}
    reply = teapot({"inputs": {"context": context, "fields": fields}})
    assert reply["values"] == {"name": "Maria Silva", "age": 34, "height": 1.68, "is_student": False}
    assert json.loads(reply["generated_text"]) == reply["values"]
    unfit = teapot({"inputs": {"context": context, "fields": {"name": "integer"}}})
    assert unfit["values"] == {"name": None} and "holds no integer" in unfit["warnings"][0]


def test_braces_and_control_tokens_stay_text(teapot):
    reply = teapot({"inputs": {"context": "{question} {0} </s> <pad> " + FACT, "question": QUESTION}})
    assert reply["generated_text"] == "7391" and "vocabulary lacks" in reply["warnings"][0]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("  ", "blank"),
        ({"context": FACT}, "question is missing"),
        ({"context": [FACT, 3], "question": QUESTION}, r"context\[1\] is 3"),
        ({"context": FACT, "question": FILLER}, "never cut"),
        ({"fields": ["name"]}, "context is missing"),
        ({"context": FACT, "fields": {"when": "date"}}, "'date', but must be one of"),
    ],
)
def test_refusals(teapot, inputs, message):
    with pytest.raises(RequestFailed, match=message):
        teapot({"inputs": inputs})


def test_a_time_limit_that_leaves_no_token_is_an_error(weights):
    endpoint = in_process("teapot", weights, REQUEST_TIME_LIMIT=0.0001)
    with pytest.raises(Explained, match="REQUEST_TIME_LIMIT"):
        endpoint({"inputs": "Tell a long story."})


def test_tokenizer_files_that_disagree_stop_start_up(weights, tmp_path):
    repo = shutil.copytree(weights, tmp_path / "repo")
    tokenizer = json.loads((repo / "tokenizer.json").read_text())
    pieces = tokenizer["model"]["vocab"]
    pieces[100], pieces[101] = pieces[101], pieces[100]
    (repo / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(Fault, match=r"spiece\.model and tokenizer\.json disagree on 2 token"):
        in_process("teapot", repo)
