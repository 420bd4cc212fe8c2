"""What is kept of a child's output, and what is made of it."""

import os
import sys
import threading

import pytest

from elastic.concurrency.exits import KEPT_BYTES, OutputTail, run_probe
from elastic.launcher.errors import UsageError
from elastic.launcher.platform.paddle_devices import PaddleDevices
from tests.support.cluster import DEADLINE

NO_CORE = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"


def ending_of(source):
    return run_probe([sys.executable, "-X", "faulthandler", "-c", source], DEADLINE).ending


def test_a_child_that_floods_is_not_held_up_and_only_its_end_is_kept():
    ending = ending_of("import sys; sys.stderr.write('noise\\n' * 5_000_000); 1 / 0")

    assert len(ending.output) <= KEPT_BYTES
    assert ending.summary() == (
        "exited with code 1 (ZeroDivisionError: division by zero, at <string>:1)"
    )
    assert len(ending.report().splitlines()) < 40


def test_an_abort_is_told_by_its_reason_and_its_place():
    ending = ending_of(f"{NO_CORE}import os; os.write(2, b'no driver\\n'); os.abort()")

    assert ending.summary() == "was killed by SIGABRT (no driver, at <string>:2)"
    assert ending.report().startswith("was killed by SIGABRT\n  no driver\n  Fatal Python error")
    assert "Extension modules" not in ending.report()


def test_the_pipe_and_its_thread_go_with_the_last_writer():
    threads = set(threading.enumerate())
    files = os.listdir("/proc/self/fd")

    with OutputTail() as output:
        (reader,) = set(threading.enumerate()) - threads
        os.write(output.sink, b"last words")
    reader.join(DEADLINE)

    assert output.text() == "last words"
    assert set(os.listdir("/proc/self/fd")) <= set(files)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise OSError('no driver')", r"exited with code 1 \(OSError: no driver, at .*paddle.py"),
        (f"{NO_CORE}import os; os.abort()", r"was killed by SIGABRT \(at .*paddle.py:2"),
    ],
    ids=["exception", "signal"],
)
def test_paddles_probe_shows_its_own_error(tmp_path, source, words):
    (tmp_path / "libnpu.so").touch()
    (tmp_path / "paddle.py").write_text(source)
    environ = {"CUSTOM_DEVICE_ROOT": str(tmp_path), "PYTHONPATH": str(tmp_path)}

    with pytest.raises(UsageError, match=words):
        PaddleDevices(None, sys.executable, environ).count()
