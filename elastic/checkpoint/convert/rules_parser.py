"""Reads a rules file, and refuses all that can be seen to be wrong without a checkpoint."""

import difflib
import itertools
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from elastic import dtypes
from elastic.checkpoint.errors import CheckpointError
from elastic.dtypes import DType
from elastic.formatting import listed
from elastic.sharding.box import Shape

# A number, or a key of config.json.
Count = int | str
Config = Mapping[str, Any]

_MAX_FILE_BYTES = 16 << 20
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
# The settings that every action takes.
_SHARED = ("optional", "unless")
_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_BLANK = re.compile(r"(\*|\{\w+\})", re.ASCII)
# How many names to search for the one nearest to a pattern that matches none.
_MAX_NAMES_COMPARED = 2000


class Pattern:
    """A pattern for the names of tensors, such as `*.layers.{n}.mlp.up_proj.weight`.

    Of its blanks, `{name}` stands for text with no dot, and `*` for any. Raises `ValueError`.
    """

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
        for position, blank in enumerate(self._blanks):
            if blank in self._blanks[:position]:
                # It must match what it did the first time.
                regex += f"(?:\\{self.blanks.index(blank) + 1})"
            else:
                regex += "(.*)" if blank[0] == "*" else "([^.]+)"
            regex += re.escape(self._literals[position + 1])
        self._regex = re.compile(regex, re.DOTALL)

    def __str__(self) -> str:
        return self.text

    def match(self, name: str) -> dict[str, str] | None:
        """Returns the text of each blank, or None if the name does not match."""
        found = self._regex.fullmatch(name)
        return dict(zip(self.blanks, found.groups(), strict=True)) if found else None

    def fill(self, blanks: Mapping[str, str]) -> str:
        """Returns the name that has those texts in the blanks."""
        rest = zip(self._blanks, self._literals[1:], strict=True)
        return self._literals[0] + "".join(blanks[blank] + literal for blank, literal in rest)


