"""Finds where a sharded trial first differs from an unsharded one, and suggests a fix."""

from math import isclose, prod, sqrt

from elastic.collectives.group import Tensor
from elastic.runtime.loop.analysis.partial_values import ShardedHook
from elastic.runtime.parallel.check import side_outputs
from elastic.runtime.parallel.check.checked_model import (
    CheckedModel,
    is_inside,
    roles_inside,
    user_hooks_of,
)
from elastic.runtime.parallel.check.trials import TrialResult

# Relative to the root mean square. Rounding alone flips a few ReLUs of a large layer.
_TOLERANCE = 5e-3
_TOLERANCE_IN_16_BITS = 0.2
# A gradient that is zero in theory, as that of the keys' bias, is all rounding. Differences of
# less than this share of the tolerance, relative to the unit's largest gradient, do not count.
_FLOOR = 2e-3
_FLOOR_IN_16_BITS = 0.05
QUOTED_ERROR_LENGTH = 300


class Comparison:
    """Compares one unit's sharded trial (`found`) with its unsharded one (`expected`)."""

    def __init__(
        self,
        sharded: CheckedModel,
        unit: str,
        *,
        expected: TrialResult,
        found: TrialResult,
        is_upcast: bool,
    ) -> None:
        self._sharded = sharded
        self._unit = unit
        self._expected = expected
        self._found = found
        self._tolerance = _TOLERANCE if is_upcast else _TOLERANCE_IN_16_BITS
        self._floor = _FLOOR if is_upcast else _FLOOR_IN_16_BITS

    def sharded_results(self) -> set[str]:
        """Returns the paths of later results with another shape, such as attention weights."""
        pairs = enumerate(zip(self._expected.results, self._found.results, strict=False))
        return {
            side_outputs.result_path(self._unit, index)
            for index, (expected, found) in pairs
            if index and list(expected.shape) != list(found.shape)
        }

    def sharded_hooks(self) -> list[ShardedHook]:
        """Returns the script's hooks on modules that take or give another shape when sharded."""
        found = []
        for name, module in self._sharded.modules_of(self._unit).items():
            whole = self._expected.shapes.get(name, [])
            pairs = zip(whole, self._found.shapes.get(name, []), strict=False)
            sharded = [expected != own for expected, own in pairs]
            if name and name == self._unit:
                sharded = [self._sharded.mesh.sp > 1] * 2
            if any(sharded):
                hooks = user_hooks_of(self._sharded.framework, module)
                found += [ShardedHook(hook, name, module, sharded) for hook in hooks]
        return found

    def side_output_sizes(self) -> dict[str, float | None]:
        """Returns each side output's size by path, or None if sharding has changed its shape."""
        sizes: dict[str, float | None] = {}
        for path, found in self._found.side_outputs.items():
            pairs = zip(self._expected.side_outputs.get(path, ()), found, strict=False)
            is_whole = all(list(whole.shape) == list(sharded.shape) for whole, sharded in pairs)
            sizes[path] = sum(map(self._size, found)) if is_whole else None
        return sizes

    def problem_with_results(self) -> str | None:
        """Returns a message if a result differs."""
        ignored = self.sharded_results()
        pairs = enumerate(zip(self._expected.results, self._found.results, strict=False))
        for index, (expected, found) in pairs:
            if side_outputs.result_path(self._unit, index) in ignored:
                continue
            if self._differ(expected, found):
                name = self._first_module_that_differs()
                fix = _advice(self._sharded, name)
                return f"{name or 'the model'} gives another result than when unsharded. {fix}"
        return None

    def problems_with_gradients(self) -> dict[str, str]:
        """Returns a message for each parameter or input that differs, in backward's order."""
        expected = self._expected.gradients
        found = self._found.gradients
        floor = self._floor * max(map(self._size, expected.values()), default=0.0)
        shardings = {sharding.name: sharding for sharding in self._sharded.shardings.values()}
        differing = [
            name
            for name in reversed(expected)
            if name in found and self._differ(expected[name], found[name], floor)
        ]
        problems = {}
        # An input's gradient says least about the cause.
        for name in sorted(differing, key=lambda name: name not in shardings):
            owner = name.rpartition(".")[0] if name in shardings else self._unit
            fix = _advice(self._sharded, owner)
            tp = self._sharded.context.tp
            if tp and name in shardings and not shardings[name].tp_split:
                fix = self._advice_on_headwise(name, shardings[name].is_headwise, tp.size) or fix
            problems[name] = f"{name} gets another gradient than when unsharded. {fix}"
        return problems

    def _advice_on_headwise(self, name: str, is_headwise: bool, size: int) -> str | None:
        """Advises by the factor that the gradient is off, which tells a sum from a mean."""
        owner = name.rpartition(".")[0]
        expected = self._expected.gradients[name]
        found = self._found.gradients[name]
        if is_headwise and not self._differ(expected * size, found):
            return f"It is not between a column and a row, so take the role headwise from {owner}."
        if is_headwise or self._differ(expected, found * size):
            return None
        has_parts = any(
            is_inside(linear.name, owner) and linear.name != owner
            for linear in self._sharded.linears
        )
        if has_parts or not owner:
            return (
                "It is used between a column and a row. Move it into a module of its own, and give "
                "that the role headwise."
            )
        return f"It is used between a column and a row, so give {owner} the role headwise."

    def _first_module_that_differs(self) -> str:
        """Returns its name. Results that tp shards have other shapes, and are skipped."""
        sp = self._sharded.context.sp
        traces = zip(self._expected.trace, self._found.trace, strict=False)
        for (name, expected), (other_name, found) in traces:
            if name != other_name:
                break
            if sp and expected.ndim == found.ndim > 1 and expected.shape[1] > found.shape[1]:
                expected = sp.local_shard(expected, 1)
            if list(expected.shape) == list(found.shape) and self._differ(expected, found):
                return name
        return self._unit

    def _differ(self, expected: Tensor, found: Tensor, floor: float = 0.0) -> bool:
        if list(expected.shape) != list(found.shape):
            return True
        if not expected.is_floating_point():
            return False
        finite = self._sharded.framework.finite
        error = self._size(finite(found) - finite(expected))
        return error > self._tolerance * (self._size(expected) + floor)

    def _size(self, tensor: Tensor) -> float:
        """Returns the root mean square."""
        count = prod(tensor.shape)
        if not count or not tensor.is_floating_point():
            return 0.0
        squares = float(self._sharded.framework.finite(tensor).square().sum())
        return sqrt(squares / count)


