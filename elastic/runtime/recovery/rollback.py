"""`--resume-from`: which checkpoint it names."""

import re

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.storage import Place, place
from elastic.phrases import listed
from elastic.runtime.recovery.folder import Folder, Stamp

_MOST_LISTED = 20


def chosen(text: str, folder: Folder | None, stamps: list[Stamp]) -> Place:
    """`text` is as `Policy.resume_from` has it, and `stamps` are the folder's, newest first."""
    name = re.sub(r"@[0-9]+$", "", text)
    if not (name.isdecimal() or Stamp.parse(name)):
        return place(name)
    assert folder is not None
    for stamp in stamps:
        if stamp.step == int(name) if name.isdecimal() else stamp.name == name:
            return folder.at(stamp)
    steps = [str(step) for step in sorted({stamp.step for stamp in stamps})[-_MOST_LISTED:]]
    has = f"It has those of step {listed(steps)}" if steps else "It has none at all"
    raise CheckpointError(f"--resume-from {text} names no checkpoint in {folder.place}. {has}.")
