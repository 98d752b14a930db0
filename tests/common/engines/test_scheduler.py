import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

from common.engines.eager.engine import TorchEngine
from support.engines import decoder, scheduler_of, watch
from support.tiny import PROMPTS, jobs, reference_ids

MODEL = decoder(eos_token_id=None)
MODEL.generation_config.suppress_tokens = [1]  # Every job then runs to its length.


def expected(prompts=PROMPTS, **options):
    return [reference_ids(MODEL, ids, **options) for ids in prompts]


@pytest.fixture
def engine():
    return TorchEngine(MODEL)


def test_a_job_joins_a_running_one_and_leaves_before_it(engine):
    engine.appends_exactly = False  # Drafts would save steps.
    scheduler, steps = scheduler_of(engine, MODEL), watch(engine)
    (long,), (short,), joined = jobs(PROMPTS[:1], max_new_tokens=8), jobs(PROMPTS[1:2], max_new_tokens=3), []
    long.stop = lambda ids: len(ids) == 3 and joined.append(scheduler.submit(short))
    assert scheduler.generate([long])[0].ids == expected(PROMPTS[:1], max_new_tokens=8)[0]
    assert joined[0].result().ids == expected(PROMPTS[1:2], max_new_tokens=3)[0]
    assert steps.sizes == [1, 1, 2, 2, 1, 1, 1]


def test_tokens_come_before_the_job_ends(engine):
    (job,), read = jobs(PROMPTS[:1]), threading.Event()
    job.stop = lambda ids: len(ids) == 2 and not read.wait(60)
    tokens = iter(scheduler_of(engine, MODEL).submit(job))
    first = next(tokens)
    read.set()
    assert [each.token for each in [first, *tokens]] == expected()[0]


def test_a_reader_that_never_reads_holds_up_nobody(engine):
    scheduler, (unread, *others) = scheduler_of(engine, MODEL), jobs()
    writing = scheduler.submit(unread)
    assert [each.ids for each in scheduler.generate(others)] == expected()[1:]
    assert [each.token for each in writing] == expected()[0]


def test_a_cancelled_job_costs_no_further_step(engine):
    scheduler, steps, (job,), submitted = (
        scheduler_of(engine, MODEL),
        watch(engine),
        jobs(PROMPTS[:1]),
        threading.Event(),
    )
    job.stop = lambda ids: len(ids) == 3 and submitted.wait(60) and writing.cancel()
    writing = scheduler.submit(job)
    submitted.set()
    with pytest.raises(CancelledError):
        writing.result()
    assert (steps.sizes, scheduler.meter.running) == ([1, 1], 0)


@pytest.mark.parametrize(("budget", "most"), [(1, 1), (35, 1), (36, 2), (71, 3), (72, 4)])
def test_a_job_that_does_not_fit_the_budget_waits(engine, budget, most):
    steps, prompts = watch(engine), PROMPTS[:1] * 4  # Each takes 6 + 12 tokens.
    done = scheduler_of(engine, MODEL, budget).generate(jobs(prompts))
    assert ([each.ids for each in done], max(steps.sizes)) == (expected(prompts), most)


def test_many_threads_submit_and_one_runs_the_model(engine):
    scheduler, threads = scheduler_of(engine, MODEL), set()
    with (
        MODEL.register_forward_hook(lambda *_: threads.add(threading.current_thread())),
        ThreadPoolExecutor(16) as pool,
    ):
        done = list(pool.map(lambda job: scheduler.generate([job])[0].ids, jobs(PROMPTS * 8)))
    assert (done, len(threads)) == (expected() * 8, 1)
    assert scheduler.meter.written_tokens == {"none": 32 * 12}
    assert scheduler.meter.prompt_tokens == {"none": 8 * sum(map(len, PROMPTS))}


def fail(*_):
    raise ZeroDivisionError


def poison_the_steps(engine, job):
    step = engine.step

    def poisoned(tokens):
        scores = step(tokens)  # The caches have moved on, as when a late layer fails.
        if any(prompt.ids == job.prompt_ids for prompt in tokens) and len(calls) > 3:
            fail()
        calls.append(tokens)
        return scores

    calls, engine.step = [], poisoned


@pytest.mark.parametrize("where", ["media", "constrain", "stop", "step"])
def test_a_failing_job_fails_alone(engine, where):
    scheduler, (bad, *good) = scheduler_of(engine, MODEL), jobs()
    if where == "step":
        poison_the_steps(engine, bad)
    else:
        setattr(bad, where, fail)
    failed = []
    good[0].stop = lambda ids: len(ids) == 1 and failed.append(scheduler.submit(bad))
    assert [each.ids for each in scheduler.generate(good)] == expected()[1:]
    with pytest.raises(ZeroDivisionError):
        list(failed[0])
    assert scheduler.meter.failure is None


def test_an_engine_that_cannot_release_fails_every_job_and_says_so(engine):
    scheduler, engine.release = scheduler_of(engine, MODEL), fail
    with pytest.raises(ZeroDivisionError):
        scheduler.generate(jobs())
    assert "ZeroDivisionError" in scheduler.meter.failure