def sharded_side_outputs(sizes: list[dict[str, float | None]]) -> set[str]:
    """Returns the paths on whose size the ranks of tp and sp disagree.

    They agree on a whole tensor to the last digits.
    """
    paths = set()
    for path in set().union(*sizes):
        found = [of_rank[path] for of_rank in sizes if path in of_rank]
        known = [size for size in found if size is not None]
        if len(known) < len(found) or not isclose(min(known), max(known), rel_tol=1e-6):
            paths.add(path)
    return paths


def problem_with_error(sharded: CheckedModel, name: str, error: Exception) -> str:
    """Returns the message for a module that raises only when it is sharded."""
    reason = str(error).strip().partition("\n")[0][:QUOTED_ERROR_LENGTH].rstrip(".")
    return (
        f"{name or 'the model'} runs unsharded, but raises {type(error).__name__} when sharded: "
        f"{reason}. {_advice(sharded, name)}"
    )


def _advice(sharded: CheckedModel, name: str) -> str:
    """Returns the likely fix for a difference that shows at that module."""
    sentences = []
    if sharded.linears:
        scope = name
        while scope and len(roles_inside(sharded.linears, scope)) < 2:
            scope = scope.rpartition(".")[0]
        if fused := _advice_on_fused(sharded, scope):
            return fused
        sentences.append(
            "With tp, a rank has only some features between a column and its row: take sizes from "
            f"the tensor there and combine no heads, or take the roles column and row out of "
            f"{scope or 'the plan'}."
        )
    elif sharded.mesh.tp > 1:
        sentences.append("With tp, use the weight of an embedding or a head only by calling it.")
    if sharded.mesh.sp > 1:
        sentences.append(
            "With sp, a rank has only some tokens in the layers: only a module with the role "
            "attention may look at positions or across tokens, as batch statistics do. Give the "
            "role to the module that does, or leave sp out of the mesh."
        )
    if sharded.mesh.ep > 1:
        sentences.append(
            "With ep, a module with the role experts has only some of them, and gets one choice "
            "of weight 1 for each token: it must take their number from its weights, and only "
            "multiply by the choices' weights."
        )
    return " ".join(sentences)


def _advice_on_fused(sharded: CheckedModel, scope: str) -> str | None:
    """Suggests `column:N` for a lone column that is N times as wide as its row."""
    nearby = [linear for linear in sharded.linears if is_inside(linear.name, scope)]
    # They alternate with the rows in the model, so each row goes with the column of its number.
    columns = [linear for linear in nearby if linear.role == "column"]
    rows = [linear for linear in nearby if linear.role == "row"]
    if len(columns) != len(rows):
        return None
    for column, row in zip(columns, rows, strict=True):
        fused, rest = divmod(column.features, row.features)
        if fused and not rest and fused != column.fused:
            role = f"column:{fused}" if fused > 1 else "column"
            return (
                f"{column.name} gives {column.features} features and {row.name} takes "
                f"{row.features}, so the first likely needs the role {role}."
            )
    return None
