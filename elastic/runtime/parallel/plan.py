"""Applies a plan to a model: finds which module has which role, from patterns of names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from elastic.errors import TrainingError
from elastic.formatting import listed

# From a pattern of module names to a role. docs/guides/parallelism.md explains each role.
Plan = Mapping[str, str]
# torch's modules and Paddle's layers name their children and parameters with the same methods.
Module = Any

_ROLES = ("embedding", "layer", "column", "row", "headwise", "attention", "experts", "last", "head")
_FUSED_COLUMN = re.compile(r"column:([1-9][0-9]{0,2})")


class Role(NamedTuple):
    """A module to which the plan gives a role."""

    name: str
    module: Module
    # How many equal weights are fused in it, as the 3 of `column:3` says.
    fused: int = 1


class Roles(defaultdict[str, list[Role]]):
    """The modules that have each role, in the order of the model."""

    def __init__(self, model: Module, plan: Plan, *, is_user_plan: bool, extra_role: str) -> None:
        """Only a user's patterns must all match. `extra_role` is the framework's own."""
        super().__init__(list)
        if not isinstance(plan, Mapping):
            raise TrainingError(
                'a plan is a dict from names to roles, as in {"blocks.*": "layer"}.'
            )
        parsed = {pattern: _parse_role(pattern, role, extra_role) for pattern, role in plan.items()}
        unmatched = dict.fromkeys(plan)
        _root, *modules = model.named_modules(remove_duplicate=False)
        for name, module in modules:
            for pattern, (role, fused) in parsed.items():
                if _matches(pattern, name):
                    unmatched.pop(pattern, None)
                    # Two patterns may give one module the same role.
                    if not self[role] or self[role][-1].name != name:
                        self[role].append(Role(name, module, fused))
        if unmatched and is_user_plan:
            raise TrainingError(
                f"the plan's pattern {next(iter(unmatched))!r} matches no module. A * stands for "
                f"one step of a name, and the model has {listed([name for name, _ in modules])}."
            )

    def distinct(self, role: str) -> list[Role]:
        """Returns each module with that role once, even if it has several names."""
        return list({found.module: found for found in self[role]}.values())


def _parse_role(pattern: object, role: object, extra_role: str) -> tuple[str, int]:
    """Returns the role's name, and its number of fused weights."""
    known = (*_ROLES, extra_role)
    if isinstance(pattern, str) and isinstance(role, str):
        if fused := _FUSED_COLUMN.fullmatch(role):
            return "column", int(fused[1])
        if role in known:
            return role, 1
    raise TrainingError(f"the plan gives {pattern!r} the role {role!r}. Use {', '.join(known)}.")


def _matches(pattern: str, name: str) -> bool:
    wanted = pattern.split(".")
    steps = name.split(".")
    return len(wanted) == len(steps) and all(map(fnmatchcase, steps, wanted))
