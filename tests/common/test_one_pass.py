"""The text limit and the batches of the pipeline and embeddings starters."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import transformers

from common.env import Settings
from common.errors import Refusal
from common.hosting.parser import Parser
from common.one_pass import fit_tokenizer, in_batches, require_fit, require_time_for_any
from common.request import Request

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}


def test_items_of_a_kind_run_together_by_length_and_come_back_in_order():
    items = [SimpleNamespace(kind=kind, length=length) for kind, length in zip("abaaa", (5, 4, 1, 3, 2), strict=True)]
    batches = []

    def run(batch):
        batches.append([item.length for item in batch])
        return batches[-1]

    assert in_batches(items, run, 3) == [5, 4, 1, 3, 2]
    assert batches == [[1, 2, 3], [5], [4]]


def test_a_long_text_does_not_make_short_ones_pay_for_its_padding():
    items = [SimpleNamespace(kind=None, length=length) for length in (512, 8, 9, 30, 300, 8)]
    batches = []

    def run(batch):
        batches.append([item.length for item in batch])
        return batches[-1]

    in_batches(items, run, 32)
    assert batches == [[8, 8, 9, 30], [300, 512]]


def test_a_shared_step_stops_only_when_none_of_its_requests_has_time():
    gone, waiting = Request(), Request()
    gone.deadline = -math.inf
    require_time_for_any([gone, waiting], "Embedding")
    with pytest.raises(Refusal) as caught:
        require_time_for_any([gone], "Embedding")
    assert caught.value.kind == "time-limit"


@pytest.mark.parametrize(("family", "limit"), [("bert", 20), ("roberta", 18)])
def test_a_tokenizer_with_no_limit_gets_the_most_that_the_model_runs(family, limit):
    config = transformers.AutoConfig.for_model(family, max_position_embeddings=20, **SMALL)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    tokenizer = transformers.BertTokenizer()

    fit_tokenizer(tokenizer, model)

    assert tokenizer.model_max_length == limit
    model(torch.full((1, limit), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, limit + 1), 5))


@dataclass(kw_only=True)
class CutsByDefault(Request):
    truncate: bool = True


@pytest.mark.parametrize(
    ("sent", "variable", "is_cut"), [(None, "", False), (True, "", True), (None, "1", True), (False, "1", False)]
)
def test_a_text_is_cut_only_if_the_caller_or_the_variable_asks(monkeypatch, sent, variable, is_cut):
    monkeypatch.setenv("TRUNCATE", variable)
    (request,), _ = Parser(CutsByDefault, Settings()).parse({"truncate": sent})
    require_fit(request, "the text", 8, 8, truncate=request.truncate)
    if is_cut:
        require_fit(request, "the text", 9, 8, truncate=request.truncate)
    else:
        with pytest.raises(Refusal, match=r"9 tokens.*truncate.*TRUNCATE"):
            require_fit(request, "the text", 9, 8, truncate=request.truncate)
    assert not request.warnings
