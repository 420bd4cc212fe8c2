"""Which module plays which role, from patterns of names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from elastic.phrases import listed
from elastic.runtime.errors import TrainingError

Plan = Mapping[str, str]

_NEEDS: dict[str, type[nn.Module]] = {
    "embedding": nn.Embedding,
    "layer": nn.Module,
    "column": nn.Linear,
    "row": nn.Linear,
    "headwise": nn.Module,
    "attention": nn.Module,
    "experts": nn.Module,
    "router": nn.Module,
    "last": nn.Module,
    "head": nn.Linear,
}
_FUSED = re.compile(r"column:([1-9][0-9]{0,2})")


class Role(NamedTuple):
    name: str
    module: nn.Module
    # How many equal weights are fused in it.
    parts: int = 1


class Roles(defaultdict[str, list[Role]]):
    """Each in the order of the model."""

    def __init__(self, model: nn.Module, plan: Plan, is_users: bool) -> None:
        super().__init__(list)
        if not isinstance(plan, Mapping):
            raise TrainingError(
                'a plan is a dict from names to roles, as in {"blocks.*": "layer"}.'
            )
        read = {pattern: _read_role(pattern, role) for pattern, role in plan.items()}
        unmatched = dict.fromkeys(plan)
        named = [*model.named_modules(remove_duplicate=False)][1:]
        for name, module in named:
            for pattern, (role, parts) in read.items():
                if _matches(pattern, name):
                    unmatched.pop(pattern, None)
                    self._add(role, Role(name, module, parts))
        if unmatched and is_users:
            raise TrainingError(
                f"the plan's pattern {next(iter(unmatched))!r} matches no module. A * stands for "
                f"one step of a name, and the model has {listed([name for name, _ in named])}."
            )

    def _add(self, role: str, found: Role) -> None:
        needed = _NEEDS[role]
        # A subclass may compute anything, and we replace that.
        if needed is not nn.Module and type(found.module).forward is not needed.forward:
            raise TrainingError(
                f"{found.name} is a {type(found.module).__module__}.{type(found.module).__name__},"
                f" and the role {role} needs a plain torch.nn.{needed.__name__}. Change the plan."
            )
        if not any(it.name == found.name for it in self[role][-1:]):
            self[role].append(found)


def _read_role(pattern: object, role: object) -> tuple[str, int]:
    if isinstance(pattern, str) and isinstance(role, str):
        if fused := _FUSED.fullmatch(role):
            return "column", int(fused[1])
        if role in _NEEDS:
            return role, 1
    raise TrainingError(f"the plan gives {pattern!r} the role {role!r}. Use {', '.join(_NEEDS)}.")


def _matches(pattern: str, name: str) -> bool:
    wanted, steps = pattern.split("."), name.split(".")
    return len(wanted) == len(steps) and all(map(fnmatchcase, steps, wanted))
