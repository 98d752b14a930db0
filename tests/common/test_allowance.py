import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from common.allowance import Allowance
from common.errors import Refusal
from support.media import time_runs_out


def must_not_wait():
    raise AssertionError("It waited.")


def test_shares_that_fit_do_not_wait_and_come_back_after_a_failure():
    allowance = Allowance(10)
    with pytest.raises(KeyError), allowance.take(4, must_not_wait), allowance.take(6, must_not_wait):
        raise KeyError
    with allowance.take(99, must_not_wait), allowance.take(0, must_not_wait):
        pass


def test_a_wait_ends_at_the_deadline_and_leaves_the_queue():
    allowance = Allowance(10)
    with allowance.take(6, must_not_wait):
        with pytest.raises(Refusal) as caught, allowance.take(5, time_runs_out(after=1)):
            pass
        with allowance.take(4, must_not_wait):
            assert caught.value.kind == "busy"


def test_small_shares_cannot_keep_a_large_one_waiting():
    allowance, order = Allowance(10), []

    def take(share, waits):
        with allowance.take(share, waits.set):
            order.append(share)

    with ThreadPoolExecutor(2) as threads, allowance.take(1, must_not_wait):
        for share in (10, 1):
            waits = threading.Event()
            threads.submit(take, share, waits)
            assert waits.wait(30)
    assert order == [10, 1]
