"""Answers on real weights, against the values of transformers 4.51.3's pipeline, which transformers 5 lacks."""

import functools

import pytest
import transformers

from common.env import EncoderSettings
from common.errors import Refusal
from common.reader import Reader
from common.reader_request import QuestionRequest
from common.stack import Stack
from support import downloaded
from support.starters import close_to

pytestmark = pytest.mark.model

MODEL = "distilbert/distilbert-base-cased-distilled-squad"
ADA = "Ada Lovelace, who wrote the first published program, was born in London in 1815. "
KEEPER = "The lighthouse was kept by Siobhan Featherstonehaugh, who paid €12 for its lamp. "
FILLER = "It rained all day, and the roads were wet. "
LONG = FILLER * 45 + ADA + FILLER * 30 + KEEPER
BORN, WHO = "Where was Ada Lovelace born?", "Who kept the lighthouse?"

# The reference lists a span once for each window, and for each of a word's tokens. Those repeats are left out.
CASES = [
    (BORN, ADA, {}, [("London", 65, 0.99223)]),
    (BORN, LONG, {}, [("London", 2000, 0.96717)]),
    (
        WHO,
        LONG,
        {"top_k": 3},
        [
            ("Siobhan Featherstonehaugh", 3333, 0.96745),
            ("Siobhan Featherstonehaugh,", 3333, 0.02242),
            ("The lighthouse was kept by Siobhan Featherstonehaugh", 3306, 0.00242),
        ],
    ),
    (BORN, LONG, {"max_seq_len": 64}, [("London", 2000, 0.98928)]),
    (WHO, LONG, {"max_seq_len": 512, "doc_stride": 0}, [("Featherstonehaugh", 3341, 0.0568)]),
    (WHO, KEEPER, {"max_answer_len": 2}, [("Siobhan", 27, 3e-05)]),
    (WHO, KEEPER, {"max_answer_len": 2, "align_to_words": False}, [("Si", 27, 3e-05)]),
    ("What did the lamp cost?", KEEPER, {}, [("€12", 63, 0.98112)]),
    (
        WHO,
        "Rain.",
        {"handle_impossible_answer": True, "top_k": 4},
        [("Rain", 0, 0.7479), ("Rain.", 0, 0.23279), (".", 4, 0.00073), ("", 0, 5e-05)],
    ),
]


@pytest.fixture(scope="module")
def reader():
    folder = downloaded(MODEL)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder)
    return Reader(Stack(model, transformers.AutoTokenizer.from_pretrained(folder), None), EncoderSettings())


@pytest.fixture
def ask(reader):
    return functools.partial(_ask, reader)


def _ask(reader, question, context, **fields):
    return reader.answer([reader.prepare(QuestionRequest(question=question, context=context, **fields))])[0]


@pytest.mark.parametrize(("question", "context", "fields", "expected"), CASES, ids=range(len(CASES)))
def test_it_equals_the_reference(ask, question, context, fields, expected):
    answers = [
        {"answer": answer, "score": score, "start": start, "end": start + len(answer)}
        for answer, start, score in expected
    ]
    assert ask(question, context, **fields) == close_to(answers if "top_k" in fields else answers[0])


def test_a_question_is_cut_only_if_that_is_asked_for(ask):
    question = BORN + " Tell me." * 100
    with pytest.raises(Refusal, match="max_question_len to 285"):
        ask(question, ADA)
    assert ask(question, ADA, max_question_len=7) == ask(BORN, ADA)


@pytest.mark.parametrize(("fields", "message"), [({"max_seq_len": 513}, "reads 512"), ({"doc_stride": 370}, "at most")])
def test_windows_that_cannot_be_read_are_refused(ask, fields, message):
    with pytest.raises(Refusal, match=message):
        ask(BORN, ADA, **fields)


def test_control_tokens_are_only_text(ask):
    found, spaced = ask(BORN, f"[CLS] [SEP] {ADA}"), ask(BORN, f"[ CLS ] [ SEP ] {ADA}")
    assert (found["answer"], found["score"]) == ("London", close_to(spaced["score"]))


def test_a_context_with_few_tokens_gives_few_answers(ask):
    assert ask(BORN, "\0") == {"answer": "", "score": 1.0, "start": 0, "end": 0}
    assert [each["answer"] for each in ask(BORN, "London", top_k=5)] == ["London"]
