import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from common.request import Request
from support import downloaded, import_file
from t5.answers import is_refusal, loops
from t5.extraction import Field, parse_fields
from t5.prompting import Context, Prompter

SYSTEM_PROMPT = import_file("handlers/teapot/interface.py").SYSTEM_PROMPT


@pytest.fixture(scope="module")
def prompter():
    return Prompter(transformers.AutoTokenizer.from_pretrained(downloaded("google/flan-t5-small")), 64)


def test_the_system_prompt_is_exact():
    assert SYSTEM_PROMPT == (
        "You are Teapot, an open-source AI assistant optimized for low-end devices, providing short, accurate "
        "responses without hallucinating while excelling at information extraction and text summarization. If the "
        "context does not answer the question, reply exactly: 'I am sorry but I don't have any information on that'."
    )


pieces = st.sampled_from(
    ["word ", "Stop. ", "\n", "x" * 90, "日本語", "</s>", "  ", "vault ", "é\u0301", " " * 999, "\ufdd0"]
)


@settings(max_examples=60)
@given(st.lists(st.lists(pieces, max_size=80).map("".join), max_size=3))
def test_any_context_fits_with_the_system_prompt_and_question_whole(prompter, documents):
    prompt = Context(prompter, documents, "Be brief.", Request()).ask("Where is the vault?", "question")
    ending = prompter.encode("Be brief.\nWhere is the vault?\n")
    assert len(prompt.ids) <= 64 and prompt.ids[-len(ending) :] == ending


@pytest.mark.parametrize(
    ("kind", "answer", "value"),
    [
        ("integer", "1,450 euros", 1450),
        ("integer", "twenty-one", 21),
        ("integer", "2.5 million", 2_500_000),
        ("integer", "3.5", None),
        ("integer", "5 to 10", None),
        ("integer", "two hundred", None),
        ("integer", "9" * 30, None),
        ("integer", "0", 0),
        ("integer", "Apollo-11", 11),
        ("number", "-4.5 degrees.", -4.5),
        ("number", "-$3", -3.0),
        ("number", ".5", 0.5),
        ("number", "1.234,5", None),
        ("number", "0,750", None),
        ("number", "9" * 400, None),
        ("boolean", "Yes, it is.", True),
        ("boolean", "no", False),
        ("boolean", "nobody knows", None),
        ("string", " ", None),
    ],
)
def test_a_value_is_read_or_left_null_and_never_guessed(kind, answer, value):
    found = Field(name="x", type=kind).read(answer)
    assert (found, type(found)) == (value, type(value))


def test_every_way_to_declare_fields():
    expected = [Field(name="age", type="integer"), Field(name="city")]
    assert parse_fields({"age": "integer", "city": {"description": None}}, 9) == expected
    assert parse_fields([{"name": "age", "type": "Integer"}, "city"], 9) == expected
    for bad in ([], ["a", "a"], [3], [{"type": "string"}], list("abcdefghij")):
        with pytest.raises(ValueError, match="fields"):
            parse_fields(bad, 9)


@pytest.mark.parametrize("quote", ["", "'", '"', "\u201c"])
def test_the_refusal_is_known_quoted_or_not(quote):
    assert is_refusal(f"{quote}I am sorry but I don\u2019t have any information on that.{quote}")
    assert not is_refusal(f"{quote}I am sorry for your loss{quote}")


@pytest.mark.parametrize(
    "answer",
    [
        "I don't have information on the height of the tower.",
        "I'm sorry, but I don't have information on who built it.",
        "I am sorry but I dont have any information on that",
        "Sorry, I do not have enough information to answer.",
        "I apologize, but I don't have that information.",
        "Unfortunately, I have no details about its age.",
        "I couldn't find any information regarding 1889.",
        "I'm unable to answer that question from the text.",
        "I don't know.",
        "The provided context does not mention the height.",
        "There is no information about the height in the context.",
    ],
)
def test_other_wordings_of_a_refusal(answer):
    assert is_refusal(answer)


@pytest.mark.parametrize(
    "answer",
    [
        "",
        "No",
        "I'm sorry, but the shop is closed on Sundays.",
        "I don't have a car.",
        "I don't have information technology skills.",
        "I Don't Know What You Did Last Summer",
        "I can't answer the phone at work.",
        "The mayor said, 'I don't have information on the fire.'",
        "There is no information desk in the station.",
        "There is no information on the label.",
        "The contract does not mention pets.",
    ],
)
def test_a_real_answer_is_no_refusal(answer):
    assert not is_refusal(answer)


def test_a_loop_is_told_from_a_code_or_a_long_answer():
    assert loops([9, *[1, 2, 3] * 20]) and loops([*range(40)] * 3)
    assert not loops([9, *[1, 2] * 3]) and not loops(list(range(128)))
