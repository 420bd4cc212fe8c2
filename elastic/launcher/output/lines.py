"""Puts many workers' bytes on one screen: whole lines, a prefix on each, progress bars in place."""

import re

_LONGEST_HELD = 1 << 20
# Where a line begins or is drawn again, if anything follows.
_LINE_START = re.compile(rb"(?<=\n)(?=[^\r])|(?<=\r)(?=[^\r\n])")
_ERASE_LINE = b"\r\x1b[K"


class LineBuffer:
    """Holds one stream's bytes back until their line is whole, or is a progress bar."""

    def __init__(self) -> None:
        self._held = b""
        # Part of the current line has been let through, so the rest of it is too.
        self._showing_line = False

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def feed(self, data: bytes) -> bytes:
        """Takes more of the stream, and returns what can be shown now."""
        lines, newline, rest = (self._held + data).rpartition(b"\n")
        continued = self._showing_line and not newline
        self._showing_line = continued or b"\r" in rest or len(rest) > _LONGEST_HELD
        if self._showing_line:
            self._held = b""
            return lines + newline + rest
        self._held = rest
        return lines + newline

    def release(self) -> bytes:
        """Returns what is held, without waiting for the end of the line, as for a prompt."""
        held = self._held
        self._held = b""
        if held:
            self._showing_line = True
        return held


class Screen:
    """Tracks which source has left a line open, so that no other writes into it."""

    def __init__(self, terminal: bool) -> None:
        self._terminal = terminal
        self._line_owner: object = None
        self._at_column_zero = True
        self._shows_bar = False

    def render(self, source: object, prefix: bytes, data: bytes) -> bytes:
        """Returns the bytes to write for `data`, with `prefix` at the start of each line."""
        separator = b""
        starts_line = self._at_column_zero
        if self._line_owner not in (None, source):
            # Bars of several ranks take turns on one line of a terminal.
            is_bar = b"\r" in data.partition(b"\n")[0][:-1]
            separator = _ERASE_LINE if self._terminal and self._shows_bar and is_bar else b"\n"
            starts_line = True
        elif self._line_owner is source and data.startswith((b"\n", b"\r")):
            starts_line = False

        parts = _LINE_START.split(data)
        for index, part in enumerate(parts):
            begins_line = index > 0 or starts_line
            # torch puts the same prefix on its tracebacks.
            if begins_line and part != b"\r" and not part.startswith(prefix):
                parts[index] = prefix + part
        last_line = data.rpartition(b"\n")[2]
        self._line_owner = source if last_line else None
        self._shows_bar = b"\r" in last_line
        self._at_column_zero = data.endswith((b"\n", b"\r"))
        return separator + b"".join(parts)

    def end_line(self, source: object) -> bytes:
        """Returns the bytes that end the source's open line, if it has one."""
        return self.render(source, b"", b"\n") if self._line_owner is source else b""
