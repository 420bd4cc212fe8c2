"""How often a loop's state is kept, and where."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from elastic.errors import TrainingError
from elastic.paths import PathError, expand_home
from elastic.snapshot import skips
from elastic.snapshot.persist.rescue_folders import default_roots

# Each flag has a variable, such as ELASTIC_CHECKPOINT_DIR, which also works with no launcher.
FLAGS = [
    ("--checkpoint-dir", "DIR", "a folder or URL that all nodes share, to save to and resume from"),
    ("--checkpoint-every", "N|TIME", "steps, or a time such as 90s, 10m or 2h (default 10m)"),
    ("--checkpoint-keep", "N", "how many checkpoints to keep (default 3)"),
    ("--checkpoint-milestones", "N", "also save every N steps, and never prune those"),
    ("--rescue-dir", "DIR", "where an unfinished job with no folder leaves its state, or off"),
    ("--resume-from", "STEP|PATH", "go back to that checkpoint, once"),
    ("--skip-batches", "A:B[,...]", "leave out the global batches from A up to, but not, B"),
    ("--non-finite", "stop|keep", "what to do with a state that has NaN or inf (default stop)"),
    (
        "--snapshot-every",
        "N",
        "steps between snapshots (default: as often as 3%% of the time allows)",
    ),
    ("--snapshot-replicas", "N", "how many nodes may be lost at once (default 1)"),
]
_UNITS = {"s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class RecoveryConfig:
    directory: str | None
    # One of these two is 0.
    checkpoint_steps: int
    checkpoint_seconds: float
    keep: int
    # 0 leaves it to the measured cost.
    snapshot_steps: int
    replicas: int
    # 0 for none.
    milestones: int = 0
    # A step, a name in the folder or a whole path, and perhaps `@` and a number.
    resume_from: str | None = None
    skip_batches: str = ""
    keeps_non_finite: bool = False

    @property
    def skips(self) -> skips.Skips:
        return skips.parse(self.skip_batches) if self.skip_batches else ()


def read_policy(environ: Mapping[str, str], flags: Mapping[str, str | None]) -> RecoveryConfig:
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

    directory = _read_location(*given("checkpoint_dir", ""))
    if flags.get("checkpoint_dir") is not None and not directory:
        raise TrainingError("--checkpoint-dir is empty. Name a folder, or leave the flag out.")
    time = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smh])", given("checkpoint_every", "10m")[1])
    seconds = float(time[1]) * _UNITS[time[2]] if time else 0.0
    steps = 0 if seconds else number("checkpoint_every", "", 1, ", or a time such as 10m")
    every = number("snapshot_every", "", 1) if given("snapshot_every", "")[1] else 0
    keep = number("checkpoint_keep", "3", 1)
    replicas = number("snapshot_replicas", "1", 0)
    has_milestones = given("checkpoint_milestones", "")[1]
    milestones = number("checkpoint_milestones", "", 1) if has_milestones else 0
    for name in (
        () if directory else ("checkpoint_every", "checkpoint_keep", "checkpoint_milestones")
    ):
        if flags.get(name) is not None:
            raise TrainingError(
                f"{given(name, '')[0]} needs --checkpoint-dir, a folder to save to."
            )
    return RecoveryConfig(
        *(directory or None, steps, seconds, keep, every, replicas, milestones),
        _read_origin(*given("resume_from", ""), has_folder=bool(directory)),
        _read_skips(*given("skip_batches", "")),
        _read_non_finite(*given("non_finite", "stop")),
    )


def read_rescue_roots(flag: str | None, environ: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the folders under which a rescue checkpoint may go, the best first."""
    source = "ELASTIC_RESCUE_DIR" if flag is None else "--rescue-dir"
    text = environ.get(source) or None if flag is None else flag
    if text is None:
        return default_roots(environ)
    if text == "off":
        return ()
    path = _read_location(source, text)
    if not path or "://" in path:
        raise TrainingError(
            f"{source} must be a folder or off, not {text!r}. For a URL, use --checkpoint-dir."
        )
    return (path,)


def _read_location(source: str, text: str) -> str:
    """Returns a URL as it is, and a path as an absolute one."""
    path = text.removeprefix("file://")
    if not path or "://" in path:
        return path
    try:
        return os.path.abspath(expand_home(path))
    except PathError as error:
        raise TrainingError(f"{source} {error}") from None


def _read_origin(source: str, text: str, has_folder: bool) -> str | None:
    if not text:
        return None
    name = r"(loop-[0-9]+-)?(epoch-[0-9]+-)?step-[0-9]+-gen-[0-9]+"
    if not re.fullmatch(rf"([0-9]{{1,15}}|{name})(@[0-9]+)?", text):
        return _read_location(source, text)
    if not has_folder:
        raise TrainingError(f"{source} {text} needs --checkpoint-dir. Or give a checkpoint's path.")
    return text


def _read_skips(source: str, text: str) -> str:
    try:
        return text and skips.shown(skips.parse(text))
    except ValueError:
        raise TrainingError(
            f"{source} must be ranges such as 100:110 or 100:110,500:520, each from its first "
            f"batch to the one after its last, not {text!r}."
        ) from None


def _read_non_finite(source: str, text: str) -> bool:
    if text not in ("stop", "keep"):
        raise TrainingError(f"{source} must be stop or keep, not {text!r}.")
    return text == "keep"
