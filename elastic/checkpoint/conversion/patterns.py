"""Patterns for the names of tensors, such as `*.layers.{n}.mlp.up_proj.weight`."""

import itertools
import re
from collections.abc import Mapping

_BLANK = re.compile(r"(\*|\{\w+\})", re.ASCII)


class Pattern:
    """`{name}` stands for text with no dot, and `*` for any. Raises `ValueError`."""

    def __init__(self, text: str) -> None:
        self.text = text
        pieces, stars = _BLANK.split(text), itertools.count(1)
        self._literals = pieces[::2]
        if not text or text != text.strip() or set("{}") & set("".join(self._literals)):
            raise ValueError(
                f"{text!r} is not a pattern. Write a name, with blanks like {{n}} or *"
            )
        # Stars go by their order.
        self._blanks = [f"*{next(stars)}" if blank == "*" else blank for blank in pieces[1::2]]
        self.blanks = tuple(dict.fromkeys(self._blanks))
        regex = re.escape(self._literals[0])
        for place, blank in enumerate(self._blanks):
            if blank in self._blanks[:place]:
                regex += f"(?:\\{self.blanks.index(blank) + 1})"
            else:
                regex += "(.*)" if blank[0] == "*" else "([^.]+)"
            regex += re.escape(self._literals[place + 1])
        self._regex = re.compile(regex, re.DOTALL)

    def __str__(self) -> str:
        return self.text

    def match(self, name: str) -> dict[str, str] | None:
        found = self._regex.fullmatch(name)
        return dict(zip(self.blanks, found.groups(), strict=True)) if found else None

    def fill(self, blanks: Mapping[str, str]) -> str:
        rest = zip(self._blanks, self._literals[1:], strict=True)
        return self._literals[0] + "".join(blanks[blank] + literal for blank, literal in rest)
