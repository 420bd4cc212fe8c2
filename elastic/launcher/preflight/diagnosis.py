"""Works out from the tests' results what is wrong, and with which node. It does no I/O."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from elastic import versions
from elastic.formatting import count, listed, seconds, size
from elastic.launcher.preflight import pairing
from elastic.launcher.preflight.config import CheckConfig
from elastic.launcher.preflight.probes import NodeInventory
from elastic.mesh import MeshSpec, fit

# A difference in any other is only worth a note.
_MUST_MATCH = ("elastic-run", "torch", "paddle", "nvidia-nccl", "oneccl")
# A script may use none of these features, so too old a release is only worth a note.
_FEATURES = (
    ("a warm start", versions.TORCH_FOR_WARM_STARTS),
    ("elastic.init", versions.TORCH),
    ("elastic.init", versions.PADDLE),
    *(("elastic.init", requirement) for requirement in versions.CORE_DEPENDENCIES.values()),
    ("elastic.attach", versions.TRANSFORMERS),
    ("elastic.attach", versions.ACCELERATE),
    ("elastic.attach", versions.PEFT),
)
_LOW_MEMORY_SHARE = 0.5
_LOW_SPACE_BYTES = 1e9
_CLOCK_LIMIT_SECONDS = 1.0


@dataclass
class NodeResults:
    """What the tests have given for one node."""

    name: str
    # Why it did not take part, or not to the end.
    absence: str = ""
    inventory: NodeInventory | None = None
    clock: float = 0.0
    # By peer: why connecting to it failed, or nothing.
    link_errors: dict[int, str] = field(default_factory=dict)
    has_folder: bool = False
    folder_failure: str = ""
    free_space: int | None = None
    # The ranks whose files it found in the folder.
    seen: list[int] = field(default_factory=list)
    # How the all-reduce among its own workers failed.
    local_failure: str = ""
    # Its best with any partner, which is 0 if all failed; and by partner, how those failed.
    speed: float | None = None
    pair_failures: dict[int, str] = field(default_factory=dict)


@dataclass
class CheckResults:
    """What the tests have given, before anything is made of it."""

    # By rank.
    nodes: list[NodeResults]
    # By name: how those went that had begun the check.
    lost: dict[str, str] = field(default_factory=dict)
    newest_checkpoint: int = 0
    backend: str = "grpc"
    # Of the last all-reduce, on all the nodes that had passed.
    final_nodes: list[int] = field(default_factory=list)
    final_size: int = 0
    final_speed: float = 0.0
    final_failure: str = ""

    def inventories(self) -> dict[int, NodeInventory]:
        return {rank: node.inventory for rank, node in enumerate(self.nodes) if node.inventory}

    def clock_leads(self) -> dict[int, float]:
        """Returns how far each node's clock is ahead of the median node's."""
        clocks = {rank: self.nodes[rank].clock for rank in self.inventories()}
        usual = statistics.median_low(clocks.values() or [0])
        return {rank: clock - usual for rank, clock in clocks.items()}

    def links(self) -> dict[tuple[int, int], str]:
        """Returns each link's error. Only among the nodes that stayed, or all would fail."""
        return {
            (rank, peer): error
            for rank, node in enumerate(self.nodes)
            for peer, error in node.link_errors.items()
            if not (node.absence or self.nodes[peer].absence)
        }


class Problem(NamedTuple):
    """A fault, which fails the check, or a note."""

    # The node's rank, or None if it is the cluster's.
    rank: int | None
    topic: str
    text: str
    is_fault: bool = True


def find_problems(results: CheckResults, config: CheckConfig) -> list[Problem]:
    """Applies every rule."""
    return [
        *_membership(results, config),
        *_network(results),
        *_software(results),
        *_old_releases(results),
        *_devices(results, config),
        *_memory_and_clocks(results, config),
        *_folder(results),
        *_all_reduce(results),
    ]


