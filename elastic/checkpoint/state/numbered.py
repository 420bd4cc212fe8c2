"""Names the parameters of an optimizer that torch has saved under their numbers.

torch's `load_state_dict` pairs them with the optimizer's own by position, and so does this.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state.discovery import is_optimizer
from elastic.checkpoint.state.values import Key, Names
from elastic.formatting import count, listed


class Member(NamedTuple):
    """A parameter in a group of a live optimizer."""

    name: str
    # Its position among the parameters of the whole model, if this rank has a part of that.
    position: int | None
    trains: bool


Groups = list[list[Member]]


def is_numbered(saved: Any) -> bool:
    """Returns whether it is an optimizer's state dict with numbers for its parameters."""
    if not is_optimizer(saved):
        return False
    groups = [group.get("params") for group in saved["param_groups"] if isinstance(group, dict)]
    members = [member for group in groups if isinstance(group, list) for member in group]
    return bool(members) and all(type(member) is int for member in members)


def with_names(state: Any, key: Key, label: str, ranks: Sequence[Groups]) -> Any:
    """Returns a copy of `state` in which the optimizer at `key` is keyed by name.

    `ranks` has the live optimizer's groups on each rank, this one's first.
    """
    if key:
        copy: Any = list(state) if isinstance(state, list | tuple) else state.copy()
        copy[key[0]] = with_names(state[key[0]], key[1:], label, ranks)
        return tuple(copy) if isinstance(state, tuple) else copy

    saved_groups = state["param_groups"]
    for groups in ranks:
        if len(groups) != len(saved_groups):
            had = count(len(saved_groups), "group")
            _refuse(label, f"it was saved with {had}, and has {len(groups)}")
    name_of: dict[int, str] = {}
    named_groups = []
    for index, saved_group in enumerate(saved_groups):
        members = _whole_group(label, [groups[index] for groups in ranks])
        # A tied parameter that was given twice has one number.
        numbers = list(dict.fromkeys(saved_group["params"]))
        paired = members
        if len(members) != len(numbers):
            # The script that saved it may have left the frozen ones out.
            paired = [member for member in members if member.trains]
        if len(paired) != len(numbers):
            had = count(len(numbers), "parameter")
            _refuse(label, f"its group {index} was saved with {had}, and has {len(members)}")
        name_of.update(zip(numbers, (member.name for member in paired), strict=True))
        named_groups.append(saved_group | {"params": Names(member.name for member in members)})
    moments = {name_of.get(number, number): kept for number, kept in state["state"].items()}
    return state | {"state": moments, "param_groups": named_groups}


def _whole_group(label: str, ranks: list[list[Member]]) -> list[Member]:
    """Joins the ranks' parts of one group into the group that one process would have."""
    own = ranks[0]
    if all(members == own for members in ranks):
        return own
    by_position: dict[int, Member] = {}
    for members in ranks:
        positions = [member.position for member in members if member.position is not None]
        if len(positions) < len(members) or positions != sorted(positions):
            names = listed([member.name for member in members[:3]])
            why = f"the ranks have different parts of its group with {names}"
            _refuse(label, f"{why}, and that is not in the order of model.parameters()")
        for position, member in zip(positions, members, strict=True):
            by_position.setdefault(position, member)
    return [by_position[position] for position in sorted(by_position)]


def _refuse(label: str, why: str) -> NoReturn:
    raise CheckpointError(
        f"{label} was saved with numbers for its parameters, and they cannot be told apart: "
        f"{why}. Load it in one process, into an optimizer that is made as the saved one was, and "
        "save that with elastic.checkpoint.save, which keeps names."
    )
