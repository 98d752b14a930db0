import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from common.literal import MARK, LiteralText, control_token_ids
from support.vision_models import byte_tokenizer

T5, SMOLLM = "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTROLS = ["</s>", "<pad>", "<extra_id_0>", "\uff1c/s\uff1e", "</\x01s>", f"</{MARK}s>", "<|im_end|>", "<|endoftext|>"]
ORDINARY = st.sampled_from(["<", "a < b", "<b>", " ", "\n", "é", "{}"]) | st.text(
    st.characters(codec="utf-8", exclude_characters=MARK)
)


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.model) for name in (T5, SMOLLM)])
def pair(request):
    taught, untouched = (transformers.AutoTokenizer.from_pretrained(request.param) for _ in range(2))
    return LiteralText(taught), untouched


@given(st.lists(ORDINARY).map("".join))
def test_ordinary_text_has_the_tokenizers_own_ids(pair, text):
    literal, untouched = pair
    assert literal.encode(text) == untouched.encode(text, add_special_tokens=False)


@given(st.lists(st.sampled_from(CONTROLS) | ORDINARY).map("".join))
def test_only_the_prompts_own_control_tokens_count(pair, text):
    literal, untouched = pair
    ids = literal.encode_prompt(literal.escape(text) + untouched.eos_token)
    assert [index for index in ids if index in control_token_ids(untouched)] == [untouched.eos_token_id]


def test_an_added_word_is_found_unless_the_template_writes_it():
    tokenizer = byte_tokenizer(["<|end|>"])
    tokenizer.add_tokens([transformers.AddedToken(token, normalized=False) for token in ("<b>", "<think>")])
    literal = LiteralText(tokenizer, template="{{ text }}<think>")
    ids = literal.encode("<b><think><|end|>")
    assert tokenizer.convert_ids_to_tokens(ids) == ["<b>", *"<think><|end|>"]


def test_a_tokenizer_written_in_python():
    tokenizer = transformers.ByT5Tokenizer()
    literal = LiteralText(tokenizer)
    assert literal.encode("a < b") == tokenizer.encode("a < b", add_special_tokens=False)
    assert tokenizer.eos_token_id not in literal.encode("a </s> b")