def _membership(results: CheckResults, config: CheckConfig) -> Iterator[Problem]:
    nodes = results.nodes
    spec = config.spec
    inventories = results.inventories()
    for name, how in results.lost.items():
        yield Problem(None, "lost", f"{name} {how} during the check")
    absent = [rank for rank, node in enumerate(nodes) if node.absence]
    unheard = [rank for rank in absent if nodes[rank].absence.startswith("did not connect")]
    if len(unheard) == len(nodes) - 1 > 1:
        text = "no other node could connect to it. Check its firewall and its --local-addr"
        yield Problem(0, "network", text)
        absent = []
    for rank in absent:
        if rank in unheard:
            advice = "Check the firewalls of both, and whether it hangs"
            yield Problem(rank, "network", f"{nodes[rank].absence}. {advice}")
        else:
            yield Problem(rank, "no answer", nodes[rank].absence)

    came = len(nodes) + len(results.lost.keys() - {node.name for node in nodes})
    if came < spec.max_nodes:
        wanted = f"the {spec.min_nodes} needed" if came < spec.min_nodes else f"{spec.max_nodes}"
        text = (
            f"only {count(came, 'node')} of {wanted} came within {seconds(config.arrival_timeout)}"
        )
        yield Problem(None, "missing", text + _missing(results, config), came < spec.min_nodes)
    workers = [inventory.workers for inventory in inventories.values()]
    is_whole = len(workers) == len(nodes) >= spec.min_nodes
    mesh = MeshSpec.parse(spec.mesh)
    if is_whole and not any(fit(mesh, workers, least, most) for least, most in spec.size.ranges):
        text = f"--mesh {spec.mesh} needs {mesh.requirement()}, and these nodes cannot give that"
        yield Problem(None, "mesh", text)


def _missing(results: CheckResults, config: CheckConfig) -> str:
    ranks = {inventory.node_rank for inventory in results.inventories().values()}
    if None not in ranks:
        unheard = [rank for rank in range(config.spec.max_nodes) if rank not in ranks]
        return f". Not heard from: --node-rank {listed(unheard)}"
    return ". Those that came are in the table; with --node-rank, the missing ones are named"


def _network(results: CheckResults) -> Iterator[Problem]:
    nodes = results.nodes
    tried = results.links()
    # A node that fails with all its peers is the cause, and they are not.
    cannot_connect = _always_failing(tried, end=0)
    unreachable = _always_failing(tried, end=1)
    for rank, error in cannot_connect.items():
        text = f"can connect to none of the other nodes ({error}). Check its firewall"
        yield Problem(rank, "network", text)
    for rank, error in unreachable.items():
        text = f"can be reached by none of the other nodes ({error}). Check its firewall"
        yield Problem(rank, "network", f"{text} and its --local-addr")
    unreached: dict[tuple[int, str], list[str]] = defaultdict(list)
    for (rank, peer), error in tried.items():
        if error and rank not in cannot_connect and peer not in unreachable:
            unreached[rank, error].append(nodes[peer].name)
    for (rank, error), names in unreached.items():
        yield Problem(rank, "network", f"cannot connect to {listed(names)} ({error})")


def _always_failing(links: Mapping[tuple[int, int], str], end: int) -> dict[int, str]:
    """Returns an error for each node at that end of several links, of which all have failed."""
    errors = defaultdict(list)
    for link, error in links.items():
        errors[link[end]].append(error)
    return {rank: own[-1] for rank, own in sorted(errors.items()) if len(own) > 1 and all(own)}


def _outliers(values: Mapping[int, str]) -> Iterator[tuple[int, str, str]]:
    """Yields each rank that differs from most, with its value, and a phrase for theirs."""
    for usual, number in Counter(values.values()).most_common(1):
        others = f"{count(number, 'other node')} {'has' if number == 1 else 'have'} {usual}"
        yield from ((rank, value, others) for rank, value in values.items() if value != usual)


