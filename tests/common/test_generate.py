import time
from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from common.engines.sampler import Sampler
from common.engines.token_rules import TokenRules
from common.errors import Fault, Refusal
from common.generate import Job, fit_context, generate
from common.generation.sampling import pick
from common.request import GenerationRequest
from support import downloaded
from support.generation_configs import HONOURED, IGNORED, honoured_case
from support.tiny import PROMPTS, TOKENIZER, jobs, llama, reference_ids, t5

pytestmark = pytest.mark.slow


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


@pytest.mark.parametrize("build", [llama, t5])
@pytest.mark.parametrize("config", IGNORED, ids=str)
def test_what_is_not_honoured_changes_nothing_and_stays_on_the_model(build, config):
    model, prompts = build(), [[5, 9, 3, 5, 9, 3, 5, 9]]
    expected = generate(model, TOKENIZER, jobs(prompts))
    vars(model.generation_config).update(config)
    assert generate(model, TOKENIZER, jobs(prompts)) == expected
    assert config.items() <= vars(model.generation_config).items()


@pytest.mark.parametrize("build", [llama, t5])
@pytest.mark.parametrize("key", HONOURED)
def test_what_is_honoured_acts_as_in_transformers(build, key):
    model = build()
    expected = honoured_case(model, key)
    assert [each.ids for each in generate(model, TOKENIZER, jobs())] == expected


def test_whisper_keeps_its_language_task_and_suppressed_tokens():
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(downloaded("openai/whisper-tiny"))
    processor = transformers.AutoProcessor.from_pretrained(downloaded("openai/whisper-tiny"))
    sound = torch.sin(torch.arange(16_000) / 9).numpy()
    features = processor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    model.generation_config.update(language="de", task="transcribe")
    expected = model.generate(features, max_new_tokens=6)[0].tolist()
    model.generation_config.update(stop_strings=["x"], return_timestamps=True)
    (done,) = generate(model, processor.tokenizer, jobs([[]], max_new_tokens=6), input_features=features)
    assert done.ids == expected


def test_the_deadline_holds_while_a_prompt_is_read():
    model, (job,), reached = llama(), jobs(PROMPTS[:1]), []
    generate(model, TOKENIZER, jobs(PROMPTS[:1]))  # A model's first job also probes it.
    first, second = model.model.layers
    first.register_forward_hook(lambda *_: setattr(job.request, "deadline", 0))
    second.register_forward_hook(lambda *_: reached.append(True))
    (done,) = generate(model, TOKENIZER, [job])
    assert (done.finish_reason, done.ids, reached) == ("time_limit", [], [])
    assert generate(model, TOKENIZER, jobs(PROMPTS[:1]))[0].ids == reference_ids(model, PROMPTS[0])


def sampled(job, scores, count=1):
    sampler = Sampler(job, [], TokenRules())
    return [sampler.sample(scores.clone(), job.prompt_ids, []) for _ in range(count)]


@pytest.mark.parametrize("scale", [1, 1e34, torch.inf])
@pytest.mark.parametrize(
    ("fields", "min_p"),
    [
        ({"temperature": 100, "top_p": 1e-46}, 0),
        ({"temperature": 1, "top_p": 5e-324, "seed": 2**64 - 1}, 0),
        ({"temperature": 1e-5, "repetition_penalty": 0.01, "seed": -(2**63)}, 0),
        ({"temperature": 5e-324}, 0),
        ({"temperature": 1}, 1),
    ],
)
def test_extreme_sampling_values_give_the_likeliest_token(fields, min_p, scale):
    job = Job(GenerationRequest(**fields), [1], min_p)
    assert sampled(job, torch.tensor([-1.0, 2.0, -3.0]) * scale) == [1]


@pytest.mark.parametrize("temperature", [0, 1])
def test_it_is_an_error_when_every_token_is_ruled_out(temperature):
    (job,) = jobs([list(range(64))], temperature=temperature)
    job.no_repeat_ngram_size = 1
    with pytest.raises(Refusal) as raised:
        generate(llama(), TOKENIZER, [job])
    assert raised.value.kind == "no-token"


def test_a_token_without_a_score_is_neither_penalised_nor_banned():
    job = Job(GenerationRequest(repetition_penalty=2), [7], no_repeat_ngram_size=1)
    assert sampled(job, torch.tensor([0.0, 1.0])) == [1]


@pytest.mark.parametrize("temperature", [0, 1])
def test_scores_that_are_not_numbers_are_a_fault(temperature):
    with pytest.raises(Fault) as raised:
        sampled(Job(GenerationRequest(temperature=temperature), [0]), torch.tensor([1.0, torch.nan]))
    assert raised.value.kind == "nan-scores"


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
    job = Job(GenerationRequest(temperature=1, top_p=top_p, seed=0), [0], min_p)
    counts = Counter(sampled(job, torch.tensor([0.5, 0.3, 0.15, 0.05]).log(), 3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(shares, abs=0.03)


@given(st.integers(0, 2**32), st.sampled_from([0.01, 0.5, 0.9, 0.99]), st.sampled_from([0.1, 2, 8]))
def test_top_p_draws_the_token_that_it_would_after_transformers_filter(seed, top_p, spread):
    scores = torch.randn(2000, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) * spread
    filtered = transformers.TopPLogitsWarper(top_p)(None, scores[None])[0]
    ours, theirs = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(seed)
    drawn = [pick(scores, GenerationRequest(temperature=1, top_p=top_p), ours) for _ in range(20)]
    assert drawn == [int(torch.multinomial(filtered.softmax(-1), 1, generator=theirs)) for _ in range(20)]


def test_a_reply_is_shortened_to_the_context_and_a_full_prompt_refused():
    request = GenerationRequest(max_new_tokens=50)
    fit_context(request, 90, 100)
    assert request.max_new_tokens == 10 and "Cut max_new_tokens to 10" in request.warnings[0]
    with pytest.raises(ValueError, match="100 tokens, but the model's context is 100"):
        fit_context(request, 100, 100)


@pytest.mark.parametrize(("top_k", "top_p", "kept"), [(2, 1, {0, 1}), (9, 1, {0, 1, 2, 3}), (2, 0.6, {0})])
def test_top_k_comes_before_top_p_as_in_transformers(top_k, top_p, kept):
    job = Job(GenerationRequest(temperature=1, top_p=top_p, seed=0), [0], top_k=top_k)
    assert set(sampled(job, torch.tensor([0.5, 0.3, 0.15, 0.05]).log(), 300)) == kept
