"""Keeps the files in `--checkpoint-dir` by which the nodes of an embedded coordinator meet.

In its folder `.nodes`, each voter has a file with its address, and the first and the last
generation that it has announced there. A new node finds the job by those, and they prove that the
voters share the folder. A *claim* is a proposal that the witness has voted for: see
`rendezvous/coordinator/quorum.py`.

Storage may hang, so a launcher runs this as `python -m elastic.snapshot.persist.witness REQUEST`.
The request, and the answer on standard output, are JSON.
"""

import contextlib
import errno
import hashlib
import itertools
import json
import logging
import os
import secrets
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elastic import logs, mounts

if TYPE_CHECKING:
    from elastic.checkpoint.storage.filesystem import StoragePath

# By name, since this may run as `__main__`.
log = logging.getLogger("elastic.snapshot.persist.witness")

FOLDER = ".nodes"
_NODE_SUFFIX = ".node"
_NODE_FIELDS = {"id", "job", "run", "since", "number", "time", "can_claim"}
_NODES_KEPT = 64
_NODES_LISTED = 20
_LONGEST_FILE = 4096
# Without hard links there is no way to create a whole file exclusively.
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK)
NOT_SHARED = "--checkpoint-dir is no witness, since they are not known to share it"
NOT_THE_SAME = "--checkpoint-dir, which is the witness, has lost this job's files"
TAKEN = "they have claimed the next generation in --checkpoint-dir"

# What `json` reads: a node's file, or a `VoterSet`.
Fields = dict[str, Any]


def announce(directory: str, node: Fields) -> bool:
    """Writes a node's file, and removes the oldest. Returns whether the folder can take claims."""
    folder = _open_folder(directory)
    folder.make_folder()
    can_claim = folder.is_local and _has_links(folder)
    earlier = _read_local_node(Path(folder.path), node["id"]) if folder.is_local else None
    since = earlier["since"] if earlier else node["number"]
    fields = node | {"can_claim": can_claim, "since": since}
    (folder / f"{node['id']}{_NODE_SUFFIX}").replace_with(json.dumps(fields).encode())
    if len(folder.names()) > 2 * _NODES_KEPT:
        for old in _read_nodes(folder)[_NODES_KEPT:]:
            (folder / f"{old['id']}{_NODE_SUFFIX}").remove()
    return can_claim


def list_nodes(directory: str, job: str) -> list[Fields]:
    """Returns the files of the job's nodes that were written last."""
    nodes = _read_nodes(_open_folder(directory))
    return [node for node in nodes if node["job"] == job][:_NODES_LISTED]


def claim(
    directory: str,
    *,
    run: str,
    asker: Fields,
    proposal: Fields,
    known: list[Fields],
    outvoted_in: list[Fields],
) -> Fields:
    """Asks the witness to vote for a proposal, whose coordinator knows of the sets in `known`.

    `asker` has this node's `id`, and the first number that it has `announced` for those, if any.
    Returns a `refusal`, which is empty if the witness agrees, the claims that are `unknown`, and
    whether this node `has_withdrawn` its file.
    """
    folder = Path(directory, FOLDER)
    is_url = "://" in directory

    def is_shared() -> bool:
        return not is_url and all(_is_shared(folder, run, of) for of in outvoted_in)

    if outvoted_in and not is_shared():
        return _answer(NOT_SHARED)
    if is_url:
        return _answer()
    can_claim = True
    if asker["announced"] is not None:
        own = _read_local_node(folder, asker["id"])
        if own is None or own["since"] > asker["announced"]:
            # Its mount may have dropped, while a rival still has the real one.
            return _answer(NOT_THE_SAME)
        # If not, its file already tells every rival that the folder is no witness.
        can_claim = own["can_claim"]

    has_withdrawn = False
    try:
        folder.mkdir(exist_ok=True)
        unknown = _unknown_claims(folder, run, proposal=proposal, known=known, append=can_claim)
    except OSError as error:
        if outvoted_in:
            raise
        # A full disk must not stop a majority. Without this file, the folder is no rival's witness.
        log.debug("cannot claim in %s: %s", folder, error)
        (folder / f"{asker['id']}{_NODE_SUFFIX}").unlink(missing_ok=True)
        has_withdrawn = True
        unknown = _unknown_claims(folder, run, proposal=proposal, known=known, append=False)
    if unknown:
        return _answer(TAKEN, unknown=unknown, has_withdrawn=has_withdrawn)
    # A majority withdraws before it looks for claims, so one of the two sees the other.
    if outvoted_in and not is_shared():
        return _answer(NOT_SHARED)
    return _answer(has_withdrawn=has_withdrawn)