def _software(results: CheckResults) -> Iterator[Problem]:
    nodes = results.inventories()
    for rank, node in nodes.items():
        yield from (Problem(rank, "set-up", problem) for problem in node.problems)
    for name in dict.fromkeys(name for node in nodes.values() for name in node.versions):
        by_rank = {rank: node.versions.get(name, "none") for rank, node in nodes.items()}
        minors = {version.rpartition(".")[0] for version in by_rank.values()}
        matters = name.startswith(_MUST_MATCH) or (name == "Python" and len(minors) > 1)
        for rank, version, others in _outliers(by_rank):
            own = f"no {name.removeprefix('the ')}" if version == "none" else f"{name} {version}"
            yield Problem(rank, "versions", f"has {own}, where {others}", matters)
    for flag in dict.fromkeys(flag for node in nodes.values() for flag in node.settings):
        values = {rank: node.settings.get(flag, "none") for rank, node in nodes.items()}
        for rank, value, others in _outliers(values):
            text = f"has {flag} {value}, where {others}, so the job would refuse it"
            yield Problem(rank, "flags", text)
    # Nodes may run different scripts, but not different ones of the same name.
    scripts: dict[str, dict[int, str]] = defaultdict(dict)
    for rank, node in nodes.items():
        if node.script:
            name, digest = node.script
            scripts[name][rank] = digest
    for name, digests in scripts.items():
        for rank, digest, others in _outliers(digests):
            yield Problem(rank, "script", f"has another {name}: SHA-256 {digest}, where {others}")


def _old_releases(results: CheckResults) -> Iterator[Problem]:
    nodes = results.inventories()
    ranks_by_problem: dict[str, list[int]] = defaultdict(list)
    for rank, node in nodes.items():
        # Such as paddlepaddle-gpu.
        releases = {name.removesuffix("-gpu"): version for name, version in node.versions.items()}
        for feature, requirement in _FEATURES:
            release = releases.get(requirement.package)
            problem = requirement.problem(release, feature) if release else None
            if problem:
                ranks_by_problem[problem].append(rank)
    for problem, ranks in ranks_by_problem.items():
        if len(ranks) == len(nodes):
            yield Problem(None, "versions", problem, is_fault=False)
        else:
            yield from (Problem(rank, "versions", problem, is_fault=False) for rank in ranks)


def describe_devices(node: NodeInventory) -> str:
    """Words a node's devices, such as `8 x H100`."""
    if not node.device_count:
        return "no device"
    kind = {"cuda": "GPU", "xpu": "XPU"}.get(node.device_kind, "device")
    if node.device_names:
        return f"{node.device_count} x {node.device_names}"
    return count(node.device_count, kind)


def _devices(results: CheckResults, config: CheckConfig) -> Iterator[Problem]:
    nodes = results.inventories()
    must_match = not config.has_uneven_nodes
    described = {rank: describe_devices(node) for rank, node in nodes.items()}
    # Of two kinds that are equally common, the larger is more likely to be the sound one.
    by_size = sorted(nodes, key=lambda rank: -nodes[rank].device_count)
    for rank, own, others in _outliers({rank: described[rank] for rank in by_size}):
        advice = ". If that is meant, add --uneven-nodes" if must_match else ""
        yield Problem(rank, "devices", f"has {own}, where {others}{advice}", must_match)
    for rank, node in nodes.items():
        if 0 < node.device_count < node.workers:
            text = f"has {described[rank]} for {count(node.workers, 'worker')}"
            yield Problem(rank, "devices", text)
        if node.has_busy_gpu:
            text = f"only {node.free_share:.0%} of GPU {node.fullest_gpu}'s memory is free"
            yield Problem(rank, "devices", f"{text}. See what runs there")


def _memory_and_clocks(results: CheckResults, config: CheckConfig) -> Iterator[Problem]:
    nodes = results.inventories()
    memory = {rank: node.memory for rank, node in nodes.items() if node.memory is not None}
    usual = statistics.median_high(memory.values() or [0])
    for rank, free in memory.items():
        if free < _LOW_MEMORY_SHARE * usual:
            text = f"has {size(free)} of memory free, and the median node {size(usual)}"
            yield Problem(rank, "memory", text, not config.has_uneven_nodes)
    for rank, lead in results.clock_leads().items():
        if abs(lead) > _CLOCK_LIMIT_SECONDS:
            way = "ahead" if lead > 0 else "behind"
            text = f"its clock is {seconds(abs(lead))} {way}, so blame may go to the wrong rank"
            yield Problem(rank, "clock", text, is_fault=False)


