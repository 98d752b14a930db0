"""The text limit and the batches of the pipeline and embeddings starters."""

import math
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers

from common.env import Settings
from common.errors import Refusal
from common.hosting.parser import Parser
from common.one_pass import Turns, fit_tokenizer, in_batches, require_fit, require_time_for_any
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


def items_of(*lengths, kind=None):
    request = Request()
    return [SimpleNamespace(kind=kind, length=length, request=request) for length in lengths]


def lengths_of(items):
    return [item.length for item in items]


def answer_all(calls, most_tokens, before_pass=lambda batch: None):
    """Each call on a thread, in line in this order while the first pass runs. Gives the futures and the passes."""
    passes, first_began, all_in_line = [], threading.Event(), threading.Event()

    def run(batch):
        first_began.set()
        all_in_line.wait()
        passes.append(lengths_of(batch))
        before_pass(batch)
        return passes[-1]

    turns, futures = Turns(run, most_tokens), []
    with ThreadPoolExecutor(len(calls)) as pool:
        for items in calls:
            futures.append(pool.submit(turns.answer, items))
            while len(turns._line) < len(futures) or not first_began.is_set():
                time.sleep(0.001)
        all_in_line.set()
    return futures, passes


def test_a_lone_caller_runs_its_own_passes_within_the_tokens_and_the_items():
    passes = []

    def run(batch):
        passes.append((threading.current_thread(), lengths_of(batch)))
        return lengths_of(batch)

    lengths = [40, 200, 1, 30, 1, 1, 1, 35]
    turns = Turns(run, 100, most_items=3)
    assert turns.answer(items_of(*lengths)) == lengths
    assert turns.answer([]) == []
    assert passes == [(threading.current_thread(), batch) for batch in ([1, 1, 1], [1], [30, 35], [40], [200])]


def test_small_calls_share_the_next_pass_after_a_large_calls_first():
    calls = [items_of(100, 101, 102), items_of(2), items_of(4, kind="other"), items_of(3)]
    futures, passes = answer_all(calls, 128)
    assert passes == [[100], [2, 3], [4], [101], [102]]
    assert [future.result() for future in futures] == [[100, 101, 102], [2], [4], [3]]


def test_an_item_that_fails_a_shared_pass_fails_only_its_caller():
    def fail_on_three(batch):
        if 3 in lengths_of(batch):
            raise RuntimeError("three")

    (first, bad, good), _ = answer_all([items_of(100), items_of(3), items_of(2)], 128, fail_on_three)
    assert (first.result(), str(bad.exception()), good.result()) == ([100], "three", [2])


@pytest.mark.parametrize("who", [0, 1])
def test_a_caller_that_leaves_costs_no_more_passes_and_the_others_go_on(who):
    calls = [items_of(100, 101, 102), items_of(103, 104)]

    def leave(batch):
        calls[who][0].request.deadline = -math.inf

    futures, passes = answer_all(calls, 128, leave)
    assert futures[who].exception().kind == "time-limit"
    assert futures[1 - who].result() == lengths_of(calls[1 - who])
    assert passes == [[[100], [103], [104]], [[100], [101], [102]]][who]


def test_many_threads_each_get_their_own_results_from_one_pass_at_a_time():
    chance, model = random.Random(0), threading.Lock()
    calls = [items_of(*chance.choices(range(1, 90), k=chance.randint(1, 9)), kind=index % 2) for index in range(300)]
    passes = []

    def run(batch):
        is_alone = model.acquire(blocking=False)
        time.sleep(0.0001)
        passes.append((is_alone, len({item.kind for item in batch}), len(batch) * max(lengths_of(batch)) <= 200))
        model.release()
        return [id(item) for item in batch]

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(Turns(run, 200).answer, calls))
    assert results == [[id(item) for item in items] for items in calls]
    assert set(passes) == {(True, 1, True)}


def test_threads_that_have_run_the_model_keep_none_of_torchs_helpers():
    def run(batch):
        torch.set_num_threads(3)
        return [torch.ones(10**6).exp()]

    def take_a_turn():
        everyone.wait()
        turns.answer(items_of(1))
        everyone.wait()

    usual, turns, everyone = torch.get_num_threads(), Turns(run, 1), threading.Barrier(9)
    run([])
    before = psutil.Process().num_threads()
    with ThreadPoolExecutor(8) as pool:
        for _ in range(8):
            pool.submit(take_a_turn)
        everyone.wait()
        everyone.wait()
        added = psutil.Process().num_threads() - before
    torch.set_num_threads(usual)
    assert added < 8 * 2  # Each would keep two helpers.
