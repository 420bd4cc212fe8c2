"""Notes what the script appends to a file, so that a restart can tell it again.

Its text will not do for that, since it may have a time in it. The journal is not beside the file,
where the script may list the folder and read all that it finds.
"""

import contextlib
import functools
import io
import itertools
import json
import logging
import os
import re
import socket
import zlib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from elastic.runtime.recovery.context import RecoveryContext

log = logging.getLogger(__name__)

_PREFIX = ".elastic-appends"
# What steps append has files of its own, of which the older is dropped once the newer is full.
_OF_STEPS = ".steps"
_OF_OLDER_STEPS = ".older-steps"
_MAX_STEP_BYTES = 4 << 20
# In --checkpoint-dir these outlast the script, which may be launched again to train on.
_LASTING_COPY = ".log-copy"
# A number, or a word of a date.
_VARYING = (
    rb" *(?:[-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
    rb"|\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|AM|PM)\b)"
)


class Place(NamedTuple):
    """A stretch of the script's code, such as that after the second loop."""

    name: str
    # Tells apart the times that a script leaves one loop.
    step: int = 0
    is_step: bool = False


class _Entry(NamedTuple):
    """One write, which counts only if the file has those bytes there."""

    file: str
    place: str
    step: int
    runs: list[str]
    offset: int
    length: int
    checksum: int
    host: str


class AppendJournal:
    """One rank's journal, with a copy wherever the rank's next process may look."""

    def __init__(self, context: RecoveryContext) -> None:
        self._rank = context.rank
        self._size = context.size
        # This launch, and the one whose state it goes on from.
        self.runs = {context.run}
        # Each copy's path, but for the rank.
        self._stems: list[Path] = []
        if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
            self._stems.append(Path(error_file).with_name(_PREFIX))
        folder = context.folder.root if context.folder else None
        self._folder = folder
        self._shared = Path(f"{_PREFIX}-{context.run}").absolute()
        if folder and folder.is_local:
            self._shared = Path(folder.path, _PREFIX).absolute()
        self._stems.append(self._shared)
        self._own_stems = list(self._stems)
        self._current_folder = Path.cwd()
        # A job that fails leaves it behind, so the current folder gets one only if needed.
        may_move = folder is not None or len(context.peers) > 1
        self._written = self._own_stems if may_move else self._own_stems[:-1]
        # They stay open, since on a network filesystem that costs far more than a write.
        self._files: dict[str, io.FileIO] = {}

    def follow(self, run: str, *, repeats_steps: bool) -> None:
        """Also reads what the launch has left whose state this one goes on from."""
        if repeats_steps:
            self.runs.add(run)
        stem = self._current_folder / f"{_PREFIX}-{run}"
        if stem not in self._stems:
            self._stems.append(stem)

    def log_copies_for(self, name: str) -> list[Path]:
        """Returns where to write the copies of a log, beside each copy of the journal."""
        # A later launch needs the journal to go on with them.
        self._written = self._own_stems
        return [Path(f"{self._copy_stem(stem)}-{name}.{self._rank}") for stem in self._own_stems]

    def find_log_copies(self) -> list[Path]:
        """Returns those that this rank's earlier processes have left."""
        stems = map(self._copy_stem, self._stems)
        return [name for stem in stems for name in _find(stem, f"-*.{self._rank}")]

    def remove_log_copies(self, *, with_lasting: bool) -> None:
        """Deletes this rank's, and those of ranks that the job no longer has."""
        for stem in map(self._copy_stem, self._stems):
            if with_lasting or stem.name != _LASTING_COPY:
                self._remove_own(_find(stem, "-*"))

    def _copy_stem(self, stem: Path) -> Path:
        is_lasting = self._folder and self._folder.is_local and stem == self._shared
        return stem.with_name(_LASTING_COPY if is_lasting else f"{stem.name}-log")

    def note(self, path: Path, place: Place, *, offset: int, data: bytes) -> None:
        """Notes that the code at that place writes the data there."""
        entry = _Entry(
            file=str(path),
            place=place.name,
            step=place.step,
            runs=list(self.runs),
            offset=offset,
            length=len(data),
            checksum=zlib.crc32(data),
            host=socket.gethostname(),
        )
        for stem in self._written:
            try:
                self._write(stem, f"\n{json.dumps(entry)}".encode(), is_step=place.is_step)
            except OSError as error:
                log.debug("what is appended to %s cannot be noted: %s", path, error)

    def _write(self, stem: Path, line: bytes, *, is_step: bool) -> None:
        name = f"{stem}{_OF_STEPS if is_step else ''}.{self._rank}"
        if name not in self._files:
            # Not `open`, which is being filtered.
            self._files[name] = io.FileIO(name, "a")
        file = self._files[name]
        file.write(line)
        if is_step and file.tell() > _MAX_STEP_BYTES:
            self._files.pop(name).close()
            os.replace(name, f"{stem}{_OF_OLDER_STEPS}.{self._rank}")

    def close(self) -> None:
        """Closes its files until the next note."""
        while self._files:
            with contextlib.suppress(OSError):
                self._files.popitem()[1].close()

    def appended_before(self, path: Path, place: Place, *, had_finished: bool) -> bytes:
        """Returns what earlier processes have appended at that place, and the file still has."""
        entries = [
            entry
            for entry in self._earlier.get((str(path), place.name), ())
            if had_finished or (entry.step == place.step and self.runs.intersection(entry.runs))
        ]
        parts = {}
        for entry in entries:
            with contextlib.suppress(OSError), io.FileIO(path) as file:
                data = os.pread(file.fileno(), entry.length, entry.offset)
                if zlib.crc32(data) == entry.checksum:
                    parts[entry.offset] = _as_on_this_host(data, entry.host)
        return b"".join(parts[offset] for offset in sorted(parts))

    def remove(self) -> None:
        """Deletes it, and those of ranks that the job no longer has."""
        for stem in self._stems:
            self._remove_own(_find(stem, ".*"))
        # With a folder at a URL, a later launch has only those in the current folder.
        if self._folder is None or self._folder.is_local:
            self.remove_log_copies(with_lasting=False)

    def _remove_own(self, files: list[Path]) -> None:
        for file in files:
            with contextlib.suppress(OSError, ValueError):
                if int(file.suffix[1:]) % self._size == self._rank:
                    file.unlink()

    @functools.cached_property
    def _earlier(self) -> dict[tuple[str, str], list[_Entry]]:
        """The entries by file and place. It is read before this process notes any."""
        entries = defaultdict(list)
        for stem, part in itertools.product(self._stems, ("", _OF_OLDER_STEPS, _OF_STEPS)):
            lines = []
            with contextlib.suppress(OSError):
                lines = Path(f"{stem}{part}.{self._rank}").read_bytes().splitlines()
            for line in lines:
                # A kill may have cut it short.
                with contextlib.suppress(ValueError, TypeError):
                    entry = _Entry(*json.loads(line))
                    entries[entry.file, entry.place].append(entry)
        return entries


