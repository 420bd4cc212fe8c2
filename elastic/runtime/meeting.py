"""The ranks compare their set-ups through the store, before they make any process group.

Ranks on different back ends would wait for each other until the timeout, and replicas that are
updated by different releases would drift apart.
"""

import json
import logging
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from elastic import installed
from elastic.checkpoint.sync import AbsentError, StoreByteGather
from elastic.collectives.store import MEETING_KEY, Store
from elastic.errors import MismatchError, TrainingError
from elastic.formatting import count, listed, name_ranks, seconds
from elastic.membership import Membership
from elastic.runtime.devices import missing_device

log = logging.getLogger(__name__)

# In the launcher's scratch folder: what this node last trained with, and in which generation.
_RECORD = "set-up.json"
# How long a rank that is in order waits for its launcher to stop it.
_STOP_TIMEOUT = 60.0
_DEVICE = "device"
_MESH = "mesh"
# Read on import, so that a warm worker tells of the code that it runs, and need not search.
_OUR_VERSION = installed.find_versions("elastic-run").get("elastic-run", "(not installed)")


@dataclass(frozen=True)
class Setup:
    """What a rank is about to train with."""

    framework: str
    version: str
    # The kind, such as `cuda`, and the product's name.
    device: str
    device_model: str
    # The `backend=` of `elastic.init`, and its version if it does not come with the framework.
    library: str
    library_version: str
    # The back end of the default process group, which the script may have made.
    default_group: str
    # Returns the driver's words for why there is no device, or "" if there is one.
    why_no_device: Callable[[], str]


Meet = Callable[[Store, Setup], None]


@dataclass(frozen=True)
class _Rank:
    """What a rank tells the others. Equal on a node, so that a thousand ranks send little."""

    host: str
    # By what a message calls each thing. The first must be equal, and the others may differ.
    required: dict[str, str]
    tolerated: dict[str, str]
    # The last generation in which its node agreed with the job, or 0, and on what.
    last_generation: int
    last_required: dict[str, str]


def meet(store: Store, setup: Setup, *, member: Membership, mesh: str, timeout: float) -> None:
    """Returns once all ranks have come, and raises if they cannot train together."""
    last_generation, last_required = _read_record(member)
    if last_required.get(_DEVICE, "cpu") != "cpu":
        _check_has_device(setup, f"it had one in generation {last_generation}")
    own = _Rank(
        host=socket.gethostname(),
        required=_required(setup, mesh),
        tolerated=_tolerated(setup),
        last_generation=last_generation,
        last_required=last_required,
    )
    ranks = _gather(store, own, member, timeout) if member.world_size > 1 else [own]
    if any(rank.required != own.required for rank in ranks):
        _refuse(ranks, setup, member)
    if member.rank == 0:
        _warn_of_differences(ranks)
    _write_record(member, own.required)


def _required(setup: Setup, mesh: str) -> dict[str, str]:
    # A difference may follow from one before it, so only the first is named.
    return {
        _DEVICE: setup.device,
        "back end": setup.library,
        "default process group": setup.default_group,
        "framework": f"{setup.framework} {_minor_release(setup.version)}",
        "back end version": setup.library_version,
        "Elastic version": _minor_release(_OUR_VERSION),
        _MESH: mesh,
    }


def _tolerated(setup: Setup) -> dict[str, str]:
    return {
        "device model": setup.device_model,
        "framework": f"{setup.framework} {setup.version}",
        "Elastic version": _OUR_VERSION,
    }


