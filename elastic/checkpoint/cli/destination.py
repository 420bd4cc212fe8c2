"""Puts `elastic-ckpt`'s output in place whole, and never over something by accident."""

import contextlib
import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterator

from elastic import mounts
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.formats.paddle import pdparams
from elastic.checkpoint.formats.source import is_foreign_checkpoint
from elastic.checkpoint.storage import index
from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors

log = logging.getLogger(__name__)

_COPY_BYTES = 4 << 20
# Of the target's name in its staging folder's, which must not get too long for the filesystem.
_MAX_NAME_LENGTH = 100
# The files of a folder that make up a checkpoint, in any of the formats.
_WEIGHTS = re.compile(
    r"index\.json|rank-.*\.safetensors|\.metadata|.*\.distcp|optimizer\.pdopt|scheduler\.pdparams"
    r"|(model|model_state|optimizer|master_weights|(adapter|peft|pytorch)_model)(-\d+-of-\d+)?"
    r"\.(safetensors|bin|pdparams)(\.index\.json)?"
)


def check(source: StoragePath, target: StoragePath, force: bool) -> None:
    """Refuses a target that would harm the source, or that exists and may not be replaced."""
    for output in (target, *_partners(target)):
        with explain_os_errors("read", output):
            _check_apart(source, output)
            _check_replaceable(output, force)


def _check_apart(source: StoragePath, target: StoragePath) -> None:
    target_prefix = _real_prefix(target)
    source_prefix = _real_prefix(source)
    if source_prefix.startswith(target_prefix):
        what = "the source" if source_prefix == target_prefix else "a folder that holds the source"
        raise CheckpointError(f"{target} is {what}. Name another destination.")
    if not target.exists():
        return
    if any(_real_prefix(file).startswith(target_prefix) for file in _files_read_with(source)):
        raise CheckpointError(f"{target} is a part of the source. Name another destination.")


def _real_prefix(path: StoragePath) -> str:
    """Returns the text with which all that is inside a path begins, links resolved."""
    real = os.path.realpath(path.path) if path.is_local else str(path)
    return real.rstrip("/") + "/"


def _files_read_with(source: StoragePath) -> list[StoragePath]:
    if source.is_folder() or source.name.endswith(".index.json"):
        folder = source if source.is_folder() else source.parent
        return [folder / name for name in folder.names()]
    if pdparams.matches(source):
        return [source, *filter(None, pdparams.files_of(source))]
    return [source]


def _partners(target: StoragePath) -> list[StoragePath]:
    """Returns the files beside a target that are read as a part of it."""
    return [pdparams.partner_of(target)] if target.name.endswith(".pdparams") else []


def _check_replaceable(target: StoragePath, force: bool) -> None:
    is_free = not target.exists() or (target.is_folder() and not target.names())
    if is_free:
        return
    if not force:
        raise CheckpointError(f"{target} exists. Name another destination, or pass --force.")
    if not target.is_folder():
        return
    is_checkpoint = index.is_ours(target) or is_foreign_checkpoint(target)
    if not is_checkpoint or any((target / name).is_folder() for name in target.names()):
        raise _holds_more(target)


def _holds_more(folder: StoragePath) -> CheckpointError:
    return CheckpointError(f"{folder} holds more than a checkpoint. Name another destination.")


def staged(target: StoragePath, force: bool) -> contextlib.AbstractContextManager[StoragePath]:
    """Gives the path to write to. What is made there or beside it is in place after the block."""
    if target.is_local:
        probed = os.path.join(os.path.dirname(os.path.realpath(target.path)), "elastic-ckpt")
        if mounts.can_rename(probed, is_folder=True):
            return _staged_locally(target, force)
    return _written_in_place(target)


@contextlib.contextmanager
def _written_in_place(target: StoragePath) -> Iterator[StoragePath]:
    # A bucket cannot rename.
    with explain_os_errors("write", target):
        _remove_weights(target)
        if target.is_local:
            target.parent.make_folder()
        try:
            yield target
        except BaseException:
            try:
                _remove_weights(target)
            except OSError as error:
                log.debug("cannot remove what was written to %s: %s", target, error)
            raise


def _remove_weights(target: StoragePath) -> None:
    if target.is_folder():
        files = [target / name for name in target.names() if _WEIGHTS.fullmatch(name)]
    else:
        files = [target, *_partners(target)]
    for file in files:
        file.remove()


@contextlib.contextmanager
def _staged_locally(target: StoragePath, force: bool) -> Iterator[StoragePath]:
    if os.path.islink(target.path):
        # It writes through a link, as `cp` does.
        target = StoragePath(os.path.realpath(target.path))
    stage = target.parent / f".{target.name[:_MAX_NAME_LENGTH]}.{secrets.token_hex(4)}.partial"
    with explain_os_errors("write", target):
        stage.make_folder()
        try:
            yield stage / target.name
            stale = [old for old in _partners(target) if old.name not in stage.names()]
            _move_out(stage, target.parent, force)
            for old in stale:
                old.remove()
        finally:
            stage.remove()


def _move_out(stage: StoragePath, folder: StoragePath, force: bool) -> None:
    """Moves all that is in `stage` to `folder`."""
    names = stage.names()
    for name in names:
        _check_replaceable(folder / name, force)
    for name in names:
        new = stage / name
        old = folder / name
        # One rename replaces a file with a file, but nothing else.
        if not (old.exists() and (old.is_folder() or new.is_folder())):
            new.move_to(old)
            continue
        if old.is_folder() and new.is_folder():
            _keep_other_files(old, new)
        elif old.is_folder() and not all(map(_WEIGHTS.fullmatch, old.names())):
            raise _holds_more(old)
        # Beside it and not in the stage, where a failure of the next step would delete it.
        aside = folder / f"{stage.name.removesuffix('.partial')}.replaced"
        old.move_to(aside)
        try:
            new.move_to(old)
        except BaseException:
            if not old.exists():
                aside.move_to(old)
            raise
        aside.remove()


def _keep_other_files(old: StoragePath, new: StoragePath) -> None:
    """Copies what is not weights, such as a tokenizer that was put beside an earlier export."""
    for name in set(old.names()) - set(new.names()):
        if not _WEIGHTS.fullmatch(name):
            shutil.copy2((old / name).path, (new / name).path, follow_symlinks=False)


def copy_into(folder: StoragePath, files: list[StoragePath]) -> None:
    """Copies files into a folder. Either side may be remote."""
    buffer = memoryview(bytearray(_COPY_BYTES))
    for file in files:
        copy = folder / file.name
        copy.remove()
        with explain_os_errors("copy", file), file.reading() as read_at, copy.writing() as write:
            size = file.size()
            for offset in range(0, size, _COPY_BYTES):
                length = read_at(buffer[: size - offset], offset)
                write(buffer[:length])
    folder.sync()
