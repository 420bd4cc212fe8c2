"""Makes Lightning's `fit(ckpt_path="last")` find its checkpoint after a restart.

Lightning looks only in this start's folder, which is a new one if it has a version or a time in its
name. So each fit keeps a note of where it has saved, for when Lightning finds nothing.
"""

import ast
import contextlib
import functools
import hashlib
import inspect
import itertools
import json
import linecache
import logging
import os
import re
import sys
from pathlib import Path, PurePath
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import values
from elastic.checkpoint.storage.filesystem import storage_path
from elastic.errors import TrainingError
from elastic.runtime.script_code import parse, script_frames

log = logging.getLogger(__name__)

# In the logger's `save_dir`, above each folder with a time in its name, in --checkpoint-dir, and in
# the launcher's temporary folder.
_NOTES = ".elastic-lightning"
# Among the launcher's notes, once it has seen the fit that the job has got to.
_UP_TO_DATE = "up-to-date"
_LONGEST_NOTE = 1 << 16
# Lightning may not have finished writing the newest one.
_NOTED_CHECKPOINTS = 2
# The fewest digits that a time has, as in 13-05-59.
_TIME_DIGITS = 6
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ALL_REPLACED = (
    'every node of this job has been replaced, and fit(ckpt_path="last") finds no trace of what '
    "they had saved, so it would start again at step 0. Give the ModelCheckpoint a dirpath that "
    "is the same in every start, on a disk that all nodes share. To go on from a checkpoint that "
    "you have, launch again with its path as ckpt_path."
)

# Of this process's earlier fits.
_used_names: set[str] = set()
# Where their notes have outlasted a restart, as those of the next would have.
_lasting_places: set[str] = set()


class _Note(NamedTuple):
    """What one call of `fit` has saved."""

    launch: str
    generation: int
    # Whether a restart can tell this call from others of the same line.
    is_distinct: bool
    # The `dirpath` of each checkpoint callback, made absolute, and as the callback has it.
    folders: list[str | None]
    dirpaths: list[str]
    # The newest first.
    checkpoints: list[str]
    step: int = 0
    is_finished: bool = False
    # A digest of the script's text and arguments.
    program: str = ""


class _Job(NamedTuple):
    """What the launcher knows of the job. A job's id may be reused."""

    launch: str
    # The same in all launches with one --checkpoint-dir, or with one record in a daemon or etcd.
    run: str
    directory: str | None = None
    # Whether this node was in the launch's first generation.
    is_first_node: bool = True


