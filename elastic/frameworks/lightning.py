"""Makes Lightning's `fit(ckpt_path="last")` find its checkpoint after a restart.

Without a `dirpath`, checkpoints go in the logger's folder, and each start gets a new one. So the
first notes that folder in a file named after the run, and later ones take it as their `dirpath`.
"""

import ast
import contextlib
import functools
import hashlib
import importlib
import inspect
import linecache
import os
import weakref
from types import FrameType
from typing import Any

from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors, storage_path
from elastic.errors import TrainingError
from elastic.net.rpc import AGENT_VARIABLE
from elastic.runtime.script_code import parse, script_frames
from elastic.snapshot.client.agent import AgentClient
from elastic.snapshot.persist import run_files

# In the logger's `save_dir`.
_NOTES = ".elastic-lightning"
_LONGEST_PATH = 4096

# For each `ModelCheckpoint` whose folder Lightning is about to choose, where to note it.
_pending_notes: "weakref.WeakKeyDictionary[Any, StoragePath]" = weakref.WeakKeyDictionary()
# Those whose folder it has already chosen, as for a `validate` before the `fit`.
_with_chosen_folders: "weakref.WeakSet[Any]" = weakref.WeakSet()
_used_notes: set[str] = set()


@functools.cache
def patch(package: str) -> None:
    """Wraps two methods of `lightning.pytorch` or `pytorch_lightning`."""
    lightning = importlib.import_module(package)
    fit = lightning.Trainer.fit
    setup = lightning.callbacks.ModelCheckpoint.setup

    @functools.wraps(fit)
    def fit_in_noted_folders(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(fit).bind(trainer, *args, **kwargs).arguments
        if given.get("ckpt_path") == "last" and not trainer.fast_dev_run:
            _check_saves_last(trainer, lightning.callbacks)
            _restore_folders(trainer, lightning.callbacks)
        return fit(trainer, *args, **kwargs)

    @functools.wraps(setup)
    def setup_and_note_folder(callback: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        note = _pending_notes.pop(callback, None)
        if callback.dirpath is None and not note:
            _with_chosen_folders.add(callback)
        setup(callback, trainer, *args, **kwargs)
        # All ranks have looked for the note by now, since a barrier comes before `setup`.
        if note and trainer.is_global_zero:
            with explain_os_errors("note the checkpoints' folder in", note):
                note.parent.make_folder()
                note.replace_with(os.fsencode(callback.dirpath))

    lightning.Trainer.fit = fit_in_noted_folders
    lightning.callbacks.ModelCheckpoint.setup = setup_and_note_folder


def _check_saves_last(trainer: Any, kinds: Any) -> None:
    for callback in trainer.checkpoint_callbacks:
        if not isinstance(callback, kinds.ModelCheckpoint):
            # As an `OnExceptionCheckpoint`, whose file counts as a last one too.
            return
        is_named_last = (callback.filename or "").startswith(callback.CHECKPOINT_NAME_LAST)
        if callback.save_last or is_named_last:
            return
    raise TrainingError(
        'fit(ckpt_path="last") would start at step 0 after a restart, since none of the '
        "Trainer's callbacks saves a last checkpoint. Give the Trainer "
        "callbacks=[ModelCheckpoint(save_last=True)]."
    )


def _restore_folders(trainer: Any, kinds: Any) -> None:
    """Gives each callback with no `dirpath` the folder that this call had before the restart."""
    if not trainer.loggers:
        return
    root = storage_path(os.fspath(trainer.loggers[0].save_dir or trainer.default_root_dir))
    for number, callback in enumerate(trainer.checkpoint_callbacks):
        if not isinstance(callback, kinds.ModelCheckpoint):
            continue
        if callback.dirpath is not None and callback not in _with_chosen_folders:
            continue
        _with_chosen_folders.discard(callback)
        identity = repr([_run_name(), list(map(_describe_call, script_frames())), number])
        note = root / _NOTES / hashlib.sha256(identity.encode()).hexdigest()[:16]
        if str(note) in _used_notes:
            raise TrainingError(
                'this line has already called fit(ckpt_path="last") with another ModelCheckpoint '
                "that has no dirpath, and a restart could not tell their checkpoints apart. Give "
                "each its own dirpath."
            )
        _used_notes.add(str(note))
        with explain_os_errors("read the checkpoints' folder from", note):
            if note.exists():
                callback.dirpath = os.fsdecode(note.read(_LONGEST_PATH))
            else:
                _pending_notes[callback] = note


@functools.cache
def _run_name() -> str:
    """Names this launch, or the first one with its --checkpoint-dir. A job's id may be reused."""
    try:
        with contextlib.closing(AgentClient.connect(os.environ[AGENT_VARIABLE])) as agent:
            identity = agent.run_identity()
    except (KeyError, OSError) as error:
        raise TrainingError(
            'fit(ckpt_path="last") would start at step 0 after a restart, since this worker cannot '
            "ask its launcher which run it belongs to. Give the ModelCheckpoint a dirpath."
        ) from error
    if not identity.directory:
        return identity.launch
    return run_files.keep_run_id(storage_path(identity.directory) / "lightning", identity.launch)


def _describe_call(frame: FrameType) -> list[object]:
    """Tells one call of `fit` from another, even if a restarted script skips finished ones."""
    file = frame.f_code.co_filename
    # By its text, since an edit moves the lines.
    lines = linecache.getlines(file)[: frame.f_lineno]
    description: list[object] = [(line, lines.count(line)) for line in lines[-1:]]
    for loop in ast.walk(parse(file)):
        if isinstance(loop, ast.For) and loop.lineno <= frame.f_lineno <= (loop.end_lineno or 0):
            names = [node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)]
            values = map(frame.f_locals.get, names)
            description += [value for value in values if isinstance(value, int | float | str)]
    return description