def _answer(
    refusal: str = "", *, unknown: Sequence[Fields] = (), has_withdrawn: bool = False
) -> Fields:
    return {"refusal": refusal, "unknown": list(unknown), "has_withdrawn": has_withdrawn}


def _is_shared(folder: Path, run: str, voter_set: Fields) -> bool:
    """Whether each voter has had its file here since that set was proposed, so this is no copy."""
    for voter in voter_set["voters"]:
        if voter["id"] in voter_set["gone"]:
            continue
        node = _read_local_node(folder, voter["id"])
        if node is None or not node["can_claim"] or node["run"] != run:
            return False
        if not node["since"] <= voter_set["number"] <= node["number"]:
            return False
    return True


def _unknown_claims(
    folder: Path, run: str, *, proposal: Fields, known: list[Fields], append: bool
) -> list[Fields]:
    """Returns the claims that a proposal does not reckon with. If there are none, may add it."""
    prefix = hashlib.sha256(run.encode()).hexdigest()[:16]
    unknown: list[Fields] = []
    for index in itertools.count():
        path = folder / f"{prefix}-{index}.claim"
        if not mounts.exists(str(path)):
            if unknown or not append:
                break
            is_ours = _create(path, json.dumps(proposal).encode())
            if is_ours:
                break
        try:
            earlier = json.loads(_read(path))
        except ValueError:
            raise OSError(0, f"{path} is damaged") from None
        if not is_accounted_for(earlier, proposal, known):
            unknown.append(earlier)
    return unknown


def is_accounted_for(earlier: Fields, proposal: Fields, known: list[Fields]) -> bool:
    """Whether the proposal's coordinator has made an earlier claim itself, or reckons with it."""
    started = max((other["number"] for other in known if other["started"]), default=0)
    is_own = earlier["ticket"].rpartition("/")[0] == proposal["ticket"].rpartition("/")[0]
    is_known = any(other["ticket"] == earlier["ticket"] for other in known)
    return is_own or is_known or earlier["number"] <= started


def _create(path: Path, data: bytes) -> bool:
    """Creates a whole file, unless it exists. On NFS too, only one node's link succeeds."""
    staged = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with staged.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.link(staged, path)
    except FileExistsError:
        return False
    finally:
        staged.unlink(missing_ok=True)
    return True


def _has_links(folder: "StoragePath") -> bool:
    probe = folder / f".{secrets.token_hex(8)}.partial"
    link = folder / f".{secrets.token_hex(8)}.link"
    with probe.writing():
        pass
    try:
        os.link(probe.path, link.path)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        log.debug("%s cannot be a witness: %s", folder, error)
        return False
    finally:
        probe.remove()
    link.remove()
    return True


def _read_nodes(folder: "StoragePath") -> list[Fields]:
    """Returns the nodes' files, the newest first."""
    nodes = []
    for name in folder.names():
        if name.endswith(_NODE_SUFFIX):
            # Another node may be removing it.
            with contextlib.suppress(FileNotFoundError):
                nodes.append(_parse_node((folder / name).read(_LONGEST_FILE)))
    return sorted(filter(None, nodes), key=lambda node: node["time"], reverse=True)


def _read_local_node(folder: Path, node_id: str) -> Fields | None:
    try:
        return _parse_node(_read(folder / f"{node_id}{_NODE_SUFFIX}"))
    except FileNotFoundError:
        return None


def _read(file: Path) -> bytes:
    return mounts.uncached(lambda path: Path(path).read_bytes(), str(file))


def _parse_node(data: bytes) -> Fields | None:
    """Returns None for a damaged file."""
    try:
        node = json.loads(data)
    except ValueError as error:
        log.debug("passing over a node's file: %s", error)
        return None
    return node if isinstance(node, dict) and node.keys() >= _NODE_FIELDS else None


def _open_folder(directory: str) -> "StoragePath":
    # Late, since it brings NumPy along, and a job that waits for a claim is not training.
    from elastic.checkpoint.storage.filesystem import storage_path

    return storage_path(directory) / FOLDER


def main(text: str) -> None:
    logs.configure()
    request = json.loads(text)
    actions: dict[str, Callable[..., object]] = {
        "announce": announce,
        "list_nodes": list_nodes,
        "claim": claim,
    }
    try:
        answer = actions[request.pop("action")](**request)
    except OSError as error:
        sys.exit(error.strerror or str(error))
    print(json.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
