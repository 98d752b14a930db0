import pytest
import transformers

from common import vocab
from common.errors import Fault
from common.literal import LiteralText, control_token_ids

TOKENS = {"<pad>": 0, "</s>": 1, "a": 2, "b": 3}


def test_spare_rows_are_fine_and_spare_tokens_are_not():
    assert vocab.row_faults(TOKENS, 8, 8) == []
    (problem,) = map(str, vocab.row_faults(TOKENS, 3))
    assert "ids up to 3" in problem and "3 embedding rows" in problem and "'b'" in problem


def test_the_highest_id_counts_and_not_the_number_of_tokens():
    assert vocab.row_faults({"a": 0, "b": 9}, 4)


def test_the_config_must_give_the_rows():
    assert "Set vocab_size to 8" in vocab.row_faults(TOKENS, 8, 4)[0].fix


def test_special_tokens_must_exist_with_the_configs_ids():
    assert vocab.special_token_faults(TOKENS, {"eos": "</s>"}, {"eos_token_id": [1, 3]}) == []
    faults = vocab.special_token_faults(TOKENS, {"eos": "a", "pad": None, "unk": "?"}, {"eos_token_id": 1})
    problems = [fault.problem for fault in faults]
    assert ["has id 2" in problems[0], "no pad token" in problems[1], "not in the vocab" in problems[2]] == [True] * 3


def test_the_two_tokenizer_files_must_agree():
    assert vocab.sentencepiece_faults(["<pad>", "</s>", "a"], TOKENS) == []
    assert "'b' is 2 in the first and 3" in vocab.sentencepiece_faults(["<pad>", "</s>", "b"], TOKENS)[0].problem


def test_faults_carry_their_kind_and_fix_and_are_raised_together():
    faults = vocab.row_faults(TOKENS, 3, 4) + vocab.special_token_faults(TOKENS, {"pad": None})
    faults += vocab.sentencepiece_faults(["b"], TOKENS)
    assert [fault.kind for fault in faults] == ["missing-rows", "vocab-size", "special-token", "stale-tokenizer"]
    assert all(fault.fix and fault.fix not in fault.problem for fault in faults)
    with pytest.raises(Fault) as raised:
        vocab.require_none(faults)
    assert str(raised.value).splitlines() == [str(fault) for fault in faults]


@pytest.mark.model
@pytest.mark.parametrize("name", ["google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_control_tokens_in_text_stay_text(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = "Stop " + " and".join(tokenizer.all_special_tokens) + " here"
    plain = tokenizer.encode("Plain text.", add_special_tokens=False)
    literal = LiteralText(tokenizer)
    assert not set(literal.encode(text)) & control_token_ids(tokenizer)
    assert literal.encode("Plain text.") == plain
