"""Describes an option of a command, and parses its text.

An `Option` is one row of a table of flags. A parser is a function `parse(name, text)` that returns
the value, or raises `OptionError`. `name` is the flag or variable to blame in the message.
"""

import argparse
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from elastic.paths import PathError, expand_home

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600}
_TRUE = ("1", "true", "t", "yes", "y")
_FALSE = ("0", "false", "f", "no", "n")
# Longer text is beyond any limit, and `int` itself refuses very long text.
_MOST_DIGITS = 19

Parser = Callable[[str, str], object]


class OptionError(ValueError):
    """An option's text cannot be used. The message names the option, and says what it takes."""


def as_text(name: str, text: str) -> str:
    """Takes the text as it is."""
    return text


def whole_number(name: str, text: str, least: int = 0, most: int = 2**31 - 1) -> int:
    """Parses a whole number from `least` to `most`."""
    digits = text.strip()
    is_number = digits.isascii() and digits.isdecimal() and len(digits) <= _MOST_DIGITS
    if not is_number or int(digits) < least:
        raise OptionError(f"{name} must be a whole number, {least} or more, not {text!r}.")
    if int(digits) > most:
        raise OptionError(f"{name} can be at most {most}, not {digits}.")
    return int(digits)


def duration(name: str, text: str, least: float = 0.0) -> float:
    """Parses seconds, or a time with a unit such as `90s`, `10m` or `2h`. Returns seconds."""
    number = text.strip()
    unit = "s"
    if number[-1:] in _UNIT_SECONDS:
        unit = number[-1]
        number = number[:-1]
    try:
        seconds = float(number) * _UNIT_SECONDS[unit]
    except ValueError:
        seconds = math.nan
    if not least <= seconds < math.inf:
        raise OptionError(
            f"{name} must be a number of seconds, {least:g} or more, or a time such as 10m, "
            f"not {text!r}."
        )
    return seconds


def boolean(name: str, text: str) -> bool:
    """Parses true or false, in any of the usual spellings."""
    word = text.strip().lower()
    if word not in _TRUE + _FALSE:
        raise OptionError(f"{name} must be true or false, not {text!r}.")
    return word in _TRUE


def path(name: str, text: str) -> str:
    """Expands `~` in a path that `CommandParser` has not seen, such as one in a variable."""
    try:
        return expand_home(text)
    except PathError as error:
        raise OptionError(f"{name} {error}") from None


def comma_list(name: str, text: str) -> tuple[str, ...]:
    """Splits the text at commas. Two commas stand for one that is part of an item."""
    items = text.replace(",,", "\0").split(",")
    return tuple(item.replace("\0", ",") for item in items if item)


def one_of(*words: str) -> Parser:
    """Makes a parser that takes only these words."""

    def parse(name: str, text: str) -> str:
        if text not in words:
            raise OptionError(f"{name} must be {' or '.join(words)}, not {text!r}.")
        return text

    return parse


@dataclass(frozen=True)
class Option:
    """One flag: how it is spelled, parsed and explained."""

    flag: str
    # What the help shows for its value. Without one it is a switch. `FILE` and `DIR` make it a
    # path, in which `CommandParser` expands `~`.
    placeholder: str
    help: str
    parse: Parser = as_text
    _: KW_ONLY
    # The text to parse if none is given. Without one, the value is then None.
    default: str | None = None
    # What to show as the default, where that depends on other things.
    default_help: str = ""
    # A variable to read if the flag is not given. `elastic-run` reads `PET_<NAME>` ahead of it.
    variable: str = ""
    short: str = ""
    # Whether empty text, as from a shell variable that is not set, counts as not given.
    may_be_empty: bool = False
    # Left out of `--help`.
    hidden: bool = False

    @property
    def name(self) -> str:
        return attribute_name(self.flag)

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.short, self.flag) if self.short else (self.flag,)

    @property
    def shown_default(self) -> str:
        return self.default_help or self.default or ""

    def add_to(self, group: argparse._ActionsContainer, preset: str | bool | None = None) -> None:
        """Adds the flag to an argparse parser or group, which leaves its value as text.

        `preset` is what the parser gives if the flag is not typed.
        """
        text = self.help
        if self.shown_default:
            text += f" (default: {self.shown_default})"
        text = argparse.SUPPRESS if self.hidden else text.replace("%", "%%")
        if self.placeholder:
            group.add_argument(*self.spellings, metavar=self.placeholder, default=preset, help=text)
        else:
            group.add_argument(
                *self.spellings, action="store_true", default=bool(preset), help=text
            )

    def source(self, typed: Mapping[str, object]) -> str:
        """Returns the flag if it was typed, and otherwise the variable that stands in for it."""
        return self.variable if self.variable and typed.get(self.name) is None else self.flag

    def read(self, typed: Mapping[str, Any], environ: Mapping[str, str]) -> Any:
        """Parses the first there is of the flag, the variable and the default.

        `typed` has the text of each flag by its `name`, as `vars()` of argparse's result does.
        """
        text = typed.get(self.name)
        if not self.placeholder:
            return bool(text)
        if text == "" and self.may_be_empty:
            text = None
        if text is None and self.variable:
            text = environ.get(self.variable) or None
        if text is None:
            text = self.default
        return None if text is None else self.parse(self.source(typed), text)


def read_options(
    options: Iterable[Option], typed: Mapping[str, Any], environ: Mapping[str, str]
) -> dict[str, Any]:
    """Returns the value of each option, by its name."""
    return {option.name: option.read(typed, environ) for option in options}


def attribute_name(flag: str) -> str:
    """Returns argparse's name for a flag: `nproc_per_node` for `--nproc-per-node`."""
    return flag.removeprefix("--").replace("-", "_")
