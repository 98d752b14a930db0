"""The figures that end a run, `--repeat`, and the memory that a long table takes."""

import functools
import gc
import itertools
import re
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest

from handlerkit.call import batch as timing
from support import write_files
from support.serving import PLAIN

FIGURES = re.compile(r"[\d,.]+ requests a second\. Latency: median [\d,.]+ ms, p95 [\d,.]+ ms, p99 [\d,.]+ ms\.")


@pytest.fixture
def clock(monkeypatch):
    """It moves by `step` whenever it is read, and otherwise only if a test adds to `now`."""
    clock = SimpleNamespace(now=0.0, step=0.0)

    def read():
        clock.now += clock.step
        return clock.now

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=read))
    return clock


def test_a_call_ends_with_its_rate_and_percentiles(tool, echo, requests, clock):
    def take(milliseconds):
        clock.now += milliseconds / 1000

    echo.before = take

    result = tool("call", echo.url, requests(*range(100, 0, -1)), "--concurrency", 1)

    assert result.log.endswith("19.8 requests a second. Latency: median 50.0 ms, p95 95.0 ms, p99 99.0 ms.\n")


def test_refusals_do_not_flatter_the_latency(tool, echo, requests, clock):
    def take(inputs):
        clock.now += 0 if inputs == "bad" else 2

    echo.before = take

    assert "median 2,000 ms" in tool("call", echo.url, requests("bad", "bad", "a"), "--concurrency", 1).log
    assert "Latency" not in tool("call", echo.url, requests("bad")).log


def test_repeat_sends_everything_again_and_names_no_cost_for_a_url(tool, echo, requests):
    result = tool("call", echo.url, requests("a", "b"), "--repeat", 3)

    assert sorted(echo.asked) == list("aaabbb")
    assert result.replies == [{"echo": text} for text in "ababab"]
    assert FIGURES.fullmatch(result.log.splitlines()[-1])


def test_run_repeats_too(tool, requests, tmp_path):
    write_files(tmp_path / "handlers/plain", PLAIN)

    result = tool("run", "plain", requests("a"), "--repeat", 3)

    assert len(result.replies) == 3
    assert FIGURES.fullmatch(result.log.splitlines()[-1])


def test_a_load_test_of_an_endpoint_gives_the_cost_and_leaves_out_its_waking(tool, cloud, deployed, requests, clock):
    arguments = ["call", "plain", requests("a"), "--repeat", 5, "--concurrency", 1]
    cloud.computes["intel-spr-x1"]["pricePerHour"] = 3.6
    clock.step = 1  # Ten readings, so five requests take nine seconds.
    deployed.sleep()

    result = tool(*arguments)

    assert len(deployed.seen("^POST")) == 6
    assert result.log.endswith("At this rate 1,000 requests cost $1.80, on 1 x $3.6 an hour.\n")

    cloud.fail("GET /v2/compute", 500)
    result = tool(*arguments)
    assert result.code == 0
    assert FIGURES.fullmatch(result.log.splitlines()[-1])


@pytest.mark.parametrize("option", ["--repeat", "--batch-size"])
@pytest.mark.parametrize("value", ["0", "1.5"])
def test_a_count_must_be_a_whole_number_above_zero(tool, capsys, option, value):
    with pytest.raises(SystemExit):
        tool("call", "plain", option, value)

    assert "not a whole number of 1 or more" in capsys.readouterr().err


@pytest.mark.slow
def test_memory_does_not_grow_with_the_table(tool, echo, request):
    request.addfinalizer(functools.partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(700)  # Python's default, which the tool runs with and conftest.py raises.

    def reply(inputs):
        echo.requests.clear()  # The server's memory is traced too.
        return inputs

    def peak(rows):
        with Path("in.csv").open("w") as file:
            file.writelines(itertools.chain(["id,text\n"], (f"{row},{row:0500}\n" for row in range(rows))))
        options = ["--keep", "id", "--out", f"{rows}.jsonl", "--batch-size", 20, "--concurrency", 1]
        tracemalloc.start()
        try:
            codes = [tool("call", echo.url, "in.csv", *options).code for _ in ("sent", "resumed")]
            assert codes == [0, 0]
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    echo.reply = reply
    peak(20)  # Whatever is imported on first use.

    assert peak(3000) - peak(200) < 300_000  # The rows alone would be 1,400,000 bytes more.