@dataclass(frozen=True)
class Rule:
    """One `[[rule]]` or `[[tp]]` of a rules file, with a field for each setting."""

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
        """Returns False if its `unless` names a setting that is true in config.json."""
        return not (self.unless and setting(config, self.unless))

    def match(self, name: str) -> dict[str, str] | None:
        """Returns the blanks of the first of its patterns that matches, or None."""
        for pattern in self.patterns:
            blanks = pattern.match(name)
            if blanks is not None:
                return blanks
        return None

    def number(self, count: Count, config: Config | None) -> int:
        """Returns the number itself, or looks it up in config.json."""
        if isinstance(count, int):
            return count
        found = setting(config, count)
        if type(found) is int and found > 0:
            return found
        why = f"config.json has no number {count}"
        if config is None:
            why = f"{count} comes from config.json, and there is none beside the source"
        raise self.error(f"{why}. Write the number in its place")

    def lengths(self, name: str, shape: Shape, config: Config | None) -> Shape:
        """Divides dimension `dim` by `ratio`, or evenly, and returns the sections' lengths."""
        if not -len(shape) <= self.dim < len(shape):
            raise self.error(
                f"{name} has shape {list(shape)}, with no dimension {self.dim}. "
                "Correct dim, or narrow the pattern"
            )
        ratio = [self.number(count, config) for count in self.ratio] or [1] * max(len(self.to), 1)
        length = shape[self.dim]
        if any(length * share % sum(ratio) for share in ratio):
            raise self.error(
                f"dimension {self.dim} of {name} {list(shape)} does not divide as "
                f"{':'.join(map(str, ratio))}. Correct ratio or dim"
            )
        return tuple(length * share // sum(ratio) for share in ratio)

    def check_matches(self, names: Iterable[str]) -> None:
        """Refuses a pattern that matches none of the names, unless the rule is optional."""
        if self.optional:
            return
        names = list(names)
        for pattern in self.patterns:
            if all(pattern.match(name) is None for name in names):
                near = difflib.get_close_matches(
                    pattern.text, names[:_MAX_NAMES_COMPARED], n=1, cutoff=0
                )
                hint = f" (the nearest is {near[0]})" if near else ""
                raise self.error(
                    f"{pattern} matches no tensor{hint}. Correct it, or add optional = true"
                )


@dataclass(frozen=True)
class Rules:
    """A rules file: its `[[rule]]`s and its `[[tp]]`s, each in order."""

    conversions: tuple[Rule, ...] = ()
    tp: tuple[Rule, ...] = ()


def setting(config: Config | None, key: str) -> Any:
    """Returns a setting of config.json as transformers reads it, or None."""
    inner = (config or {}).get("text_config")
    merged = {**(inner if isinstance(inner, dict) else {}), **(config or {})}
    if key == "num_key_value_heads" and merged.get(key) is None:
        key = "num_attention_heads"
    return merged.get(key)


def read_rules(path: str) -> Rules:
    """Reads and checks a rules file. Raises `CheckpointError`."""
    document = _read_toml(path)
    for section, tables in document.items():
        is_array = isinstance(tables, list) and all(isinstance(table, dict) for table in tables)
        if section not in _ACTIONS or not is_array:
            raise CheckpointError(
                f"{path}: {section!r} is out of place. Begin each rule with a line [[rule]], and "
                "each entry of a tensor-parallel plan with [[tp]]."
            )
    if not any(document.values()):
        raise CheckpointError(f"{path} has no rules. Begin each with a line [[rule]] or [[tp]].")

    def parse_section(section: str) -> tuple[Rule, ...]:
        return tuple(
            _parse_rule(f"{path}, {section} {number}", _ACTIONS[section], table)
            for number, table in enumerate(document.get(section, ()), 1)
        )

    return Rules(conversions=parse_section("rule"), tp=parse_section("tp"))


def _read_toml(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise CheckpointError(f"cannot read the rules file {path}: {error.strerror}.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise CheckpointError(f"{path} is too large to be a rules file.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeError:
        raise CheckpointError(f"{path} is not text in UTF-8. Save it as that.") from None
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        quoted = ""
        line_number = re.search(r"at line (\d+)", str(error))
        if line_number:
            line = text.split("\n")[int(line_number[1]) - 1].rstrip("\r")
            # Escaped, since the culprit is often a quote or a space that only looks like one.
            quoted = f", in {line[:100]!a}"
        raise CheckpointError(f"{path} is not valid TOML: {error}{quoted}.") from None


def _parse_rule(where: str, actions: Mapping[str, tuple[str, ...]], table: dict[str, Any]) -> Rule:
    given = [key for key in table if key in actions]
    if len(given) != 1:
        raise CheckpointError(
            f"{where} has {listed(given or list(table)) or 'nothing'}, but needs exactly one of "
            f"{', '.join(actions)}."
        )
    (action,) = given
    where = f"{where} ({action})"
    allowed = (*actions[action], *_SHARED)
    try:
        for key in table:
            if key != action and key not in allowed:
                raise ValueError(f"there is no setting {key!r}. It takes {listed(allowed)}")
        required = "dim" if action == "cut" else "to"
        if required in allowed and required not in table:
            raise ValueError(f"{required} is missing")
        settings = {
            key: _parse_setting(key, value)
            for key, value in table.items()
            if key not in (action, "to")
        }
        if action == "cast":
            settings["dtype"] = _parse_dtype(table["to"])
        elif "to" in table:
            settings["to"] = _parse_patterns("to", table["to"])
        rule = Rule(where, action, _parse_patterns(action, table[action]), **settings)
        if rule.to:
            _check_name_counts(rule)
            _check_blanks(rule)
    except ValueError as error:
        raise CheckpointError(f"{where}: {error}.") from None
    return rule


def _parse_setting(key: str, value: object) -> Any:
    def is_list_of(is_item: Callable[[object], bool]) -> bool:
        return isinstance(value, list) and bool(value) and all(map(is_item, value))

    match key:
        case "dim":
            is_valid = type(value) is int
            expected = "a whole number"
        case "dims":
            is_valid = is_list_of(lambda item: type(item) is int)
            expected = "a list of dimensions, such as [1, 0]"
        case "groups":
            is_valid = _is_count(value)
            expected = "a number above 0, or a key of config.json"
        case "ratio":
            is_valid = is_list_of(_is_count)
            expected = "a list of numbers above 0, or keys of config.json"
        case "also":
            is_valid = is_list_of(lambda item: type(item) is str)
            expected = 'a list such as ["exp_avg"]'
        case "unless":
            is_valid = type(value) is str
            expected = "a key of config.json"
        case _:
            is_valid = type(value) is bool
            expected = "true or false, with no quotes"
    if not is_valid:
        raise ValueError(f"{key} cannot be {value!r}. It is {expected}")
    return tuple(value) if isinstance(value, list) else value


def _is_count(value: object) -> bool:
    return (type(value) is int and value > 0) or (type(value) is str and value.isidentifier())


def _parse_patterns(key: str, value: Any) -> tuple[Pattern, ...]:
    texts = value if isinstance(value, list) and value else [value]
    if not all(type(text) is str for text in texts):
        raise ValueError(f"{key} cannot be {value!r}. It is a name in quotes, or a list of them")
    for position, text in enumerate(texts):
        if text in texts[:position]:
            raise ValueError(f"{key} has {text} twice")
    return tuple(map(Pattern, texts))


def _parse_dtype(name: object) -> DType:
    dtype = dtypes.BY_NAME.get(_DTYPE_ALIASES.get(str(name), str(name)))
    if dtype is None or not dtype.is_floating:
        floats = ", ".join(each.name for each in dtypes.BY_NAME.values() if each.is_floating)
        raise ValueError(f"to cannot be {name!r}. It is one of {floats}")
    return dtype


def _check_name_counts(rule: Rule) -> None:
    """Only `fuse` takes several names, and only `split` gives several."""
    for key, patterns, needs_several in [
        (rule.action, rule.patterns, rule.action == "fuse"),
        ("to", rule.to, rule.action == "split"),
    ]:
        if needs_several and len(patterns) < 2:
            raise ValueError(f"{key} takes a list of two or more names")
        if not needs_several and len(patterns) > 1:
            raise ValueError(f"{key} takes one name")
    if rule.ratio and len(rule.ratio) != len(rule.to):
        raise ValueError(f"ratio needs one number for each of the {len(rule.to)} names in to")


def _check_blanks(rule: Rule) -> None:
    source = rule.patterns[0]
    for other in rule.patterns:
        if set(other.blanks) != set(source.blanks):
            raise ValueError(f"{source} and {other} need the same blanks")
    for target in rule.to:
        unfilled = set(target.blanks) - set(source.blanks)
        if rule.action == "stack":
            _check_has_number(member=source, stack=target)
        elif rule.action == "unstack":
            _check_has_number(member=target, stack=source)
        elif unfilled:
            blank = "*" if min(unfilled).startswith("*") else min(unfilled)
            raise ValueError(f"{target} has a {blank} that {source} does not fill")


def _check_has_number(member: Pattern, stack: Pattern) -> None:
    has_one_more = len(member.blanks) == len(stack.blanks) + 1
    if not (has_one_more and set(stack.blanks) < set(member.blanks)):
        raise ValueError(f"{member} needs the blanks of {stack}, and one for the number")