def _minor_release(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _gather(store: Store, own: _Rank, member: Membership, timeout: float) -> list[_Rank]:
    gather = StoreByteGather(store, member.rank, member.world_size, name="elastic-meeting")
    store.set(MEETING_KEY, "")
    try:
        messages = gather.all_gather(json.dumps(vars(own)).encode(), timeout)
    except AbsentError as absent:
        raise TimeoutError(
            f"{name_ranks(absent.ranks)} did not come within {seconds(timeout)}. Every rank must "
            "call elastic.init()."
        ) from None
    distinct = {message: _parse(json.loads(message)) for message in set(messages)}
    return [distinct[message] for message in messages]


def _parse(fields: dict[str, Any]) -> _Rank:
    """Leaves out what a later release may add, so that its version can still be named."""
    return _Rank(**{name: fields[name] for name in _Rank.__annotations__})


def _choose_reference(ranks: Sequence[_Rank]) -> int:
    """Returns a rank that has the job's set-up, from which others are said to differ.

    That is what the job last trained with, so no number of newcomers can displace its members.
    Failing that, a device counts, then having been a member, then most ranks, then the lowest rank.
    """
    member = max(ranks, key=lambda rank: rank.last_generation)
    votes = Counter(tuple(rank.required.values()) for rank in ranks)

    def standing(index: int) -> tuple[bool, bool, bool, int]:
        required = ranks[index].required
        has_device = required[_DEVICE] != "cpu"
        # The mesh changes with the job's size.
        is_unchanged = required == member.last_required | {_MESH: required[_MESH]}
        was_member = ranks[index].last_generation == member.last_generation
        return is_unchanged, has_device, was_member, votes[tuple(required.values())]

    return max(range(len(ranks)), key=standing)


def _refuse(ranks: Sequence[_Rank], setup: Setup, member: Membership) -> NoReturn:
    """Raises this rank's error. The launcher sets aside the nodes of those that differ."""
    reference = _choose_reference(ranks)
    wanted = ranks[reference].required
    differing = [index for index, rank in enumerate(ranks) if rank.required != wanted]
    if member.rank not in differing:
        if member.has_launcher:
            # An error from here could reach the coordinator first, and be blamed on the script.
            time.sleep(_STOP_TIMEOUT)
        raise TrainingError(_describe(ranks, differing[0], reference))
    if wanted[_DEVICE] != "cpu":
        _check_has_device(setup, f"rank {reference} on {ranks[reference].host} has one")
    raise MismatchError(_describe(ranks, member.rank, reference))


def _check_has_device(setup: Setup, reason: str) -> None:
    """Raises `DeviceError` if this rank is on the CPU for want of a device."""
    cause = setup.why_no_device() if setup.device == "cpu" else ""
    if cause:
        raise missing_device(reason, framework=f"{setup.framework} {setup.version}", cause=cause)


def _describe(ranks: Sequence[_Rank], index: int, reference: int) -> str:
    has = ranks[index].required
    wanted = ranks[reference].required
    name = next(name for name in wanted | has if has.get(name) != wanted.get(name))
    alike = sum(rank.required == wanted for rank in ranks) - 1
    others = f", like {count(alike, 'other rank')}" if alike else ""
    return (
        f"rank {index} on {ranks[index].host} has the {name} {has.get(name)}, but rank {reference} "
        f"on {ranks[reference].host} has {wanted.get(name)}{others}. Give every node the same "
        "packages, devices and arguments of elastic.init(), and start its launcher again."
    )


def _warn_of_differences(ranks: Sequence[_Rank]) -> None:
    for name in ranks[0].tolerated:
        hosts = {rank.tolerated.get(name): rank.host for rank in ranks}
        if len(hosts) > 1:
            values = listed([f"{value} on {host}" for value, host in hosts.items()])
            log.warning("the ranks differ in their %s, and may round differently: %s", name, values)


def _read_record(member: Membership) -> tuple[int, dict[str, str]]:
    if not member.scratch:
        return 0, {}
    try:
        generation, required = json.loads(Path(member.scratch, _RECORD).read_bytes())
    except (OSError, ValueError) as error:
        log.debug("this node has not trained in the job yet: %s", error)
        return 0, {}
    return generation, required


def _write_record(member: Membership, required: dict[str, str]) -> None:
    if not member.scratch:
        return
    path = Path(member.scratch, _RECORD)
    unfinished = path.with_name(f"{_RECORD}.{os.getpid()}")
    try:
        unfinished.write_text(json.dumps([member.generation, required]), encoding="utf-8")
        unfinished.replace(path)
    except OSError as error:
        # A worker in a container may not see its launcher's folder.
        log.debug("cannot record what this node trains with: %s", error)
