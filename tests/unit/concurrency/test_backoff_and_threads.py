import itertools
import subprocess
import sys
import threading

import pytest

from elastic.concurrency.backoff import Backoff, wait_until
from elastic.concurrency.threads import SerialExecutor, in_thread


def test_delays_grow_to_the_longest_and_start_again_after_a_reset():
    backoff = Backoff(1, 5, growth=2)

    assert [backoff.next_delay() for _ in range(5)] == [1, 2, 4, 5, 5]
    backoff.reset()
    assert backoff.next_delay() == 1


def test_many_pollers_wait_longer_than_the_longest_delay():
    assert Backoff(0.001, 0.05, pollers=10_000).next_delay() == 0.5


def test_jitter_takes_at_most_half_off():
    backoff = Backoff(1, 1, jitter=True)

    delays = {backoff.next_delay() for _ in range(50)}

    assert len(delays) > 1
    assert all(0.5 <= delay <= 1 for delay in delays)


def test_a_wait_ends_with_its_condition_or_its_deadline():
    calls = itertools.count()

    assert wait_until(lambda: next(calls) == 3, timeout=60)
    assert next(calls) == 4
    assert not wait_until(lambda: False, timeout=0.01)


def test_serial_jobs_run_in_order_and_go_on_after_one_fails():
    executor = SerialExecutor("test")
    gate = threading.Event()
    order = []

    executor.submit(lambda: gate.wait(60) and order.append("first"))
    failed = executor.submit(lambda: 1 / 0)
    last = executor.submit(lambda: order.append("last"))
    assert not executor.idle
    gate.set()

    last.result(60)
    assert order == ["first", "last"]
    with pytest.raises(ZeroDivisionError):
        failed.result()


def test_work_that_never_ends_does_not_hold_up_the_exit():
    assert in_thread(divmod, 7, 2).result(60) == (3, 1)
    program = (
        "import signal; from elastic.concurrency.threads import SerialExecutor, in_thread;"
        "in_thread(signal.pause); SerialExecutor('stuck').submit(signal.pause)"
    )

    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
