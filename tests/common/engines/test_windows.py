"""Windows hold what the tokenizer itself would make, and padding changes no result."""

import functools

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from common.classifier import Classifier
from common.classifier_request import ClassificationRequest
from common.engines.windows import central, slide
from common.env import EncoderSettings
from common.source import Source
from common.stack import Stack
from support.starters import close_to

BERT, XLM_R, GPT2 = "dslim/bert-base-NER", "FacebookAI/xlm-roberta-base", "distilbert/distilgpt2"
LIMIT = 16
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "initializer_range": 0.5}
TEXTS = st.lists(st.sampled_from(["a", "Bees", "naïvely", "."]), min_size=1, max_size=20).map(" ".join)


@functools.cache
def classifier(name, model_type="bert"):
    folder = Source.on_hub(name, role="The tokenizer", fix="").folder()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, model_max_length=LIMIT)
    reference = transformers.AutoTokenizer.from_pretrained(folder, model_max_length=LIMIT)
    tokenizer.padding_side = "left"
    more = {"d_head": 8, "d_model": 8, "n_head": 1} if model_type == "xlnet" else {}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **SIZES, **more)
    config.pad_token_id = tokenizer.pad_token_id
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("common.classifier.saved_activation", lambda stack: None)
        return Classifier(Stack(model, tokenizer, None), EncoderSettings(engine="torch")), reference


def prepared(classifier, text, text_pair=None):
    return classifier.prepare(ClassificationRequest(text=text, text_pair=text_pair, truncate=True))


@pytest.mark.model
@pytest.mark.parametrize("name", [BERT, XLM_R, GPT2])
@settings(max_examples=60)
@given(text=TEXTS, text_pair=st.none() | TEXTS)
def test_a_text_or_a_pair_is_framed_and_cut_as_the_tokenizer_does(name, text, text_pair):
    ours, reference = classifier(name)
    [window] = prepared(ours, text, text_pair).windows
    inputs = {key: row.tolist() for key, row in window.inputs().items()}
    assert inputs == dict(reference(text, text_pair, truncation=True))


@pytest.mark.model
@pytest.mark.parametrize("name", [BERT, XLM_R, GPT2])
def test_no_text_gives_a_control_token(name):
    ours, reference = classifier(name)
    for token in set(reference.all_special_tokens):
        [window] = prepared(ours, token).windows
        assert set(window.texts[0].tolist()) & set(reference.all_special_ids) <= {reference.unk_token_id}


@pytest.mark.model
@pytest.mark.parametrize(("name", "model_type"), [(BERT, "bert"), (GPT2, "gpt2"), (BERT, "xlnet")])
def test_a_reply_does_not_depend_on_its_neighbours(name, model_type):
    ours, _ = classifier(name, model_type)
    items = [prepared(ours, text) for text in ("Bees.", "Bees make honey from nectar.")]
    assert ours.answer(items) == close_to([ours.answer([item])[0] for item in items])


@given(lengths=st.lists(st.integers(1, 9), min_size=1, max_size=80), room=st.integers(1, 40), data=st.data())
def test_windows_cover_each_token_and_label_it_once_at_linear_cost(lengths, room, data):
    words = np.repeat(range(len(lengths)), lengths)
    tokens = np.arange(len(words))
    parts = slide(len(tokens), room, data.draw(st.integers(0, room // 2)), words)
    kept = [tokens[part][inner] for part, inner in zip(parts, central(parts), strict=True)]
    assert np.concatenate(kept).tolist() == tokens.tolist()
    assert max(len(tokens[part]) for part in parts) <= room
    assert sum(len(tokens[part]) for part in parts) <= 4 * len(tokens)
