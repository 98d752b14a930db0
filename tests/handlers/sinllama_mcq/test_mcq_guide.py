"""The grammar, driven by scores from no model: random ones, stubborn ones, and ones that spell a given text."""

import pytest
import torch
import transformers

from mcq.guide import Guide, Vocabulary
from mcq.text import ANSWER_LABEL, Question, answer_line_ended, parse
from support.stacks import byte_tokenizer


@pytest.fixture(scope="module", params=["bytes", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def setup(request):
    tokenizer = (
        byte_tokenizer() if request.param == "bytes" else transformers.AutoTokenizer.from_pretrained(request.param)
    )
    tokenizer.add_tokens(["නිවැරදි", "ශ්\u200dරී", " ලංකා", "?\nA", "x\n"])
    rows = len(tokenizer) + 3
    return tokenizer, Vocabulary(tokenizer, rows, {tokenizer.eos_token_id}), rows


def write(setup, score, limit=300):
    tokenizer, vocabulary, _ = setup
    guide, ids = Guide(vocabulary, limit), []
    while len(ids) < limit:
        scores = score(ids)
        guide(ids, scores)
        assert scores.isfinite().any()
        if (token := int(scores.argmax())) == tokenizer.eos_token_id:
            return tokenizer.decode(ids), guide
        ids.append(token)
        if "\n" in tokenizer.decode([token]) and answer_line_ended(tokenizer.decode(ids)):
            return tokenizer.decode(ids), guide
    pytest.fail(f"Not finished: {tokenizer.decode(ids)!r}")


def spelling(setup, text):
    """Scores that favour the text's next byte, or its next whole token."""
    tokenizer, vocabulary, rows = setup

    def score(ids):
        scores, rest = torch.zeros(rows), text.encode()[len(vocabulary.tokens.decode_bytes(ids)) :]
        for length in range(1, min(len(rest), 30) + 1):
            scores[vocabulary.tokens.tokenize_bytes(rest[:length])[0]] = length
        scores[tokenizer.eos_token_id] = not rest
        return scores

    return score


def test_any_scores_give_a_valid_question_within_the_limit(setup):
    tokenizer, vocabulary, rows = setup
    troublesome = [vocabulary.tokens.tokenize_str(each)[0] for each in "ABCDE().:* \n"] + [tokenizer.eos_token_id]
    for seed in range(50 if rows < 1000 else 6):
        random = torch.Generator().manual_seed(seed)
        bias = torch.zeros(rows).index_fill_(0, torch.tensor(troublesome), seed % 3 * 0.3)
        limit = vocabulary.fewest_tokens + seed % 5 * 20
        text, _ = write(setup, lambda _, random=random, bias=bias: torch.rand(rows, generator=random) + bias, limit)
        assert len(parse(text).options) == 4, text


@pytest.mark.parametrize("spare", [0, 60])
def test_a_model_that_only_repeats_itself_still_gives_distinct_options(setup, spare):
    _, vocabulary, rows = setup
    fixed = torch.rand(rows, generator=torch.Generator().manual_seed(0))
    text, guide = write(setup, lambda _: fixed.clone(), vocabulary.fewest_tokens + spare)
    assert len(set(parse(text).options)) == 4
    assert "the question" in guide.cut


@pytest.mark.parametrize("gap", ["\n", " "])
@pytest.mark.parametrize(("style", "answer"), [("{})", "B"), ("{}.", "D.S. ලංකා"), ("{}:", "B."), ("({})", "(B)")])
def test_a_valid_text_in_any_layout_passes_untouched(setup, style, answer, gap):
    options = ["A.D. 1505", "D.S. ලංකා", "ශ්\u200dරී", "ශ්\u200dරී ලංකා"]
    labelled = [f"{style.format(letter)} {option}" for letter, option in zip("ABCD", options, strict=True)]
    wanted = gap.join([" A.D. 1505 කුමක් ද?", *labelled, f"{ANSWER_LABEL} {answer}"])
    text, guide = write(setup, spelling(setup, wanted))
    assert (text, guide.cut) == (wanted, [])
    assert parse(text) == Question("A.D. 1505 කුමක් ද?", options, "B")


def test_an_option_cannot_repeat_an_earlier_one(setup):
    text, _ = write(setup, spelling(setup, f"Q?\nA) Kandy\nB) kandy.\nC) c\nD) d\n{ANSWER_LABEL} A"))
    assert parse(text).options[0] == "Kandy"
