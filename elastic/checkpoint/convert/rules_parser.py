"""Reading a rules file, and refusing all that can be seen to be wrong without a checkpoint."""

import codecs
import difflib
import itertools
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elastic import dtypes
from elastic.checkpoint.errors import CheckpointError
from elastic.dtypes import DType
from elastic.formatting import listed
from elastic.sharding.box import Shape

# MERGED
# Patterns for the names of tensors, such as `*.layers.{n}.mlp.up_proj.weight`.


_BLANK = re.compile(r"(\*|\{\w+\})", re.ASCII)


class Pattern:
    """`{name}` stands for text with no dot, and `*` for any. Raises `ValueError`."""

    def __init__(self, text: str) -> None:
        self.text = text
        pieces = _BLANK.split(text)
        stars = itertools.count(1)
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


# A number, or a key of config.json.
Count = int | str
Config = Mapping[str, Any]

_LARGEST_FILE = 16 << 20
# Each section's actions, and their own settings.
_ACTIONS = {
    "rule": {
        "rename": ("to",),
        "drop": (),
        "cast": ("to", "also"),
        "transpose": ("dims",),
        "fuse": ("to", "dim", "groups", "align_steps"),
        "split": ("to", "dim", "groups", "ratio"),
        "stack": ("to", "dim", "align_steps"),
        "unstack": ("to", "dim"),
    },
    "tp": {"cut": ("dim", "ratio"), "replicate": ()},
}
_SHARED = ("optional", "unless")
_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


