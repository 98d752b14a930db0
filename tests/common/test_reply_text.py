import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from common.generate import Completion
from common.generation.reply_text import ReplyText, Speller
from common.generation.sampling import Choice
from support.vision_models import byte_tokenizer

TEXT = st.text("ab \né東", min_size=1, max_size=30)


def llama_tokenizer():
    """It drops a text's first space, and writes most characters as their bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(vocab=vocab, merges=[("▁", "a"), ("a", "b")])


BYTES, LLAMA = byte_tokenizer(["<|tag|>"]), llama_tokenizer()


def write(text, ids):
    """As `Row` does: a token at a time, until told to stop."""
    written = []
    for token in ids:
        written.append(token)
        if text.has_stopped(written):
            return Completion(written, "stop", 0)
    return Completion(written, "length", 0)


@pytest.mark.parametrize("tokenizer", [BYTES, LLAMA], ids=["bytes", "llama"])
@given(TEXT, st.lists(st.text("ab \né東", min_size=1, max_size=3), max_size=3))
def test_a_reply_ends_at_the_token_that_completes_a_stop_string(tokenizer, source, stops):
    ids = tokenizer.encode(source, add_special_tokens=False)
    text = ReplyText(Speller(tokenizer), stops)
    done = write(text, ids)
    reply = text.reply(done)

    whole, before = tokenizer.decode(done.ids), tokenizer.decode(done.ids[:-1])
    starts = [whole.index(stop) for stop in stops if stop in whole]
    assert not any(stop in before for stop in stops)
    assert starts or done.ids == ids
    assert reply["generated_text"] == whole[: min(starts, default=None)]
    assert (done.finish_reason == "stop") == bool(starts)


@pytest.mark.parametrize("tokenizer", [BYTES, LLAMA], ids=["bytes", "llama"])
@given(TEXT)
def test_the_tokens_texts_add_up_to_the_reply(tokenizer, source):
    ids = tokenizer.encode(source, add_special_tokens=False)
    text, done = ReplyText(Speller(tokenizer)), Completion(ids, "length", 0, [Choice(token, 0, {}) for token in ids])
    assert "".join(token["text"] for token in text.details(done, None)["tokens"]) == text.reply(done)["generated_text"]


@pytest.mark.parametrize("token", ["a", "Ã", "<|tag|>"], ids=["letter", "broken-byte", "special"])
def test_the_cost_is_linear(monkeypatch, token):
    decode, decoded = BYTES.decode, []
    monkeypatch.setattr(BYTES, "decode", lambda ids, **options: decoded.extend(ids) or decode(ids, **options))
    text = ReplyText(Speller(BYTES), ["never"])
    text.reply(write(text, [BYTES.convert_tokens_to_ids(token)] * 2000))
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
    text = ReplyText(Speller(BYTES, keep_special=keep), stops)
    assert text.reply(write(text, BYTES.encode("a<|tag|>b")))["generated_text"] == expected


def test_a_continuation_keeps_its_first_space():
    done = Completion(LLAMA.convert_tokens_to_ids(["▁a"]), "stop", 0)
    assert ReplyText(Speller(LLAMA), keep_space=True).reply(done)["generated_text"] == " a"
