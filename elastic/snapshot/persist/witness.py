"""Keeps the files in `--checkpoint-dir` by which the nodes of an embedded coordinator meet.

In its folder `.nodes`, each voter has a file with its address and the last generation that was
proposed to it. A new node finds the job by those, and they prove that the voters share the folder.
A *claim* is a proposal that the witness has voted for: see `rendezvous/coordinator/quorum.py`.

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
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elastic import logs

if TYPE_CHECKING:
    from elastic.checkpoint.storage.filesystem import StoragePath

# By name, since this may run as `__main__`.
log = logging.getLogger("elastic.snapshot.persist.witness")

FOLDER = ".nodes"
_NODE_SUFFIX = ".node"
_NODE_FIELDS = {"id", "job", "run", "number", "time", "can_claim"}
_NODES_KEPT = 64
_NODES_LISTED = 20
_LONGEST_FILE = 4096
# Without hard links there is no way to create a whole file exclusively.
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK)
NOT_SHARED = "--checkpoint-dir is no witness, since they are not known to share it"
TAKEN = "they have claimed the next generation in --checkpoint-dir"

# What `json` reads: a node's file, or a `VoterSet`.
Fields = dict[str, Any]


def announce(directory: str, node: Fields) -> None:
    """Writes a node's file, and removes the oldest."""
    folder = _open_folder(directory)
    folder.make_folder()
    can_claim = folder.is_local and _has_links(Path(folder.path))
    fields = node | {"can_claim": can_claim}
    (folder / f"{node['id']}{_NODE_SUFFIX}").replace_with(json.dumps(fields).encode())
    # A missing file only keeps the witness from standing in for a majority.
    if len(folder.names()) > 2 * _NODES_KEPT:
        for old in _read_nodes(folder)[_NODES_KEPT:]:
            (folder / f"{old['id']}{_NODE_SUFFIX}").remove()


def list_nodes(directory: str, job: str) -> list[Fields]:
    """Returns the files of the job's nodes that were written last."""
    nodes = _read_nodes(_open_folder(directory))
    return [node for node in nodes if node["job"] == job][:_NODES_LISTED]


def claim(
    directory: str, *, run: str, proposal: Fields, known: list[Fields], outvoted_in: list[Fields]
) -> Fields:
    """Asks the witness to vote for a proposal, whose coordinator knows of the sets in `known`.

    Returns a `refusal`, which is empty if it agrees, and the claims that are `unknown`.
    """
    folder = Path(directory, FOLDER)
    is_url = "://" in directory
    if outvoted_in and (is_url or not all(_is_shared(folder, run, of) for of in outvoted_in)):
        return {"refusal": NOT_SHARED, "unknown": []}
    unknown = []
    # A majority needs no vote of a folder that cannot give one, since nobody else gets it either.
    if not is_url:
        folder.mkdir(parents=True, exist_ok=True)
        if outvoted_in or _has_links(folder):
            unknown = _append_claim(folder, run=run, proposal=proposal, known=known)
    return {"refusal": TAKEN if unknown else "", "unknown": unknown}


def _is_shared(folder: Path, run: str, voter_set: Fields) -> bool:
    """Whether each voter has written here since that set was proposed, which rules out a copy."""
    for voter in voter_set["voters"]:
        if voter["id"] in voter_set["gone"]:
            continue
        try:
            node = _parse_node((folder / f"{voter['id']}{_NODE_SUFFIX}").read_bytes())
        except FileNotFoundError:
            return False
        if node is None or not node["can_claim"]:
            return False
        if node["run"] != run or node["number"] < voter_set["number"]:
            return False
    return True


def _append_claim(folder: Path, *, run: str, proposal: Fields, known: list[Fields]) -> list[Fields]:
    """Adds a claim after the last, unless some are unknown. Then it returns those."""
    prefix = hashlib.sha256(run.encode()).hexdigest()[:16]
    unknown: list[Fields] = []
    for index in itertools.count():
        path = folder / f"{prefix}-{index}.claim"
        if not path.exists():
            if unknown:
                break
            is_ours = _create(path, json.dumps(proposal).encode())
            if is_ours:
                break
        earlier = json.loads(path.read_bytes())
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


def _has_links(folder: Path) -> bool:
    probe = folder / f".{secrets.token_hex(8)}.partial"
    link = probe.with_suffix(".link")
    probe.touch()
    try:
        os.link(probe, link)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        log.debug("%s cannot be a witness: %s", folder, error)
        return False
    finally:
        probe.unlink()
    link.unlink()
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