class ResumableFit:
    """One call of `fit` on one rank."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._job = _ask_for_job()
        self._launch = self._job.launch
        call, self._is_distinct = _describe_call()
        self._name = hashlib.sha256(repr([self._job.run, call]).encode()).hexdigest()[:16]
        self._is_first_use = self._name not in _used_names
        _used_names.add(self._name)
        self._note: _Note | None = None
        # Where notes are kept, each with whether this rank writes there.
        self._places: dict[str, bool] = {}

    def choose_checkpoint(self, found: Any) -> Any:
        """Returns what to load, given what Lightning has found. All ranks call it."""
        # As for the `validate` of a callback, inside the fit.
        if self._note:
            return found
        self._places = self._find_places()
        report = found is not None, self._read_notes(), self._has_seen_earlier_fits()
        found_on, notes_on, has_seen_on = zip(*_gather(report, self._trainer), strict=True)
        notes = list(itertools.chain.from_iterable(notes_on))
        earlier = max(notes, key=self._recency, default=None)
        if not all(found_on) and earlier and self._is_first_use:
            found = self._resume_from(earlier) or found
        if not (any(found_on) or earlier or any(has_seen_on)):
            raise TrainingError(_ALL_REPLACED)
        is_new = not (any(found_on) or earlier)
        if is_new or (earlier and not earlier.is_finished):
            _mark_up_to_date()
        if found is None and _generation() > 1:
            self._say("no checkpoint of this fit is known, so it starts at step 0")
        callbacks = self._trainer.checkpoint_callbacks
        self._keep(
            _Note(
                self._launch,
                _generation(),
                is_distinct=self._is_distinct and self._is_first_use,
                folders=[_folder_of(callback) for callback in callbacks],
                dirpaths=[str(getattr(callback, "dirpath", "")) for callback in callbacks],
                checkpoints=[_absolute(found)] if found else [],
                program=_digest_of_program(),
            )
        )
        return found

    def note_checkpoint(self, path: str) -> None:
        """Notes a checkpoint that has been saved, unless it is outside the callbacks' folders."""
        note = self._note
        path = _absolute(path)
        if note and any(folder and path.startswith(f"{folder}/") for folder in note.folders):
            _mark_up_to_date()
            checkpoints = [path, *note.checkpoints][:_NOTED_CHECKPOINTS]
            self._keep(note._replace(checkpoints=checkpoints, step=self._trainer.global_step))

    def finish(self) -> None:
        """Notes that `fit` has returned."""
        if self._note:
            self._keep(self._note._replace(is_finished=True))

    # Resuming

    def _has_seen_earlier_fits(self) -> bool:
        """Returns whether this node would have a note if the job had been through this fit."""
        folder = _launchers_folder()
        is_up_to_date = bool(folder) and Path(folder, _NOTES, _UP_TO_DATE).exists()
        has_place = not _lasting_places.isdisjoint(self._places)
        return self._job.is_first_node or is_up_to_date or has_place

    def _recency(self, note: _Note) -> tuple[bool, int, int, bool]:
        return note.launch == self._launch, note.generation, note.step, note.is_finished

    def _resume_from(self, note: _Note) -> str | None:
        """Returns the note's checkpoint and goes back to its folders, or None to start anew."""
        trainer = self._trainer
        has_own = [path for path in note.checkpoints if storage_path(path).exists()]
        is_alike = self._has_same_folders(note) and self._is_same_run(note)
        reports = _gather((has_own, is_alike), trainer)
        readable = [path for path in has_own if all(path in own for own, _ in reports)]
        is_same_fit = note.is_distinct and reports[0][1]
        if not (readable and is_same_fit):
            # The script may skip a finished fit, and a new launch may be a new run.
            if not note.checkpoints or note.is_finished or note.launch != self._launch:
                return None
            raise TrainingError(_describe_refusal(note.checkpoints[0], is_readable=bool(readable)))
        noted = zip(trainer.checkpoint_callbacks, note.folders, note.dirpaths, strict=False)
        for callback, folder, dirpath in noted:
            if folder and _folder_of(callback):
                if trainer.is_global_zero:
                    _link(callback.dirpath, to=folder)
                # Under any other name, even of the same folder, it forgets its best checkpoints.
                callback.dirpath = dirpath if _absolute(dirpath) == folder else folder
        self._say(f"resuming from {readable[0]}, which this fit had saved before the restart")
        return readable[0]

    def _is_same_run(self, note: _Note) -> bool:
        """A job whose nodes have all gone and come is launched anew, as is an edited one."""
        if note.launch == self._launch or self._job.directory:
            return True
        return not note.is_finished and note.program == _digest_of_program()

    def _has_same_folders(self, note: _Note) -> bool:
        """Returns on rank 0 whether the note's differ only by the logger's version, or by a time.

        Any other difference, such as a fold's number, is the script's choice of another fit.
        """
        trainer = self._trainer
        if not trainer.is_global_zero:
            return False
        version = trainer.loggers[0].version if trainer.loggers else None
        for callback, folder in zip(trainer.checkpoint_callbacks, note.folders, strict=False):
            names = (_folder_of(callback) or "").split("/")
            noted = (folder or "").split("/")
            for name, before in itertools.zip_longest(names, noted, fillvalue=""):
                is_same = name in (before, version, f"version_{version}")
                if not (is_same or _differs_by_time(name, before)):
                    return False
        return True

    def _say(self, text: str) -> None:
        if self._trainer.is_global_zero:
            print(f"[elastic] {text}", file=sys.stderr)

    # The notes. A place that fails must not stop a script that does not need them.

    def _find_places(self) -> dict[str, bool]:
        trainer = self._trainer
        root = (trainer.loggers and trainer.loggers[0].save_dir) or trainer.default_root_dir
        # These outlast the nodes.
        shared = [_absolute(root)]
        for folder in filter(None, [*shared, *map(_folder_of, trainer.checkpoint_callbacks)]):
            names = folder.split("/")
            shared += ("/".join(names[:at]) for at, name in enumerate(names) if _has_time(name))
        if self._job.directory:
            shared.append(f"{self._job.directory}/lightning")
        places = dict.fromkeys(filter(None, shared), trainer.is_global_zero)
        if folder := _launchers_folder():
            places[folder] = trainer.local_rank == 0
        return places

    def _read_notes(self) -> list[_Note]:
        notes = []
        for folder in self._places:
            try:
                file = storage_path(folder) / _NOTES / self._name
                notes.append(_Note(**json.loads(file.read(_LONGEST_NOTE))))
                if folder != _launchers_folder():
                    _lasting_places.add(folder)
            except (OSError, CheckpointError, ValueError, TypeError) as error:
                log.debug("no note of Lightning's checkpoints in %s: %s", folder, error)
        return notes

    def _keep(self, note: _Note) -> None:
        self._note = note
        for folder, writes in self._places.items():
            try:
                if writes:
                    file = storage_path(folder) / _NOTES / self._name
                    file.parent.make_folder()
                    file.replace_with(json.dumps(note._asdict()).encode())
            except (OSError, CheckpointError) as error:
                log.debug("cannot note Lightning's checkpoints in %s: %s", folder, error)


def _has_time(name: str) -> bool:
    return len(re.findall(r"\d", name)) >= _TIME_DIGITS


def _differs_by_time(name: str, before: str) -> bool:
    """Returns whether it has enough digits for a time, and only those differ."""
    return _has_time(name) and re.sub(r"\d+", "0", name) == re.sub(r"\d+", "0", before)


