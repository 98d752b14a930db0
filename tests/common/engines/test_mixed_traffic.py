"""The scheduler's chunks, turns, preemption and drafts, on an engine whose scores follow from all that it was given."""

import random
import threading
import zlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from common.engines.drafts import Drafter
from common.engines.scheduler import Scheduler
from common.engines.token_rules import TokenRules
from common.errors import Refusal
from common.generate import Job
from common.request import GenerationRequest

VOCABULARY, END = 32, 1


def by_checksum(ids):
    """A token that is lost, repeated or not rewound changes every later score."""
    return 3 * torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(zlib.crc32(bytes(ids))))


def mostly_copying(ids):
    scores = by_checksum(ids)
    if len(ids) > 20 and zlib.crc32(bytes(ids)) % 10:
        scores[ids[-20]] += 30
    return scores


class Whole:
    """The four methods."""

    def __init__(self, model=by_checksum):
        self.model, self.caches, self.calls, self.most_held = model, {}, [], 0

    def has_room(self):
        return True

    def admit(self, prompt):
        self.caches[prompt] = list(prompt.ids)
        self.calls.append(("admit", len(prompt.ids)))
        return self.model(prompt.ids)

    def step(self, tokens):
        for prompt, token in tokens.items():
            self.caches[prompt].append(token)
        self.calls.append(("step", len(tokens)))
        if len(self.caches) > 1:
            self.most_held = max(self.most_held, sum(map(len, self.caches.values())))
        return {prompt: self.model(self.caches[prompt]) for prompt in tokens}

    def release(self, prompt):
        del self.caches[prompt]

    def sizes(self, kind):
        return [size for name, size in self.calls if name == kind]


class Appending(Whole):
    chunk_tokens = 64

    def __init__(self, model=by_checksum, exact=True):
        super().__init__(model)
        self.appends_exactly = exact

    def open(self, prompt):
        self.caches[prompt] = []
        self.calls.append(("open", len(prompt.ids)))
        return 0

    def append(self, prompt, ids, scored):
        cache = self.caches[prompt]
        cache += ids
        self.calls.append(("append", len(ids)))
        rows = [self.model(cache[:end]) for end in range(len(cache) - scored + 1, len(cache) + 1)]
        return torch.stack(rows) if rows else torch.empty(0, VOCABULARY)

    def rewind(self, prompt, count):
        del self.caches[prompt][-count:]

    def footprint(self, lengths):
        return sum(lengths)


def ids_of(count, seed=0):
    return random.Random(seed).choices(range(2, VOCABULARY), k=count)


def job(length, most=8, seed=0, temperature=0, **options):
    request = GenerationRequest(max_new_tokens=most, temperature=temperature, seed=seed)
    return Job(request, ids_of(length, seed), **{"ignore_eos": True} | options)


def scheduler_of(engine, budget=4096, drafts=False):
    return Scheduler(engine, {END}, TokenRules(), budget, drafts)


def alone(one, model=by_checksum):
    return scheduler_of(Whole(model)).drain([one])[0].ids


def joining(scheduler, running, newcomers, after=2):
    """Submit each newcomer as a request of its own, once `running` has written `after` tokens."""
    joined = []
    running.stop = lambda ids: len(ids) == after and joined.extend(map(scheduler.submit, newcomers))
    return joined


@settings(max_examples=40)
@given(
    shapes=st.lists(st.tuples(st.integers(1, 200), st.integers(1, 120), st.sampled_from([0, 1])), max_size=5),
    budget=st.integers(1, 700),
    exact=st.booleans(),
    drafts=st.booleans(),
)
def test_every_reply_equals_the_one_it_gets_alone(shapes, budget, exact, drafts):
    def jobs():
        return [job(length, most, seed, heat) for seed, (length, most, heat) in enumerate(shapes)]

    engine = Appending(mostly_copying, exact)
    done = scheduler_of(engine, budget, drafts).drain(jobs())
    assert [each.ids for each in done] == [alone(each, mostly_copying) for each in jobs()]
    assert not engine.caches


