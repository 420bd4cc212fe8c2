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
from elastic.checkpoint.storage.filesystem import STAGED, StoragePath, explain_os_errors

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
    with explain_os_errors("read", target):
        is_replacing = bool(_weights_at(target))
    return _staged_in_bucket(target) if is_replacing else _written_in_place(target)


@contextlib.contextmanager
def _written_in_place(target: StoragePath) -> Iterator[StoragePath]:
    # A bucket cannot rename.
    with explain_os_errors("write", target):
        if target.is_local:
            target.parent.make_folder()
        try:
            yield target
        except BaseException:
            try:
                _remove(_weights_at(target))
            except OSError as error:
                log.debug("cannot remove what was written to %s: %s", target, error)
            raise


@contextlib.contextmanager
def _staged_in_bucket(target: StoragePath) -> Iterator[StoragePath]:
    """Writes beside the old output, and then copies over it, so that one of the two is whole."""
    is_whole_bucket = not target.is_local and "/" not in target.path
    stage = _stage_in(target if is_whole_bucket else target.parent, target)
    with explain_os_errors("write", target):
        try:
            stage.make_folder()
            yield stage / target.name
        except BaseException:
            try:
                stage.remove()
            except OSError as error:
                log.debug("cannot remove %s: %s", stage, error)
            raise
    try:
        with explain_os_errors("write", target):
            _copy_out(stage, target)
    except CheckpointError as error:
        raise CheckpointError(f"{error} The whole output is in {stage}.") from error.__cause__
    with explain_os_errors("remove", stage):
        # Also those that killed runs have left.
        for name in stage.parent.names():
            earlier = STAGED.fullmatch(name)
            if earlier and earlier[1] == target.name[:_MAX_NAME_LENGTH]:
                (stage.parent / name).remove()


def _copy_out(stage: StoragePath, target: StoragePath) -> None:
    """Copies what is in `stage` to `target` and beside it, in place of the old weights."""
    new = stage / target.name
    old = _weights_at(target)
    if not new.is_folder():
        if target.is_folder() and len(old) < len(target.names()):
            raise _holds_more(target)
        _remove(old)
        target.remove()
        copy_into(target.parent, [stage / name for name in stage.names()])
        return
    new_names = set(new.names())
    # Our own rank files have new names each time, and their index is replaced at once.
    is_overwritten = any(file.name in new_names - {index.NAME} for file in old)
    if is_overwritten or not target.is_folder():
        # Or a kill would leave old and new files that pass for one checkpoint.
        _remove(old)
    _copy_folder(new, target)
    _remove([file for file in _weights_at(target) if file.name not in new_names])


def _copy_folder(new: StoragePath, target: StoragePath) -> None:
    target.make_folder()
    for name in sorted(new.names(), key=_is_index):
        if (new / name).is_folder():
            _copy_folder(new / name, target / name)
        elif name == index.NAME:
            (target / name).replace_with((new / name).read((new / name).size()))
        else:
            copy_into(target, [new / name])


def _weights_at(target: StoragePath) -> list[StoragePath]:
    if target.is_folder():
        return [target / name for name in target.names() if _WEIGHTS.fullmatch(name)]
    return [file for file in (target, *_partners(target)) if file.exists()]


def _remove(files: list[StoragePath]) -> None:
    for file in sorted(files, key=lambda file: not _is_index(file.name)):
        file.remove()


def _is_index(name: str) -> bool:
    """Whether it lists a checkpoint's other files, and so must come last and go first."""
    return name.endswith(("index.json", ".metadata"))


def _stage_in(folder: StoragePath, target: StoragePath) -> StoragePath:
    return folder / f".{target.name[:_MAX_NAME_LENGTH]}.{secrets.token_hex(4)}.partial"


@contextlib.contextmanager
def _staged_locally(target: StoragePath, force: bool) -> Iterator[StoragePath]:
    if os.path.islink(target.path):
        # It writes through a link, as `cp` does.
        target = StoragePath(os.path.realpath(target.path))
    stage = _stage_in(target.parent, target)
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
