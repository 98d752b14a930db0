"""Words, windows and label schemes: on real NER weights, and on real tokenizers under a model that tags by rule."""

import functools
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.bert.tokenization_bert_legacy import BertTokenizerLegacy

from common.encoder_request import TaggingRequest
from common.env import EncoderSettings
from common.source import Source
from common.stack import Stack
from common.tagger import Tagger
from support.tokenised import watch_tokenizers

pytestmark = pytest.mark.model

ON_TORCH = EncoderSettings(engine="torch")
NER = "dslim/bert-base-NER"
SLOW, UNCASED = "slow", "distilbert/distilbert-base-uncased"
TOKENIZERS = [NER, SLOW, UNCASED, "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]


@functools.cache
def tokenizer(name):
    if name == SLOW:
        vocabulary = Source.on_hub(NER, role="The model", fix="").file("vocab.txt")
        return BertTokenizerLegacy(vocabulary, do_lower_case=False)
    return transformers.AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForTokenClassification.from_pretrained(NER)


class ByRule:
    """Gives each token the label that `rule` gives its id."""

    device, base_model = torch.device("cpu"), torch.nn.Identity()

    def __init__(self, labels, rule):
        self.config = transformers.BertConfig(id2label=dict(enumerate(labels)), pad_token_id=None)
        self.rule = lambda token: labels.index(rule(token))

    def __call__(self, input_ids, **_):
        assert input_ids.shape[1] <= self.limit
        chosen = input_ids.clone().apply_(self.rule)
        return SimpleNamespace(logits=torch.nn.functional.one_hot(chosen, self.config.num_labels))


def tag(model, name, text, limit=512, **fields):
    tokenizer(name).model_max_length = model.limit = limit
    tagger = Tagger(Stack(model, tokenizer(name), None), ON_TORCH)
    found = tagger.answer([tagger.prepare(TaggingRequest(text=text, **fields))])[0]
    assert all(each["word"] == text[each["start"] : each["end"]] for each in found)
    return found


def words(*arguments, **fields):
    return [each["word"] for each in tag(*arguments, **fields)]


def each_word():
    return ByRule(["O", "B-X"], lambda token: "B-X")


@pytest.mark.parametrize("name", [NER, SLOW])
@pytest.mark.parametrize("stride", [None, 16])
def test_no_name_is_split_doubled_or_lost_where_windows_join(model, name, stride):
    text = "".join(f"{'Then ' * (count % 3)}Siobhan Nguyen went to New York. " for count in range(16))
    assert words(model, name, text, 48, stride=stride) == ["Siobhan Nguyen", "New York"] * 16


def test_a_slow_tokenizer_gives_what_the_fast_one_does(model):
    text = "Zoë O'Brien, of AstraZeneca, saw [SEP] Reykjavík. " * 6
    for strategy in ("none", "simple", "max"):
        fast, slow = (tag(model, name, text, 64, aggregation_strategy=strategy) for name in (NER, SLOW))
        assert slow == fast and fast[-1]["end"] == len(text) - 2


@pytest.mark.parametrize("name", TOKENIZERS)
def test_each_tokenizer_gives_the_words_as_written(name):
    expected = ["McDONALD", "Jose\u0301", "Łukasiewicz", "co\xadoperate", "हिन्दी", "ශ්\u200dරී", "서울에서", "Paris", "."]
    assert words(each_word(), name, " \n ".join(expected[:-1]) + ".") == expected


@pytest.mark.parametrize("name", [UNCASED, "FacebookAI/roberta-base"])
def test_chinese_has_no_spaces_put_in_and_ends_at_any_character(name):
    inside = set(tokenizer(name).encode("北京", add_special_tokens=False))
    rule = ByRule(["O", "I-LOC"], lambda token: "I-LOC" if token in inside else "O")
    assert words(rule, name, "我在北京住") == ["北京"]


def test_a_first_token_that_is_only_a_space_labels_its_word():
    name = "FacebookAI/xlm-roberta-base"
    space = tokenizer(name).convert_tokens_to_ids("▁")
    assert tokenizer(name).tokenize("to Ŵyn")[1] == "▁"
    assert words(ByRule(["O", "B-X"], lambda token: "B-X" if token == space else "O"), name, "to Ŵyn") == ["Ŵyn"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("B-X I-X B-X I-Y", ["a b", "c", "d"]),
        ("B-X E-X S-X I-X", ["a b", "c", "d"]),
        ("U-X B-X I-X L-X", ["a", "b c d"]),
        ("X X O X", ["a b", "d"]),
    ],
)
def test_label_schemes(labels, expected):
    by_id = dict(zip(tokenizer(NER).convert_tokens_to_ids(list("abcd")), labels.split(), strict=True))
    rule = ByRule(sorted({"O", *by_id.values()}), lambda token: by_id.get(token, "O"))
    assert words(rule, NER, "a b c d") == expected


@pytest.mark.parametrize("name", TOKENIZERS)
@settings(max_examples=40)
@given(text=st.text("ab .\n\0é\u0301東😀ﬁİ", max_size=80).filter(str.strip), stride=st.integers(0, 6))
def test_windows_change_nothing_for_a_model_that_needs_no_context(name, text, stride):
    rule = ByRule(["O", "B-X", "I-X"], lambda token: ["O", "B-X", "I-X"][token % 3])
    for strategy in ("none", "first"):
        whole = tag(rule, name, text, aggregation_strategy=strategy)
        assert tag(rule, name, text, 12, stride=stride, aggregation_strategy=strategy) == whole
    assert all(each["word"] for each in whole)


def test_a_batch_is_tokenised_a_part_at_a_time(monkeypatch):
    monkeypatch.setattr("common.engines.windows.TOKENS_AT_ONCE", 6)
    lengths, seen = watch_tokenizers(monkeypatch), []
    rule = ByRule(["O", "B-X"], lambda token: seen.append(len(lengths)) or "B-X")
    tokenizer(NER).model_max_length = rule.limit = 512
    tagger = Tagger(Stack(rule, tokenizer(NER), None), ON_TORCH)
    texts = ["a b", "c d", "e f g h", "i"]
    items = [tagger.prepare(TaggingRequest(text=text)) for text in texts]
    lengths.clear()
    seen.clear()
    assert [" ".join(each["word"] for each in reply) for reply in tagger.answer(items)] == texts
    assert sorted(set(seen)) == [2, 3, 4]  # The texts that had been tokenised at each run of the model.