def test_a_stream_takes_a_step_between_any_two_chunks():
    engine, stream = Appending(), job(4, most=20)
    scheduler = scheduler_of(engine)
    joined = joining(scheduler, stream, [job(321)])
    scheduler.generate([stream])
    joined[0].result()
    start = engine.calls.index(("open", 321)) + 1
    assert engine.calls[start : start + 10] == [("append", 64), ("step", 1)] * 4 + [("append", 65), ("step", 2)]


def test_a_short_prompt_is_answered_while_a_long_one_is_read():
    engine, stream = Appending(), job(4)
    scheduler = scheduler_of(engine)
    joined = joining(scheduler, stream, [job(640), job(10, seed=1)])
    scheduler.generate([stream])
    joined[0].result()
    assert engine.sizes("append").index(10) <= 2


@pytest.mark.parametrize(("scope", "chunks_first"), [("tenant", 3), (None, 0)])
def test_a_prefix_that_is_being_read_is_left_to_the_prefix_cache(scope, chunks_first):
    engine, stream, first, second = Appending(), job(4), job(640), job(200)  # The second is the first's opening.
    first.request.cache_scope = second.request.cache_scope = scope
    scheduler = scheduler_of(engine)
    joined = joining(scheduler, stream, [first, second])
    scheduler.generate([stream])
    joined[0].result()
    assert engine.calls[: engine.calls.index(("open", 200))].count(("append", 64)) == chunks_first


def test_a_high_limit_reserves_nothing():
    engine, jobs = Appending(), [job(4, most=7000, seed=seed, stop=lambda ids: len(ids) == 5) for seed in range(16)]
    scheduler_of(engine, budget=2000).drain(jobs)
    assert max(engine.sizes("step")) == 16


@pytest.mark.parametrize("exact", [True, False])
def test_the_newest_job_waits_when_memory_runs_out_and_goes_on_with_the_same_text(exact):
    engine = Appending(exact=exact)
    scheduler = scheduler_of(engine, budget=300)
    done = scheduler.drain([job(10, 200, temperature=1), job(11, 200, temperature=1)])
    assert [each.ids for each in done] == [alone(job(length, 200, temperature=1)) for length in (10, 11)]
    assert engine.sizes("open") == [10, 11, 11]
    assert 290 < engine.most_held <= 300
    assert (scheduler.meter.prompt_tokens.total(), scheduler.meter.written_tokens.total()) == (21, 400)
    assert scheduler.meter.preemptions > 0
    assert (max(engine.sizes("append")) > 11) == exact  # Otherwise its output is replayed by steps.


@pytest.mark.parametrize("kind", [Whole, Appending])
@pytest.mark.parametrize("budget", [1, 150, 4096])
def test_a_batch_does_not_starve_a_neighbour(kind, budget):
    scheduler, finished = scheduler_of(kind(), budget), []
    batch = [job(4, 30, seed, stop=lambda ids: len(ids) == 30 and finished.append("batch")) for seed in range(40)]
    joined = joining(scheduler, batch[0], [job(4, 3, stop=lambda ids: len(ids) == 3 and finished.append("neighbour"))])
    done = scheduler.generate(batch)
    joined[0].result()
    assert finished.index("neighbour") <= 1
    assert [each.ids for each in done] == [alone(job(4, 30, seed)) for seed in range(40)]


def test_one_request_runs_at_most_32_sequences():
    engine = Appending()
    scheduler_of(engine).drain([job(2, seed=seed) for seed in range(50)])
    assert max(engine.sizes("step")) == 32


def test_a_large_batch_reads_no_further_prompt_while_a_neighbour_decodes():
    engine, batch = Appending(), [job(40, 30, seed) for seed in range(60)]
    scheduler = scheduler_of(engine)
    joining(scheduler, batch[0], [job(5, 4, stop=lambda ids: engine.calls.append(("wrote", len(ids))))], after=10)
    scheduler.generate(batch)
    meanwhile = engine.calls[engine.calls.index(("wrote", 1)) : engine.calls.index(("wrote", 4))]
    assert {name for name, _ in meanwhile} == {"wrote", "step"}


@pytest.mark.parametrize("temperature", [0, 1])
def test_drafts_write_the_same_text_in_far_fewer_passes(temperature):
    engine = Appending(mostly_copying)
    (done,) = scheduler_of(engine, drafts=None).drain([job(40, 200, temperature=temperature)])
    assert done.ids == alone(job(40, 200, temperature=temperature), mostly_copying)
    assert len(engine.calls) < 200 / 2


