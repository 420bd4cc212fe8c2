"""How often a loop's state is kept, and where."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from elastic import options
from elastic.errors import TrainingError
from elastic.options import Option, OptionError
from elastic.snapshot import skips
from elastic.snapshot.persist.rescue_folders import default_roots

_MOST_STEPS = 10**15 - 1
_STEP_OR_NAME = re.compile(
    r"([0-9]{1,15}|(loop-[0-9]+-)?(epoch-[0-9]+-)?step-[0-9]+-gen-[0-9]+)(@[0-9]+)?"
)


@dataclass(frozen=True)
class RecoveryConfig:
    """The settings of `job.steps`. A new field also goes into `agent.proto`."""

    # The --checkpoint-dir.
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


def read_recovery_config(
    environ: Mapping[str, str], flags: Mapping[str, str | None]
) -> RecoveryConfig:
    """Reads the settings from `flags`, named as argparse names them, or from their variables."""
    try:
        values = options.read_options(_RECOVERY_OPTIONS, flags, environ)
    except OptionError as error:
        raise TrainingError(str(error)) from None
    if not values["checkpoint_dir"]:
        _check_needs_no_directory(flags, values["resume_from"])
    checkpoint_steps, checkpoint_seconds = values["checkpoint_every"]
    return RecoveryConfig(
        directory=values["checkpoint_dir"] or None,
        checkpoint_steps=checkpoint_steps,
        checkpoint_seconds=checkpoint_seconds,
        keep=values["checkpoint_keep"],
        snapshot_steps=values["snapshot_every"] or 0,
        replicas=values["snapshot_replicas"],
        milestones=values["checkpoint_milestones"] or 0,
        resume_from=values["resume_from"] or None,
        skip_batches=values["skip_batches"] or "",
        keeps_non_finite=values["non_finite"] == "keep",
    )


def read_rescue_roots(flag: str | None, environ: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the folders under which a rescue checkpoint may go, the best first."""
    try:
        roots: tuple[str, ...] | None = _RESCUE_DIR.read({"rescue_dir": flag}, environ)
    except OptionError as error:
        raise TrainingError(str(error)) from None
    return default_roots(environ) if roots is None else roots


def _check_needs_no_directory(flags: Mapping[str, str | None], resume_from: str | None) -> None:
    if flags.get("checkpoint_dir") is not None:
        raise TrainingError("--checkpoint-dir is empty. Name a folder, or leave the flag out.")
    for flag in ("--checkpoint-every", "--checkpoint-keep", "--checkpoint-milestones"):
        if flags.get(options.attribute_name(flag)) is not None:
            raise TrainingError(f"{flag} needs --checkpoint-dir, a folder to save to.")
    if resume_from and _STEP_OR_NAME.fullmatch(resume_from):
        raise TrainingError(
            f"{_RESUME_FROM.source(flags)} {resume_from} needs --checkpoint-dir. "
            "Or give a checkpoint's path."
        )


def _parse_location(name: str, text: str) -> str:
    """Returns a URL as it is, and a path as an absolute one."""
    path = text.removeprefix("file://")
    if not path or "://" in path:
        return path
    return os.path.abspath(options.path(name, path))


def _parse_interval(name: str, text: str) -> tuple[int, float]:
    """Returns steps and seconds, of which one is 0. Only a number with a unit is a time."""
    try:
        if not text.strip().endswith(("s", "m", "h")):
            return _parse_count(name, text), 0.0
        seconds = options.duration(name, text)
    except OptionError:
        seconds = 0.0
    if not seconds:
        raise OptionError(
            f"{name} must be a whole number, 1 or more, or a time such as 10m, not {text!r}."
        )
    return 0, seconds


def _parse_rescue_roots(name: str, text: str) -> tuple[str, ...]:
    if text == "off":
        return ()
    path = _parse_location(name, text)
    if not path or "://" in path:
        raise OptionError(
            f"{name} must be a folder or off, not {text!r}. For a URL, use --checkpoint-dir."
        )
    return (path,)


def _parse_resume_from(name: str, text: str) -> str:
    return text if _STEP_OR_NAME.fullmatch(text) else _parse_location(name, text)


def _parse_skips(name: str, text: str) -> str:
    try:
        return text and skips.to_text(skips.parse(text))
    except ValueError:
        raise OptionError(
            f"{name} must be ranges such as 100:110 or 100:110,500:520, each from its first "
            f"batch to the one after its last, not {text!r}."
        ) from None


def _parse_optional_count(name: str, text: str) -> int:
    return _parse_count(name, text) if text else 0


_parse_count = partial(options.whole_number, least=1, most=_MOST_STEPS)

# The rows of the launcher's table of flags. Their variables also work with no launcher.
# fmt: off
_RESUME_FROM = Option(
    "--resume-from", "STEP|PATH", "go back to that checkpoint, once",
    _parse_resume_from, variable="ELASTIC_RESUME_FROM")
_RESCUE_DIR = Option(
    "--rescue-dir", "DIR", "where an unfinished job with no folder leaves its state, or off",
    _parse_rescue_roots, default_help="./elastic-rescue", variable="ELASTIC_RESCUE_DIR")
_RECOVERY_OPTIONS = (
    Option("--checkpoint-dir", "DIR",
           "a folder or URL that all nodes share, to save to and resume from",
           _parse_location, variable="ELASTIC_CHECKPOINT_DIR"),
    Option("--checkpoint-every", "N|TIME", "steps between checkpoints, or a time such as 90s or 2h",
           _parse_interval, default="10m", variable="ELASTIC_CHECKPOINT_EVERY"),
    Option("--checkpoint-keep", "N", "how many checkpoints to keep",
           _parse_count, default="3", variable="ELASTIC_CHECKPOINT_KEEP"),
    Option("--checkpoint-milestones", "N", "also save every N steps, and never prune those",
           _parse_optional_count, variable="ELASTIC_CHECKPOINT_MILESTONES"),
    _RESUME_FROM,
    Option("--skip-batches", "A:B[,...]", "leave out the global batches from A up to, but not, B",
           _parse_skips, variable="ELASTIC_SKIP_BATCHES"),
    Option("--non-finite", "stop|keep", "what to do with a state that has NaN or inf",
           options.one_of("stop", "keep"), default="stop", variable="ELASTIC_NON_FINITE"),
    Option("--snapshot-every", "N", "steps between snapshots in memory",
           _parse_optional_count, default_help="as often as 3% of the time allows",
           variable="ELASTIC_SNAPSHOT_EVERY"),
    Option("--snapshot-replicas", "N", "how many machines may be lost at once",
           options.whole_number, default="1", variable="ELASTIC_SNAPSHOT_REPLICAS"),
)
# fmt: on
OPTIONS = (*_RECOVERY_OPTIONS, _RESCUE_DIR)
