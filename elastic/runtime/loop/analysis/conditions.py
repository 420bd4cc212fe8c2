"""Tells from their source whether one `if` statement's test implies another's."""

import ast
from collections.abc import Callable


def implies(test: ast.expr, other: ast.expr, value_of: Callable[[ast.AST], object]) -> bool:
    """Returns whether `other` is sure to hold if `test` does, given the same variables."""
    if ast.dump(test) == ast.dump(other):
        # A call, as of `random`, may give another answer.
        calls = (node for node in ast.walk(test) if isinstance(node, ast.Call))
        return all(ast.unparse(call.func) == "len" for call in calls)
    match test, other:
        case _, ast.BoolOp(ast.And(), parts):
            return all(implies(test, part, value_of) for part in parts)
        case ast.BoolOp(ast.Or(), parts), _:
            return all(implies(part, other, value_of) for part in parts)
        case ast.BoolOp(ast.And(), parts), _ if any(implies(p, other, value_of) for p in parts):
            return True
        case _, ast.BoolOp(ast.Or(), parts):
            return any(implies(test, part, value_of) for part in parts)
    counter, period = _period_of(test, value_of)
    other_counter, other_period = _period_of(other, value_of)
    return bool(period and other_period) and counter == other_counter and period % other_period == 0


def reads(test: ast.expr, target: ast.expr) -> bool:
    """Returns whether the test names what an assignment to that target changes."""
    name = ast.unparse(target)
    parts = (node for node in ast.walk(test) if isinstance(node, type(target)))
    return any(ast.unparse(part) == name for part in parts)


def _period_of(test: ast.expr, value_of: Callable[[ast.AST], object]) -> tuple[str, int]:
    """Returns the counter and the period of `counter % period == 0`, and else a period of 0."""
    match test:
        case ast.Compare(ast.BinOp(counter, ast.Mod(), divisor), [ast.Eq()], [ast.Constant(0)]):
            period = divisor.value if isinstance(divisor, ast.Constant) else value_of(divisor)
            if type(period) is int and implies(counter, counter, value_of):
                return ast.dump(counter), period
    return "", 0