def test_drafts_are_off_by_default_where_they_could_change_the_text():
    engine = Appending(mostly_copying, exact=False)
    scheduler_of(engine, drafts=None).drain([job(40, 50)])
    assert engine.sizes("append") == [40]


def test_drafts_step_aside_where_guesses_fail():
    history = ids_of(2000)
    drafter, drafted = Drafter(history, len(history)), []
    for token in ids_of(300, seed=1):
        drafted.append(len(drafter.draft(1)))
        history.append(token)
    assert sum(drafted[:50]) > 0
    assert sum(drafted[100:]) < 10


def test_what_a_grammar_forces_takes_one_pass():
    class Spelling:
        text = ids_of(10, seed=5)

        def __call__(self, ids, scores):
            scores[self.text[len(ids)]] = torch.inf

        def forced(self, ids):
            return self.text[len(ids) :]

    engine = Appending()
    (done,) = scheduler_of(engine, drafts=None).drain([job(3, 10, format=Spelling())])
    assert (done.ids, engine.calls[1:]) == (Spelling.text, [("append", 3), ("append", 9)])


@pytest.mark.parametrize("most", [0, 2])
def test_a_prompt_is_scored_a_chunk_at_a_time(most):
    engine, ids = Appending(), ids_of(300)
    engine.chunk_tokens = 2048
    (done,) = scheduler_of(engine).drain([job(300, most, prompt_logprobs=1)])
    expected = [float(by_checksum(ids[:end]).log_softmax(-1)[ids[end]]) for end in range(1, 300)]
    assert [choice.logprob for choice in done.prompt_choices] == pytest.approx(expected)
    assert (len(done.ids), engine.sizes("append")) == (most, [128, 128, 44])


def test_an_engine_that_reads_prompts_whole_refuses_to_score_one():
    with pytest.raises(Refusal, match="log-probabilities"):
        scheduler_of(Whole()).drain([job(3, prompt_logprobs=0)])


def test_running_out_of_gpu_memory_is_retried_alone_and_then_refused():
    engine, stream, tries = Appending(), job(4), []
    append, scheduler = engine.append, scheduler_of(engine)

    def short_of_memory(prompt, ids, scored):
        if len(ids) == 50:
            tries.append(len(engine.caches))
            raise torch.OutOfMemoryError
        return append(prompt, ids, scored)

    engine.append = short_of_memory
    joined = joining(scheduler, stream, [job(50)])
    assert scheduler.generate([stream])[0].ids == alone(job(4))
    with pytest.raises(Refusal, match="out of memory for this sequence of 50 tokens"):
        joined[0].result()
    assert tries == [2, 1]


def test_a_job_that_is_cancelled_between_chunks_is_read_no_further():
    engine, submitted = Appending(), threading.Event()
    scheduler, stream = scheduler_of(engine), job(4)
    stream.stop = lambda ids: submitted.wait(60) and len(ids) == 4 and long.cancel()
    writing = scheduler.submit(stream)
    long = scheduler.submit(job(6400))
    submitted.set()
    writing.result()
    assert engine.sizes("append").count(64) <= 4
    assert not engine.caches


def constant(*best):
    """Scores that fall by one from each of these tokens to the next."""
    scores = torch.full([VOCABULARY], -20.0)
    scores[list(best)] = -torch.arange(len(best), dtype=torch.float)
    return lambda _: scores.clone()


@pytest.mark.parametrize(
    ("best", "options", "expected"),
    [
        ((5, 6, 7), {"presence_penalty": 1.5}, [5, 6, 5, 5, 5]),
        ((5, 6, 7), {"frequency_penalty": 0.8}, [5, 5, 6, 5, 6]),
        ((5, 6, 7), {"logit_bias": {5: -100, 7: 1.5}}, [7] * 5),
        ((END, 6), {"ignore_eos": False}, []),
        ((END, 6), {"ignore_eos": False, "min_tokens": 3}, [6] * 3),
        ((END, 6), {}, [END] * 5),
    ],
)
def test_penalties_biases_and_ends(best, options, expected):
    one = job(30, 5, **options)
    one.prompt_ids += best  # OpenAI's penalties pass over the prompt.
    assert alone(one, constant(*best)) == expected