def _describe_refusal(checkpoint: str, *, is_readable: bool) -> str:
    start = f'fit(ckpt_path="last") had saved {checkpoint} before the restart, but'
    if not is_readable:
        return (
            f"{start} not every rank can read that now. Give the ModelCheckpoint a dirpath on a "
            "disk that all nodes share."
        )
    return (
        f"{start} this may be another fit: its folder has another name, or its line runs in a "
        "loop. Give each fit a ModelCheckpoint(save_last=True) with its own dirpath, the same in "
        "every start."
    )


def _gather(own: Any, trainer: Any) -> list[Any]:
    if trainer.world_size == 1 or not torch.distributed.is_initialized():
        return [own]
    each = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(each, own)
    return each


def _folder_of(callback: Any) -> str | None:
    folder = getattr(callback, "dirpath", None)
    return _absolute(folder) if folder else None


def _absolute(path: Any) -> str:
    """Returns a path as a `ModelCheckpoint` keeps its `dirpath`."""
    return str(path).rstrip("/") if "://" in str(path) else os.path.realpath(path)


def _link(folder: str, *, to: str) -> None:
    """Lets the script find the checkpoints under the name that this start has made up too."""
    if "://" in f"{folder}{to}" or _absolute(folder) == to:
        return
    link = Path(folder)
    try:
        link.parent.mkdir(parents=True, exist_ok=True)
        if link.is_dir():
            # Only if it is empty.
            link.rmdir()
        link.symlink_to(to)
    except OSError as error:
        log.debug("cannot link %s to %s: %s", folder, to, error)


def _generation() -> int:
    return int(os.environ.get("ELASTIC_GENERATION", 1))


def _launchers_folder() -> str:
    """Returns its temporary folder, which lasts as long as it does."""
    return os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))


def _mark_up_to_date() -> None:
    if folder := _launchers_folder():
        try:
            Path(folder, _NOTES).mkdir(exist_ok=True)
            Path(folder, _NOTES, _UP_TO_DATE).touch()
        except OSError as error:
            log.debug("cannot note how far this node has seen the job: %s", error)


@functools.cache
def _digest_of_program() -> str:
    files = [frame.f_code.co_filename for frame in script_frames()[:1]]
    program = sys.argv[1:], [linecache.getlines(file) for file in files]
    return hashlib.sha256(repr(program).encode()).hexdigest()[:16]


def _ask_for_job() -> _Job:
    try:
        # Late, since a script that uses nothing of ours may run on a protobuf that is too old.
        from elastic.net.rpc import AGENT_VARIABLE
        from elastic.snapshot.client.agent import AgentClient
        from elastic.snapshot.persist.run_files import keep_run_id

        with contextlib.closing(AgentClient.connect(os.environ[AGENT_VARIABLE])) as agent:
            identity = agent.run_identity()
    except Exception as error:
        log.debug("cannot ask the launcher for the run: %s", error)
        launch = _launchers_folder() or os.urandom(8).hex()
        return _Job(launch, launch)
    run = identity.record or identity.launch
    try:
        if identity.directory:
            run = keep_run_id(storage_path(identity.directory) / "lightning", identity.launch)
    except CheckpointError as error:
        log.debug("cannot keep the run's name: %s", error)
    return _Job(identity.launch, run, identity.directory, not identity.is_late_node)


def _describe_call() -> tuple[list[object], bool]:
    """Describes the running call of `fit`, alike in a restart that skips finished ones.

    Also returns whether no other call can have that description.
    """
    outermost = next(iter(script_frames()), None)
    description: list[object] = []
    is_distinct = True
    frame = inspect.currentframe()
    while frame:
        if not frame.f_globals.get("__name__", "").startswith("elastic."):
            # By its text, since an edit moves the lines.
            lines = linecache.getlines(frame.f_code.co_filename)[: frame.f_lineno]
            description += [(line, lines.count(line)) for line in lines[-1:]]
            passes = _loop_variables(frame)
            description += passes
            is_distinct = is_distinct and all(passes)
        frame = None if frame is outermost else frame.f_back
    return description, is_distinct


def _loop_variables(frame: FrameType) -> list[list[object]]:
    """Returns the plain values that tell the present pass of each loop that the frame is in."""
    passes = []
    for loop in ast.walk(parse(frame.f_code.co_filename)):
        if not isinstance(loop, _LOOPS):
            continue
        if frame.f_code.co_firstlineno <= loop.lineno <= frame.f_lineno <= (loop.end_lineno or 0):
            targets = ast.walk(loop.target) if isinstance(loop, ast.For) else ()
            found = [frame.f_locals.get(node.id) for node in targets if isinstance(node, ast.Name)]
            passes.append([value for value in found if _has_lasting_text(value)])
    return passes


def _has_lasting_text(value: object) -> bool:
    is_plain = values.is_plain(value) and not isinstance(value, set | None)
    return is_plain or isinstance(value, PurePath)
