"""Headlines of errors, from what a real interpreter prints."""

import subprocess
import sys

import pytest

from elastic.formatting import shorten
from elastic.launcher.workers.failure import traceback_in
from elastic.tracebacks import error_headline, hang_headline

CUDA = "CUDA error: an illegal memory access\nFor debugging pass CUDA_LAUNCH_BLOCKING=1\n"
QUOTED = """
import traceback
try: {}["key"]
except KeyError: inner = traceback.format_exc()
raise OSError(f"Caught in worker 0.\\nOriginal {inner}")
"""
ABORT = (
    "terminate called after throwing an instance of 'c10::Error'\n  what():  no device\nframe #0"
)
ERRORS = {
    "several lines": (
        f"raise RuntimeError({CUDA!r})",
        "RuntimeError: CUDA error: an illegal memory access",
    ),
    "a list follows": (
        r"raise RuntimeError('Errors in loading Net:\n\tMissing key: a\n\tMissing key: b')",
        "RuntimeError: Errors in loading Net: Missing key: a",
    ),
    "no message": ("assert False", "AssertionError"),
    "a chain": ("try: 1 / 0\nexcept Exception: raise OSError('b')", "OSError: b"),
    "a note": ("e = OSError('a'); e.add_note('note'); raise e", "OSError: a"),
    "a loader's": (QUOTED, "KeyError: 'key'"),
    "a group": (
        "raise ExceptionGroup('two', [OSError(), OSError()])",
        "ExceptionGroup: two (2 sub-exceptions)",
    ),
    "syntax": ("f(", "SyntaxError: '(' was never closed"),
    "a crash": ("import ctypes; ctypes.string_at(0)", "Fatal Python error: Segmentation fault"),
    "an abort": (
        f"import os, sys; print({ABORT!r}, file=sys.stderr); os.abort()",
        "c10::Error: no device",
    ),
    "usage": (
        "import argparse; argparse.ArgumentParser('train').error('no --lr')",
        "train: error: no --lr",
    ),
    "escapes": (r"raise OSError('\x1b[2J')", r"OSError: \x1b[2J"),
    "silence": ("raise SystemExit(3)", ""),
}


@pytest.mark.parametrize(("code", "expected"), ERRORS.values(), ids=ERRORS)
def test_the_headline_is_the_last_errors_type_and_message(code, expected):
    no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    command = [sys.executable, "-S", "-X", "faulthandler", "-c", f"{no_core}\n{code}"]
    ended = subprocess.run(command, capture_output=True, timeout=60)

    assert error_headline(traceback_in(ended.stderr, ended.returncode)) == expected


def test_a_traceback_may_have_lost_its_start():
    report = 'n f\n    f()\n  File "a.py", line 2, in f\n    g()\nOSError: first\nsecond'

    assert error_headline(report) == "OSError: first"


def test_a_hang_without_a_stack_has_a_headline_too():
    summary = "hung in step 3: stopped by a signal for 2 s"

    headline = hang_headline(summary, "Its stack could not be read.")

    assert headline == "Hang in step 3: stopped by a signal for 2 s"


def test_a_shortened_text_keeps_both_ends_and_whole_characters():
    short = shorten("start" + "模" * 100 + "end", 50)

    assert short.startswith("start模") and short.endswith("模end")
    assert len(short.encode()) <= 50
