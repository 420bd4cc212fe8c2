"""The flags that steer recovery."""

import pytest

from elastic import TrainingError
from elastic.snapshot.config import read_recovery_config


@pytest.mark.parametrize(
    ("flag", "text", "message"),
    [
        *(("skip_batches", text, "ranges such as") for text in ("5", "9:3", "1:2,", "-1:4", "٣:٤")),
        ("resume_from", "100", "needs --checkpoint-dir"),
        ("checkpoint_milestones", "0", "whole number"),
        ("checkpoint_milestones", "5", "needs --checkpoint-dir"),
        ("non_finite", "ignore", "stop or keep"),
    ],
)
def test_a_bad_flag_is_named(flag, text, message):
    with pytest.raises(TrainingError, match=f"--{flag.replace('_', '-')} .*{message}"):
        read_recovery_config({}, {flag: text})
