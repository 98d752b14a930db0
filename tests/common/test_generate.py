import time
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.generate import Job, Row, batches, fit_context, generate
from common.request import GenerationRequest
from support.tiny import PROMPTS, TOKENIZER, jobs, llama, reference_ids, t5


@pytest.mark.parametrize("build", [llama, t5])
@pytest.mark.parametrize(("penalty", "ngram"), [(1.0, 0), (1.8, 0), (1.0, 2), (1.0, 1)])
def test_a_greedy_batch_equals_transformers_on_each_item_alone(build, penalty, ngram):
    model, batch = build(), jobs(repetition_penalty=penalty)
    for job in batch:
        job.no_repeat_ngram_size = ngram
    expected = [reference_ids(model, ids, repetition_penalty=penalty, no_repeat_ngram_size=ngram) for ids in PROMPTS]
    assert [each.ids for each in generate(model, TOKENIZER, batch)] == expected


def test_each_item_keeps_its_own_seed_and_length():
    model = llama()

    def mixed():
        return [
            Job(GenerationRequest(max_new_tokens=3 + 4 * n, temperature=n, seed=n), ids)
            for n, ids in enumerate(PROMPTS)
        ]

    assert generate(model, TOKENIZER, mixed()) == [generate(model, TOKENIZER, [job])[0] for job in mixed()]


def test_unseeded_requests_differ_even_after_a_seeded_one():
    model, seen = llama(), set()
    for _ in range(3):
        generate(model, TOKENIZER, jobs(PROMPTS[:1], temperature=5, seed=0))
        seen.add(tuple(generate(model, TOKENIZER, jobs(PROMPTS * 2, temperature=5))[0].ids))
    assert len(seen) > 1


def test_the_checkpoints_generation_config_does_not_override_the_request():
    model = llama()
    expected = reference_ids(model, PROMPTS[0])
    model.generation_config.update(do_sample=True, temperature=9.0, num_beams=3, repetition_penalty=5.0)
    assert generate(model, TOKENIZER, jobs(PROMPTS[:1]))[0].ids == expected


def test_finish_reasons():
    model, (long, stopped, late) = llama(), jobs(PROMPTS[:1] * 3, max_new_tokens=4)
    stopped.stop = lambda ids: len(ids) == 2
    late.constrain = lambda ids, scores: setattr(late.request, "deadline", time.monotonic() - 1)
    done = generate(model, TOKENIZER, [long, stopped, late])
    assert [(each.finish_reason, len(each.ids)) for each in done] == [("length", 4), ("stop", 2), ("time_limit", 1)]
    assert "REQUEST_TIME_LIMIT" in late.request.warnings[0]
    assert done[0].report()["usage"] == {"prompt_tokens": 6, "completion_tokens": 4}


@pytest.mark.parametrize(
    ("top_p", "min_p", "shares"),
    [(1, 0, [0.5, 0.3, 0.15, 0.05]), (0.7, 0, [0.625, 0.375, 0, 0]), (1, 0.2, [0.526, 0.316, 0.158, 0])],
)
def test_sampling_follows_the_filtered_distribution(top_p, min_p, shares):
    row = Row(Job(GenerationRequest(temperature=1, top_p=top_p, seed=0, max_new_tokens=9999), [0], min_p), [], [0])
    counts = Counter(row.advance(torch.tensor([0.5, 0.3, 0.15, 0.05]).log()) for _ in range(3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(shares, abs=0.03)


@given(st.lists(st.integers(1, 300)))
def test_batches_hold_every_item_once_within_the_bound(lengths):
    groups = list(batches(lengths, 200))
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    assert all(len(group) == 1 or len(group) * max(lengths[index] for index in group) <= 200 for group in groups)


def test_a_reply_is_shortened_to_the_context_and_a_full_prompt_refused():
    request = GenerationRequest(max_new_tokens=50)
    fit_context(request, 90, 100)
    assert request.max_new_tokens == 10 and "Cut max_new_tokens to 10" in request.warnings[0]
    with pytest.raises(ValueError, match="100 tokens, but the model's context is 100"):
        fit_context(request, 100, 100)