def _find(stem: Path, pattern: str) -> list[Path]:
    try:
        return list(stem.parent.glob(stem.name + pattern))
    except OSError as error:
        log.debug("%s cannot be listed: %s", stem.parent, error)
        return []


def _as_on_this_host(text: bytes, host: str) -> bytes:
    name = re.escape(host.encode())
    return re.sub(rb"\b%s\b" % name, lambda _: socket.gethostname().encode(), text)


class EarlierLines:
    """Tells which lines repeat those that the same code has appended, whatever their numbers."""

    def __init__(self, text: bytes) -> None:
        self._shape = b"\n" + re.sub(_VARYING, b"0", text)
        self._position = 1

    def new_part_of(self, chunk: bytes, *, is_text: bool) -> bytes:
        """Returns what the file lacks of it."""
        lines = chunk.splitlines(keepends=True) if is_text else [chunk]
        return b"".join(map(self._new_part_of, lines))

    def _new_part_of(self, line: bytes) -> bytes:
        if self._position == len(self._shape):
            return line
        shape = re.sub(_VARYING, b"0", line)
        if self._shape.startswith(shape, self._position):
            self._position += len(shape)
            return b""
        # The first run may have had lines that this one has not, such as a warning.
        start = self._shape.find(b"\n" + shape, self._position)
        if start >= 0:
            self._position = start + 1 + len(shape)
            return b""
        rest = self._shape[self._position :]
        if not shape.startswith(rest):
            return line
        # The kill has left half a line.
        self._position = len(self._shape)
        written = re.match(re.escape(rest).replace(b"0", _VARYING), line)
        return line[written.end() :] if written else line
