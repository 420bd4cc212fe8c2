"""How often a loop's state is kept, and where."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from elastic.runtime.errors import TrainingError

# Each flag has a variable, such as ELASTIC_CHECKPOINT_DIR, which also works with no launcher.
FLAGS = [
    ("--checkpoint-dir", "DIR", "a folder or URL that all nodes share, to save to and resume from"),
    ("--checkpoint-every", "N|TIME", "steps, or a time such as 90s, 10m or 2h (default 10m)"),
    ("--checkpoint-keep", "N", "how many checkpoints to keep (default 3)"),
    (
        "--snapshot-every",
        "N",
        "steps between snapshots (default: as often as 3%% of the time allows)",
    ),
    ("--snapshot-replicas", "N", "how many nodes may be lost at once (default 1)"),
]
_UNITS = {"s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class Policy:
    directory: str | None
    # One of these two is 0.
    checkpoint_steps: int
    checkpoint_seconds: float
    keep: int
    # 0 leaves it to the measured cost.
    snapshot_steps: int
    replicas: int


def read_policy(environ: Mapping[str, str], flags: Mapping[str, str | None]) -> Policy:
    """`flags` are named as argparse names them."""

    def given(name: str, default: str) -> tuple[str, str]:
        if (text := flags.get(name)) is not None:
            return "--" + name.replace("_", "-"), text
        variable = f"ELASTIC_{name.upper()}"
        return variable, environ.get(variable) or default

    def number(name: str, default: str, least: int, otherwise: str = "") -> int:
        source, text = given(name, default)
        if not re.fullmatch(r"[0-9]{1,15}", text) or int(text) < least:
            raise TrainingError(
                f"{source} must be a whole number, {least} or more{otherwise}, not {text!r}."
            )
        return int(text)

    directory = given("checkpoint_dir", "")[1].removeprefix("file://")
    if flags.get("checkpoint_dir") is not None and not directory:
        raise TrainingError("--checkpoint-dir is empty. Name a folder, or leave the flag out.")
    if directory and "://" not in directory:
        directory = os.path.abspath(os.path.expanduser(directory))
    time = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smh])", given("checkpoint_every", "10m")[1])
    seconds = float(time[1]) * _UNITS[time[2]] if time else 0.0
    steps = 0 if seconds else number("checkpoint_every", "", 1, ", or a time such as 10m")
    every = number("snapshot_every", "", 1) if given("snapshot_every", "")[1] else 0
    keep, replicas = number("checkpoint_keep", "3", 1), number("snapshot_replicas", "1", 0)
    for name in () if directory else ("checkpoint_every", "checkpoint_keep"):
        if flags.get(name) is not None:
            raise TrainingError(
                f"{given(name, '')[0]} needs --checkpoint-dir, a folder to save to."
            )
    return Policy(directory or None, steps, seconds, keep, every, replicas)
