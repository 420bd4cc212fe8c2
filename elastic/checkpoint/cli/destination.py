"""Putting a tool's output in place whole, and never over something by accident."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator

from elastic.checkpoint.cli import sources
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.formats.paddle import pdparams
from elastic.checkpoint.storage import index
from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors

_COPY_BYTES = 4 << 20
# The files of a folder that make up a checkpoint, in any of the formats.
_WEIGHTS = re.compile(
    r"index\.json|rank-.*\.safetensors|\.metadata|.*\.distcp|optimizer\.pdopt|scheduler\.pdparams"
    r"|(model|model_state|optimizer|master_weights|(adapter|peft|pytorch)_model)(-\d+-of-\d+)?"
    r"\.(safetensors|bin|pdparams)(\.index\.json)?"
)


def check(source: StoragePath, target: StoragePath, force: bool) -> None:
    for output in (target, *_partners(target)):
        _check_one(source, output, force)


def _check_one(source: StoragePath, target: StoragePath, force: bool) -> None:
    with explain_os_errors("read", target):
        ours, theirs = (_resolved(it).rstrip("/") + "/" for it in (source, target))
        if ours.startswith(theirs):
            what = "the source" if ours == theirs else "a folder that holds the source"
            raise CheckpointError(f"{target} is {what}. Name another destination.")
        if target.exists() and any(f"{_resolved(it)}/".startswith(theirs) for it in _files(source)):
            raise CheckpointError(f"{target} is a part of the source. Name another destination.")
        _check_free(target, force)


@contextlib.contextmanager
def staged(target: StoragePath, force: bool) -> Iterator[StoragePath]:
    """Where to write instead. What is made there or beside it is moved at the end."""
    if not target.is_local:
        with explain_os_errors("write", target):
            _remove_weights(target)
            try:
                yield target
            except BaseException:
                with contextlib.suppress(OSError):
                    _remove_weights(target)
                raise
        return
    # Through a link, as `cp` writes.
    target = StoragePath(os.path.realpath(target.path)) if os.path.islink(target.path) else target
    stage = target.parent / f".{target.name[:100]}.{secrets.token_hex(4)}.partial"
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


def copy_into(folder: StoragePath, files: list[StoragePath]) -> None:
    buffer = memoryview(bytearray(_COPY_BYTES))
    for file in files:
        (copy := folder / file.name).remove()
        with explain_os_errors("copy", file), file.reading() as read_at, copy.writing() as write:
            size = file.size()
            for offset in range(0, size, _COPY_BYTES):
                write(buffer[: read_at(buffer[: size - offset], offset)])
    folder.sync()


def _files(source: StoragePath) -> list[StoragePath]:
    """All that may be read with it."""
    if source.is_folder() or source.name.endswith(".index.json"):
        folder = source if source.is_folder() else source.parent
        return [folder / name for name in folder.names()]
    return [
        source,
        *filter(None, pdparams.files_of(source) if pdparams.matches(source) else ()),
    ]


def _remove_weights(target: StoragePath) -> None:
    if not target.is_folder():
        for file in (target, *_partners(target)):
            file.remove()
        return
    for name in filter(_WEIGHTS.fullmatch, target.names()):
        (target / name).remove()


def _keep_others(old: StoragePath, new: StoragePath) -> None:
    """Such as a tokenizer that was put beside an earlier export."""
    for name in set(old.names()) - set(new.names()):
        if not _WEIGHTS.fullmatch(name):
            shutil.copy2((old / name).path, (new / name).path, follow_symlinks=False)


def _partners(target: StoragePath) -> list[StoragePath]:
    """Files beside it that are read as a part of it."""
    return [pdparams.partner_of(target)] if target.name.endswith(".pdparams") else []


def _move_out(stage: StoragePath, folder: StoragePath, force: bool) -> None:
    names = stage.names()
    for name in names:
        _check_free(folder / name, force)
    for name in names:
        new = stage / name
        old = folder / name
        if not (old.exists() and (old.is_folder() or new.is_folder())):
            new.move_to(old)
            continue
        if old.is_folder() and new.is_folder():
            _keep_others(old, new)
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


def _check_free(target: StoragePath, force: bool) -> None:
    if not target.exists() or (target.is_folder() and not target.names()):
        return
    if not force:
        raise CheckpointError(f"{target} exists. Name another destination, or pass --force.")
    if not target.is_folder():
        return
    is_checkpoint = index.is_ours(target) or sources.format_of(target) not in (None, "elastic")
    if not is_checkpoint or any((target / name).is_folder() for name in target.names()):
        raise _holds_more(target)


def _holds_more(folder: StoragePath) -> CheckpointError:
    return CheckpointError(f"{folder} holds more than a checkpoint. Name another destination.")


def _resolved(place: StoragePath) -> str:
    return os.path.realpath(place.path) if place.is_local else str(place)
