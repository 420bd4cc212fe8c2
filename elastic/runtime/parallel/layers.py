"""What passes from one layer to the next: its first argument, and its result."""

from typing import Any

from elastic.collectives.group import Tensor
from elastic.runtime.errors import TrainingError


def checked(value: Any, name: str) -> Tensor:
    if not hasattr(value, "backward"):
        raise TrainingError(
            f"sp and pp need a layer to take one tensor as its first argument and to return one, "
            f"but {name} has a {type(value).__name__} there."
        )
    return value


def input_of(arguments: tuple[Any, ...], keywords: dict[str, Any], name: str) -> Tensor:
    return checked(next(iter((*arguments, *keywords.values())), None), name)


def with_input(
    new: Tensor, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if arguments:
        return (new, *arguments[1:]), keywords
    return (), keywords | {next(iter(keywords)): new}
