import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from common.generation.detokenizer import Detokenizer, Speller
from support.vision_models import byte_tokenizer

TEXT = st.text("ab \né東", min_size=1, max_size=30)


def llama_tokenizer():
    """It drops a text's first space, and writes most characters as their bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(vocab=vocab, merges=[("▁", "a"), ("a", "b")])


BYTES, LLAMA = byte_tokenizer(["<|tag|>"]), llama_tokenizer()


def write(text, ids):
    """As a `Sequence` does: a token at a time, until a stop string. Returns the ids that were taken."""
    for count, token in enumerate(ids, 1):
        text.add(token)
        if text.stopped:
            return ids[:count]
    return ids


@pytest.mark.parametrize("tokenizer", [BYTES, LLAMA], ids=["bytes", "llama"])
@given(TEXT, st.lists(st.text("ab \né東", min_size=1, max_size=3), max_size=3))
def test_a_reply_ends_at_the_token_that_completes_a_stop_string(tokenizer, source, stops):
    ids = tokenizer.encode(source, add_special_tokens=False)
    text = Detokenizer(Speller(tokenizer), stops)
    written = write(text, ids)

    whole, before = tokenizer.decode(written), tokenizer.decode(written[:-1])
    starts = [whole.index(stop) for stop in stops if stop in whole]
    assert not any(stop in before for stop in stops)
    assert starts or written == ids
    assert text.finish() == whole[: min(starts, default=None)]
    assert text.stopped == bool(starts)


@pytest.mark.parametrize("tokenizer", [BYTES, LLAMA], ids=["bytes", "llama"])
@given(TEXT)
def test_the_tokens_texts_add_up_to_the_reply(tokenizer, source):
    ids = tokenizer.encode(source, add_special_tokens=False)
    text = Detokenizer(Speller(tokenizer))
    write(text, ids)
    assert "".join(Detokenizer(Speller(tokenizer)).each(ids)) == text.finish()


@pytest.mark.parametrize("token", ["a", "Ã", "<|tag|>"], ids=["letter", "broken-byte", "special"])
def test_the_cost_is_linear(monkeypatch, token):
    decode, decoded = BYTES.decode, []
    monkeypatch.setattr(BYTES, "decode", lambda ids, **options: decoded.extend(ids) or decode(ids, **options))
    text = Detokenizer(Speller(BYTES), ["never"])
    write(text, [BYTES.convert_tokens_to_ids(token)] * 2000)
    text.finish()
    assert len(decoded) < 50 * 2000


@pytest.mark.parametrize(
    ("keep", "stops", "expected"),
    [
        (False, [], "ab"),
        (True, [], "a<|tag|>b"),
        (False, ["<|tag|>"], "a"),
        (True, ["<|tag|>"], "a"),
        (False, ["ab"], ""),
    ],
)
def test_special_tokens(keep, stops, expected):
    text = Detokenizer(Speller(BYTES, keep_special=keep), stops)
    write(text, BYTES.encode("a<|tag|>b"))
    assert text.finish() == expected


def test_a_continuation_keeps_its_first_space():
    assert Detokenizer(Speller(LLAMA), keep_space=True).add(LLAMA.convert_tokens_to_ids("▁a")) == " a"
