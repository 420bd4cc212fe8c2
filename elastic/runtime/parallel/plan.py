"""Which module plays which role, from patterns of names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from elastic.errors import TrainingError
from elastic.formatting import listed

Plan = Mapping[str, str]
# torch's modules and Paddle's layers name their parts and parameters with the same methods.
Module = Any

_ROLES = (
    *("embedding", "layer", "column", "row", "headwise"),
    *("attention", "experts", "last", "head"),
)
_FUSED = re.compile(r"column:([1-9][0-9]{0,2})")


class Role(NamedTuple):
    name: str
    module: Module
    # How many equal weights are fused in it.
    parts: int = 1


class Roles(defaultdict[str, list[Role]]):
    """Each in the order of the model."""

    def __init__(self, model: Module, plan: Plan, is_user_plan: bool, extra: str) -> None:
        """`extra` is the role that only this framework has."""
        super().__init__(list)
        if not isinstance(plan, Mapping):
            raise TrainingError(
                'a plan is a dict from names to roles, as in {"blocks.*": "layer"}.'
            )
        read = {pattern: _read_role(pattern, role, extra) for pattern, role in plan.items()}
        unmatched = dict.fromkeys(plan)
        named = [*model.named_modules(remove_duplicate=False)][1:]
        for name, module in named:
            for pattern, (role, parts) in read.items():
                if _matches(pattern, name):
                    unmatched.pop(pattern, None)
                    self._add(role, Role(name, module, parts))
        if unmatched and is_user_plan:
            raise TrainingError(
                f"the plan's pattern {next(iter(unmatched))!r} matches no module. A * stands for "
                f"one step of a name, and the model has {listed([name for name, _ in named])}."
            )

    def distinct(self, role: str) -> list[Role]:
        """A module that has several names comes once."""
        return list({it.module: it for it in self[role]}.values())

    def _add(self, role: str, found: Role) -> None:
        if not any(it.name == found.name for it in self[role][-1:]):
            self[role].append(found)


def _read_role(pattern: object, role: object, extra: str) -> tuple[str, int]:
    known = (*_ROLES, extra)
    if isinstance(pattern, str) and isinstance(role, str):
        if fused := _FUSED.fullmatch(role):
            return "column", int(fused[1])
        if role in known:
            return role, 1
    raise TrainingError(f"the plan gives {pattern!r} the role {role!r}. Use {', '.join(known)}.")


def _matches(pattern: str, name: str) -> bool:
    wanted = pattern.split(".")
    steps = name.split(".")
    return len(wanted) == len(steps) and all(map(fnmatchcase, steps, wanted))
