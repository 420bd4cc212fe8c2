"""Refuses a loop over `step.batches` whose loss depends on that of earlier micro-batches.

The script's own code cannot be run again, as a `loss_fn` can. So its source says which variables
one micro-batch leaves for the next one's loss, and their values say whether it really does.
"""

import ast
from collections import deque
from collections.abc import Mapping
from typing import Any

from elastic.errors import TrainingError
from elastic.runtime.grad.sync import MODEL_ATTRIBUTE
from elastic.runtime.loop.analysis.variable_flow import (
    MISSING,
    Origins,
    Source,
    Variable,
    VariableFlow,
    find_running_loop,
    members_of,
)
from elastic.runtime.recovery.state.contents import is_model

# Methods that fill a tensor, whatever it held.
_OVERWRITES = {"copy_", "set_value", "zero_", "fill_", "normal_", "uniform_", "bernoulli_"}


class CriterionWatch:
    """Watches the `for` statement that is asking for its first micro-batch."""

    def __init__(self, *, is_first_step: bool) -> None:
        self._loop = find_running_loop()
        # The first pass may only move a tensor to the device, or cast it.
        self._is_first_pass = is_first_step
        self._compared: set[Variable | Source] = set()
        self._digests = self._carried()

    def check(self) -> None:
        """Follows each micro-batch."""
        before = self._digests
        self._digests = self._carried() if before else {}
        for variable, digest in self._digests.items():
            has_changed = before.get(variable, digest) != digest
            if has_changed and (variable in self._compared or not self._is_first_pass):
                raise TrainingError(
                    f"the loop over step.batches changes {variable.label}, and the next "
                    "micro-batch's loss depends on it, so each would need those of other ranks to "
                    "have run first. Only read such state in that loop, and update it between "
                    "steps, in the same way on every rank."
                )
        self._is_first_pass = False

    def _carried(self) -> dict[Variable, object]:
        """Returns a digest of each variable that a pass may leave for the next one's loss."""
        if self._loop is None:
            return {}
        flow = _LossFlow(self._loop.frame, kept_ids=set())
        flow.run_pass(self._loop.node)
        self._compared = flow.compared
        return {
            variable: _digest(variable.value)
            for variable in flow.differentiated
            if isinstance(variable, Variable) and flow.is_carried(variable)
        }


class _LossFlow(VariableFlow):
    """Also follows a criterion's `forward`, and changes to tensors in place."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # The origins of what the script calls `backward` on.
        self.differentiated: set[Variable | Source] = set()
        self._accumulated: set[Variable] = set()

    def is_carried(self, variable: Variable) -> bool:
        """Not one that is set afresh under a condition, which likely also guards its use."""
        is_always_set = variable not in self.origins.get(variable, {variable})
        return is_always_set or variable in self._accumulated

    def _trusts_flags(self) -> bool:
        # It reads the loop again for each micro-batch.
        return True

    def _assign(self, target: ast.expr | None, origins: Origins) -> None:
        match target:
            case ast.Attribute(tensor, "data"):
                self._assign(tensor, origins)
            case ast.Subscript(tensor, index) if not self._find(target):
                self._assign(tensor, origins | self._evaluate(index))
            case _:
                variable = self._find(target)
                # The tests count for `if value > maximum: maximum = value`.
                if variable and variable in origins | (self._scope.tests & self.compared):
                    self._accumulated.add(variable)
                super()._assign(target, origins)

    def _call(self, node: ast.Call) -> Origins:
        origins = super()._call(node)
        match node.func:
            case ast.Attribute(_, "backward"):
                self.differentiated |= origins
            case ast.Attribute(tensor, method) if method in _OVERWRITES:
                origins = self._evaluate_all(node.args)
                self._assign(tensor, origins)
            case ast.Attribute(tensor, method) if method.endswith("_") and "__" not in method:
                self._assign(tensor, origins)
        return origins

    def _find_function(self, callee: ast.expr) -> tuple[object, object]:
        value = self._value_of(callee)
        if value is MISSING or not is_model(value):
            return super()._find_function(callee)
        # A model on the mesh has a review of its own.
        if MODEL_ATTRIBUTE in members_of(value):
            return None, value
        return self._method_of(value, "forward"), value

    def _members_of(self, owner: object) -> Mapping[str, Any]:
        members = members_of(owner)
        if not is_model(owner) or MODEL_ATTRIBUTE in members:
            return members
        return {**members, **dict(owner.named_children()), **members.get("_buffers", {})}  # type: ignore[attr-defined]


def _digest(value: Any) -> object:
    """Returns something that changes with a number, a tensor or a list, and else None."""
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, list | set | deque):
        return list(map(id, value))
    if hasattr(type(value), "shape") and hasattr(type(value), "sum"):
        return list(value.shape), repr(value.sum().item())
    return None
