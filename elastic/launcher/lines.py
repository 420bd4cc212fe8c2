"""Many workers' bytes on one screen: whole lines, a prefix on each, and progress bars in place."""

import re

_LONGEST_HELD = 1 << 20
# Where a line begins or is drawn again, if anything follows.
_LINE_START = re.compile(rb"(?<=\n)(?=[^\r])|(?<=\r)(?=[^\r\n])")


class LineBuffer:
    """Holds one stream's bytes back until their line is whole, or is a progress bar."""

    def __init__(self) -> None:
        self._held = b""
        self._showing_line = False

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def feed(self, data: bytes) -> bytes:
        lines, newline, rest = (self._held + data).rpartition(b"\n")
        continued = self._showing_line and not newline
        self._showing_line = continued or b"\r" in rest or len(rest) > _LONGEST_HELD
        if self._showing_line:
            self._held = b""
            return lines + newline + rest
        self._held = rest
        return lines + newline

    def release(self) -> bytes:
        """Give up waiting for the end of the line, as for a prompt."""
        held, self._held = self._held, b""
        self._showing_line |= bool(held)
        return held


class Screen:
    """Knows who has left a line open, so that nobody else writes into it."""

    def __init__(self, terminal: bool) -> None:
        self._terminal = terminal
        self._owner: object = None
        self._at_column_zero = True
        self._bar = False

    def render(self, source: object, prefix: bytes, data: bytes) -> bytes:
        start = b""
        fresh = self._at_column_zero
        if self._owner not in (None, source):
            # Bars of several ranks take turns on one line of a terminal.
            overwrite = self._terminal and self._bar and b"\r" in data.partition(b"\n")[0][:-1]
            start, fresh = b"\r\x1b[K" if overwrite else b"\n", True
        elif self._owner is source and data.startswith((b"\n", b"\r")):
            fresh = False

        parts = _LINE_START.split(data)
        for index, part in enumerate(parts):
            begins_line = index > 0 or fresh
            # torch puts the same prefix on its tracebacks.
            if begins_line and part != b"\r" and not part.startswith(prefix):
                parts[index] = prefix + part
        last_line = data.rpartition(b"\n")[2]
        self._owner = source if last_line else None
        self._bar = b"\r" in last_line
        self._at_column_zero = data.endswith((b"\n", b"\r"))
        return start + b"".join(parts)

    def end_line(self, source: object) -> bytes:
        return self.render(source, b"", b"\n") if self._owner is source else b""