@dataclass(frozen=True)
class Rule:
    # For messages, as in "rules.toml, rule 2 (fuse)".
    where: str
    action: str
    patterns: tuple[Pattern, ...]
    to: tuple[Pattern, ...] = ()
    dtype: DType | None = None
    dim: int = 0
    dims: Shape | None = None
    groups: Count = 1
    ratio: tuple[Count, ...] = ()
    also: tuple[str, ...] = ()
    align_steps: bool = False
    optional: bool = False
    unless: str = ""

    def error(self, why: str) -> CheckpointError:
        return CheckpointError(f"{self.where}: {why}.")

    def applies(self, config: Config | None) -> bool:
        return not (self.unless and setting(config, self.unless))

    def match(self, name: str) -> dict[str, str] | None:
        return next((m for it in self.patterns if (m := it.match(name)) is not None), None)

    def number(self, count: Count, config: Config | None) -> int:
        if isinstance(count, int):
            return count
        if type(found := setting(config, count)) is int and found > 0:
            return found
        why = f"config.json has no number {count}"
        if config is None:
            why = f"{count} comes from config.json, and there is none beside the source"
        raise self.error(f"{why}. Write the number in its place")

    def lengths(self, name: str, shape: Shape, config: Config | None) -> Shape:
        """Of the sections of dimension `dim`, by `ratio`."""
        if not -len(shape) <= self.dim < len(shape):
            raise self.error(
                f"{name} has shape {list(shape)}, with no dimension {self.dim}. "
                "Correct dim, or narrow the pattern"
            )
        ratio = [self.number(it, config) for it in self.ratio] or [1] * max(len(self.to), 1)
        length = shape[self.dim]
        if any(length * share % sum(ratio) for share in ratio):
            raise self.error(
                f"dimension {self.dim} of {name} {list(shape)} does not divide as "
                f"{':'.join(map(str, ratio))}. Correct ratio or dim"
            )
        return tuple(length * share // sum(ratio) for share in ratio)

    def check_matches(self, names: Iterable[str]) -> None:
        names = list(names)
        for pattern in () if self.optional else self.patterns:
            if all(pattern.match(name) is None for name in names):
                near = difflib.get_close_matches(pattern.text, names[:2000], 1, 0)
                hint = f" (the nearest is {near[0]})" if near else ""
                raise self.error(
                    f"{pattern} matches no tensor{hint}. Correct it, or add optional = true"
                )


@dataclass(frozen=True)
class Rules:
    conversions: tuple[Rule, ...] = ()
    tp: tuple[Rule, ...] = ()


def setting(config: Config | None, key: str) -> Any:
    """As transformers reads it. None if it is not there."""
    inner = (config or {}).get("text_config")
    merged = {**(inner if isinstance(inner, dict) else {}), **(config or {})}
    if key == "num_key_value_heads" and merged.get(key) is None:
        key = "num_attention_heads"
    return merged.get(key)


def read_rules(path: str) -> Rules:
    try:
        with Path(path).open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise CheckpointError(f"cannot read the rules file {path}: {error.strerror}.") from None
    if len(data) > _LARGEST_FILE:
        raise CheckpointError(f"{path} is too large to be a rules file.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        document = tomllib.loads(text := data.decode("utf-16" if is_wide else "utf-8-sig"))
    except UnicodeError:
        raise CheckpointError(f"{path} is not text in UTF-8. Save it as that.") from None
    except (ValueError, RecursionError) as error:
        # Escaped, since the culprit is often a quote or a space that only looks like one.
        at = re.search(r"at line (\d+)", str(error))
        line = ", in " + ascii(text.split("\n")[int(at[1]) - 1].rstrip("\r")[:100]) if at else ""
        raise CheckpointError(f"{path} is not valid TOML: {error}{line}.") from None

    for section, tables in document.items():
        is_array = isinstance(tables, list) and all(isinstance(it, dict) for it in tables)
        if section not in _ACTIONS or not is_array:
            raise CheckpointError(
                f"{path}: {section!r} is out of place. Begin each rule with a line [[rule]], and "
                "each entry of a tensor-parallel plan with [[tp]]."
            )
    if not any(document.values()):
        raise CheckpointError(f"{path} has no rules. Begin each with a line [[rule]] or [[tp]].")
    conversions, tp = (
        tuple(
            _rule(f"{path}, {section} {number}", _ACTIONS[section], table)
            for number, table in enumerate(document.get(section, ()), 1)
        )
        for section in _ACTIONS
    )
    return Rules(conversions, tp)


def _rule(where: str, actions: Mapping[str, tuple[str, ...]], table: dict[str, Any]) -> Rule:
    given = [key for key in table if key in actions]
    if len(given) != 1:
        raise CheckpointError(
            f"{where} has {listed(given or list(table)) or 'nothing'}, but needs exactly one of "
            f"{', '.join(actions)}."
        )
    action = given[0]
    where = f"{where} ({action})"
    allowed = (*actions[action], *_SHARED)
    try:
        if unknown := [key for key in table if key not in (action, *allowed)]:
            raise ValueError(f"there is no setting {unknown[0]!r}. It takes {listed(allowed)}")
        required = "dim" if action == "cut" else "to"
        if required in allowed and required not in table:
            raise ValueError(f"{required} is missing")
        settings = {k: _setting(k, v) for k, v in table.items() if k not in (action, "to")}
        if action == "cast":
            settings["dtype"] = _dtype(table["to"])
        elif "to" in table:
            settings["to"] = _patterns("to", table["to"])
        rule = Rule(where, action, _patterns(action, table[action]), **settings)
        if rule.to:
            _check_names(rule)
    except ValueError as error:
        raise CheckpointError(f"{where}: {error}.") from None
    return rule


def _setting(key: str, value: Any) -> Any:
    def is_count(it: Any) -> bool:
        return (type(it) is int and it > 0) or (type(it) is str and it.isidentifier())

    items = value if isinstance(value, list) and value else [None]
    fits, what = {
        "dim": (type(value) is int, "a whole number"),
        "dims": (all(type(it) is int for it in items), "a list of dimensions, such as [1, 0]"),
        "groups": (is_count(value), "a number above 0, or a key of config.json"),
        "ratio": (all(map(is_count, items)), "a list of numbers above 0, or keys of config.json"),
        "also": (all(type(it) is str for it in items), 'a list such as ["exp_avg"]'),
        "unless": (type(value) is str, "a key of config.json"),
    }.get(key, (type(value) is bool, "true or false, with no quotes"))
    if not fits:
        raise ValueError(f"{key} cannot be {value!r}. It is {what}")
    return tuple(value) if isinstance(value, list) else value


def _patterns(key: str, value: Any) -> tuple[Pattern, ...]:
    texts = value if isinstance(value, list) and value else [value]
    if not all(type(text) is str for text in texts):
        raise ValueError(f"{key} cannot be {value!r}. It is a name in quotes, or a list of them")
    if twice := [text for place, text in enumerate(texts) if text in texts[:place]]:
        raise ValueError(f"{key} has {twice[0]} twice")
    return tuple(map(Pattern, texts))


def _dtype(name: Any) -> DType:
    dtype = dtypes.BY_NAME.get(_DTYPE_ALIASES.get(str(name), str(name)))
    if dtype is None or not dtype.is_floating:
        floats = ", ".join(it.name for it in dtypes.BY_NAME.values() if it.is_floating)
        raise ValueError(f"to cannot be {name!r}. It is one of {floats}")
    return dtype


def _check_names(rule: Rule) -> None:
    for key, patterns, many in ((rule.action, rule.patterns, "fuse"), ("to", rule.to, "split")):
        if (len(patterns) > 1) != (rule.action == many):
            needed = "a list of two or more names" if rule.action == many else "one name"
            raise ValueError(f"{key} takes {needed}")
    if rule.ratio and len(rule.ratio) != len(rule.to):
        raise ValueError(f"ratio needs one number for each of the {len(rule.to)} names in to")
    first = rule.patterns[0]
    if odd := [it for it in rule.patterns if set(it.blanks) != set(first.blanks)]:
        raise ValueError(f"{first} and {odd[0]} need the same blanks")
    for target in rule.to:
        lost = set(first.blanks) - set(target.blanks)
        new = set(target.blanks) - set(first.blanks)
        if rule.action in ("stack", "unstack"):
            index, other = (lost, new) if rule.action == "stack" else (new, lost)
            if len(index) != 1 or other:
                more, fewer = (first, target) if rule.action == "stack" else (target, first)
                raise ValueError(f"{more} needs the blanks of {fewer}, and one for the number")
        elif new:
            blank = "*" if min(new)[0] == "*" else min(new)
            raise ValueError(f"{target} has a {blank} that {first} does not fill")