def _folder(results: CheckResults) -> Iterator[Problem]:
    nodes = {rank: results.nodes[rank] for rank in results.inventories()}
    nodes = {rank: node for rank, node in nodes.items() if not node.absence}
    if not any(node.has_folder for node in nodes.values()):
        return
    for rank, node in nodes.items():
        free = node.free_space
        if not node.has_folder:
            yield Problem(
                rank, "folder", "has no --checkpoint-dir, and others have", is_fault=False
            )
        elif node.folder_failure:
            yield Problem(rank, "folder", f"cannot use --checkpoint-dir: {node.folder_failure}")
        elif free is not None and free < results.newest_checkpoint:
            newest = f"its newest checkpoint takes {size(results.newest_checkpoint)}"
            yield Problem(rank, "space", f"--checkpoint-dir has {size(free)} free, and {newest}")
        elif free is not None and free < _LOW_SPACE_BYTES:
            yield Problem(
                rank, "space", f"--checkpoint-dir has only {size(free)} free", is_fault=False
            )

    writers = [rank for rank, n in nodes.items() if n.has_folder and not n.folder_failure]
    groups = _sharing({rank: nodes[rank].seen for rank in writers})
    if len(groups) > 1 and len(groups[0]) == 1:
        text = "--checkpoint-dir is not shared: no node finds another's files in it"
        yield from (Problem(rank, "folder", text) for rank in writers)
    elif len(groups) > 1:
        text = "--checkpoint-dir is not the folder that the other nodes share. Is it mounted?"
        yield from (Problem(rank, "folder", text) for group in groups[1:] for rank in group)


def _sharing(seen: Mapping[int, list[int]]) -> list[list[int]]:
    """Groups the nodes that share a folder, the largest group first."""
    group_of = {rank: {rank} for rank in seen}
    for rank, peers in seen.items():
        for peer in group_of.keys() & peers:
            smaller, larger = sorted([group_of[rank], group_of[peer]], key=len)
            if smaller is not larger:
                larger |= smaller
                group_of.update(dict.fromkeys(smaller, larger))
    groups = map(sorted, {id(group): group for group in group_of.values()}.values())
    return sorted(groups, key=len, reverse=True)


def _all_reduce(results: CheckResults) -> Iterator[Problem]:
    nodes = results.nodes
    over = f"all-reduce over {results.backend}"
    for rank, node in enumerate(nodes):
        if node.local_failure and not node.absence:
            yield Problem(rank, "all-reduce", f"{over} fails on it alone: {node.local_failure}")
    speeds = {
        rank: n.speed for rank, n in enumerate(nodes) if n.speed is not None and not n.absence
    }
    # Nodes on one machine have no link of their own, and only take turns at its cores.
    judges_speed = len({inventory.machine for inventory in results.inventories().values()}) > 1
    for rank in pairing.suspects(speeds):
        failures = [why for peer, why in nodes[rank].pair_failures.items() if peer in speeds]
        if not speeds[rank] and failures:
            yield Problem(rank, "all-reduce", f"{over} fails with every partner: {failures[0]}")
        elif speeds[rank] and judges_speed:
            own = size(speeds[rank])
            usual = size(pairing.typical(speeds))
            text = f"is slow: {own}/s in all-reduce with any partner, and the median node {usual}/s"
            yield Problem(rank, "slow", text)
    for rank, speed in speeds.items():
        for peer, why in nodes[rank].pair_failures.items():
            if speed and speeds.get(peer) and rank < peer:
                yield Problem(rank, "all-reduce", f"{over} with {nodes[peer].name} fails: {why}")
    if results.final_failure and not any(nodes[rank].absence for rank in results.final_nodes):
        rank_or_none = results.final_nodes[0] if len(results.final_nodes) == 1 else None
        text = f"{over} on {count(len(results.final_nodes), 'node')} fails: {results.final_failure}"
        yield Problem(rank_or_none, "all-reduce", text)
