"""What is taken from the last output of a real interpreter."""

import subprocess
import sys

import pytest

from elastic.launcher.workers.failure import looks_secondary, traceback_in

HANDLED_EARLIER = "import traceback\ntry: 1 / 0\nexcept Exception: traceback.print_exc()\n"


def stderr_of(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, timeout=60).stderr


@pytest.mark.parametrize(
    "source",
    [
        "raise KeyError(1)",
        "try: {}[1]\nexcept KeyError as e: raise ValueError from e",
        "try: {}[1]\nexcept KeyError:\n  try: [][1]\n  finally: raise ValueError",
        "try: {}[1]\nexcept KeyError as e: raise ExceptionGroup('all', [e])",
    ],
)
@pytest.mark.parametrize("prefix", [b"", b"[rank3]: "])
def test_a_traceback_is_whole_and_without_earlier_ones(source, prefix):
    printed = stderr_of(HANDLED_EARLIER + source)
    tail = b"".join(prefix + line for line in printed.splitlines(keepends=True))

    expected = printed.decode().partition("division by zero\n")[2]
    assert traceback_in(tail, 1) == expected.rstrip()


def test_a_cause_that_was_never_raised_is_kept():
    printed = stderr_of("raise ValueError from KeyError(1)")

    assert traceback_in(b"step 1\n" + printed, 1) == printed.decode().rstrip()


def test_paddles_abort_for_a_peer_that_has_gone_is_no_first_cause():
    printed = (
        b"terminate called after throwing an instance of 'gloo::TimeoutException'\n"
        b"  what():  [pair.cc:584] TIMEOUT self_rank = 0 pair_rank = 1 peer_str = [127.0.0.1]:1\n"
    )

    assert looks_secondary(traceback_in(printed, -6))
