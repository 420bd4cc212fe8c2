"""From the results to what is wrong, and with which node. Pure."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from elastic import versions
from elastic.formatting import count, listed, printable, seconds, size
from elastic.launcher.preflight import pairing
from elastic.launcher.preflight.config import CheckConfig
from elastic.launcher.preflight.probes import NodeInventory
from elastic.mesh import MeshSpec, fit

# MERGED
# What the tests have given, before anything is made of it.


# Of a device's memory. With less free, something else is running there.
BUSY = 0.5


@dataclass
class NodeResults:
    name: str
    # Why it did not take part, or not to the end.
    absence: str = ""
    facts: NodeInventory | None = None
    clock: float = 0.0
    # By the rank that it dialled: why that failed, or nothing.
    dialled: dict[int, str] = field(default_factory=dict)
    has_folder: bool = False
    folder_trouble: str = ""
    free_space: int | None = None
    # The ranks whose files it found in the folder.
    seen: list[int] = field(default_factory=list)
    # How the all-reduce among its own workers failed.
    own_trouble: str = ""
    # Its best with any partner, which is 0 if all failed; and by partner, how those failed.
    speed: float | None = None
    pair_troubles: dict[int, str] = field(default_factory=dict)

    @property
    def has_busy_device(self) -> bool:
        fullest = self.facts.fullest_device if self.facts else None
        return bool(fullest and fullest[1] < BUSY)


@dataclass
class CheckResults:
    # By rank.
    nodes: list[NodeResults]
    # By name: how those went that had begun the check.
    lost: dict[str, str] = field(default_factory=dict)
    newest_checkpoint: int = 0
    backend: str = "grpc"
    # Of the last all-reduce, on all the nodes that had passed.
    whole: list[int] = field(default_factory=list)
    whole_ranks: int = 0
    whole_speed: float = 0.0
    whole_trouble: str = ""

    def surveyed(self) -> dict[int, NodeInventory]:
        return {rank: node.facts for rank, node in enumerate(self.nodes) if node.facts}

    def broken_links(self) -> dict[tuple[int, int], str]:
        return {link: error for link, error in self.links().items() if error}

    def links(self) -> dict[tuple[int, int], str]:
        """Among the nodes that stayed, since no other can reach one that has gone."""
        return {
            (rank, peer): error
            for rank, node in enumerate(self.nodes)
            for peer, error in node.dialled.items()
            if not (node.absence or self.nodes[peer].absence)
        }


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
_LOW_MEMORY = 0.5
_LOW_SPACE = 1e9
_CLOCK_LIMIT = 1.0


class Problem(NamedTuple):
    # The node's rank, or None if it is the cluster's.
    rank: int | None
    topic: str
    text: str
    is_fault: bool = True


def find(results: CheckResults, brief: CheckConfig) -> list[Problem]:
    return [
        *_attendance(results, brief),
        *_network(results),
        *_software(results),
        *_old_releases(results),
        *_devices(results, brief),
        *_memory_and_clocks(results, brief),
        *_folder(results),
        *_all_reduce(results),
    ]


def _attendance(results: CheckResults, brief: CheckConfig) -> Iterator[Problem]:
    nodes = results.nodes
    spec = brief.spec
    surveyed = results.surveyed()
    for name, how in results.lost.items():
        yield Problem(None, "lost", f"{name} {how} during the check")
    absent = [rank for rank, node in enumerate(nodes) if node.absence]
    unheard = [rank for rank in absent if nodes[rank].absence.startswith("did not connect")]
    if len(unheard) == len(nodes) - 1 > 1:
        text = "no other node could connect to it. Check its firewall and its --local-addr"
        yield Problem(0, "network", text)
        absent = []
    for rank in absent:
        advice = ". Check the firewalls of both, and whether it hangs" * (rank in unheard)
        yield Problem(rank, "network" if advice else "no answer", nodes[rank].absence + advice)

    came = len(nodes) + len(results.lost.keys() - {node.name for node in nodes})
    if came < spec.max_nodes:
        wanted = f"the {spec.min_nodes} needed" if came < spec.min_nodes else f"{spec.max_nodes}"
        text = f"only {count(came, 'node')} of {wanted} came within {seconds(brief.wait)}"
        yield Problem(None, "missing", text + _missing(results, brief), came < spec.min_nodes)
    workers = [facts.workers for facts in surveyed.values()]
    is_whole = len(workers) == len(nodes) >= spec.min_nodes
    mesh = MeshSpec.parse(spec.mesh)
    if is_whole and not any(fit(mesh, workers, least, most) for least, most in spec.size.ranges):
        text = f"--mesh {spec.mesh} needs {mesh.requirement()}, and these nodes cannot give that"
        yield Problem(None, "mesh", text)


def _missing(results: CheckResults, brief: CheckConfig) -> str:
    ranks = {facts.node_rank for facts in results.surveyed().values()}
    if None not in ranks:
        unheard = [rank for rank in range(brief.spec.max_nodes) if rank not in ranks]
        return f". Not heard from: --node-rank {listed(unheard)}"
    return ". Those that came are in the table; with --node-rank, the missing ones are named"


def _network(results: CheckResults) -> Iterator[Problem]:
    nodes = results.nodes
    broken = results.broken_links()
    tried = results.links()
    # A node that fails with all its peers is the cause, and they are not.
    cut_off: list[set[int]] = []
    for end, verb in enumerate(["can connect to none", "can be reached by none"]):
        links, failed = (Counter(link[end] for link in it) for it in (tried, broken))
        errors = {link[end]: error for link, error in broken.items()}
        cut_off.append({rank for rank in failed if failed[rank] == links[rank] > 1})
        for rank in sorted(cut_off[end]):
            text = f"{verb} of the other nodes ({errors[rank]}). Check its firewall"
            yield Problem(rank, "network", text + " and its --local-addr" * end)
    unreached: dict[tuple[int, str], list[str]] = defaultdict(list)
    for (rank, peer), error in broken.items():
        if rank not in cut_off[0] and peer not in cut_off[1]:
            unreached[rank, error].append(nodes[peer].name)
    for (rank, error), names in unreached.items():
        yield Problem(rank, "network", f"cannot connect to {listed(names)} ({error})")


def _outliers(values: Mapping[int, str]) -> Iterator[tuple[int, str, str]]:
    """Each rank that differs from most, with its value, and a phrase for theirs."""
    if counts := Counter(values.values()):
        usual, number = counts.most_common(1)[0]
        others = f"{count(number, 'other node')} {'has' if number == 1 else 'have'} {usual}"
        yield from ((rank, value, others) for rank, value in values.items() if value != usual)


def _software(results: CheckResults) -> Iterator[Problem]:
    surveyed = results.surveyed()
    for rank, facts in surveyed.items():
        yield from (Problem(rank, "set-up", problem) for problem in facts.problems)
    for name in dict.fromkeys(name for facts in surveyed.values() for name in facts.versions):
        by_rank = {rank: facts.versions.get(name, "none") for rank, facts in surveyed.items()}
        minors = {version.rpartition(".")[0] for version in by_rank.values()}
        matters = name.startswith(_MUST_MATCH) or (name == "Python" and len(minors) > 1)
        for rank, version, others in _outliers(by_rank):
            own = f"no {name.removeprefix('the ')}" if version == "none" else f"{name} {version}"
            yield Problem(rank, "versions", f"has {own}, where {others}", matters)
    for flag in dict.fromkeys(flag for facts in surveyed.values() for flag in facts.settings):
        values = {rank: facts.settings.get(flag, "none") for rank, facts in surveyed.items()}
        for rank, value, others in _outliers(values):
            text = f"has {flag} {value}, where {others}, so the job would refuse it"
            yield Problem(rank, "flags", text)
    # Nodes may run different scripts, but not different ones of the same name.
    scripts: dict[str, dict[int, str]] = defaultdict(dict)
    for rank, facts in surveyed.items():
        if facts.script:
            scripts[facts.script[0]][rank] = facts.script[1]
    for name, digests in scripts.items():
        for rank, digest, others in _outliers(digests):
            yield Problem(rank, "script", f"has another {name}: SHA-256 {digest}, where {others}")


def _old_releases(results: CheckResults) -> Iterator[Problem]:
    surveyed = results.surveyed()
    ranks_by_problem: dict[str, list[int]] = defaultdict(list)
    for rank, facts in surveyed.items():
        # Such as paddlepaddle-gpu.
        releases = {name.removesuffix("-gpu"): version for name, version in facts.versions.items()}
        for feature, requirement in _FEATURES:
            release = releases.get(requirement.package)
            if release and (problem := requirement.problem(release, feature)):
                ranks_by_problem[problem].append(rank)
    for problem, ranks in ranks_by_problem.items():
        if len(ranks) == len(surveyed):
            yield Problem(None, "versions", problem, is_fault=False)
        else:
            yield from (Problem(rank, "versions", problem, is_fault=False) for rank in ranks)


def describe_devices(results: CheckResults, rank: int) -> str:
    facts = results.nodes[rank].facts
    if facts is None or not facts.device_count:
        return "no device"
    kind = {"cuda": "GPU", "xpu": "XPU"}.get(facts.device_kind, "device")
    if facts.device_names:
        return f"{facts.device_count} x {facts.device_names}"
    return count(facts.device_count, kind)


def _devices(results: CheckResults, brief: CheckConfig) -> Iterator[Problem]:
    surveyed = results.surveyed()
    must_match = not brief.has_uneven_nodes
    described = {rank: describe_devices(results, rank) for rank in surveyed}
    # Of two kinds that are equally common, the larger is more likely to be the sound one.
    by_size = sorted(surveyed, key=lambda rank: -surveyed[rank].device_count)
    for rank, own, others in _outliers({rank: described[rank] for rank in by_size}):
        advice = ". If that is meant, add --uneven-nodes" * must_match
        yield Problem(rank, "devices", f"has {own}, where {others}{advice}", must_match)
    for rank, facts in surveyed.items():
        if 0 < facts.device_count < facts.workers:
            text = f"has {described[rank]} for {count(facts.workers, 'worker')}"
            yield Problem(rank, "devices", text)
        if results.nodes[rank].has_busy_device:
            index, share = facts.fullest_device
            text = f"only {share:.0%} of GPU {index}'s memory is free. See what runs there"
            yield Problem(rank, "devices", text)


def _memory_and_clocks(results: CheckResults, brief: CheckConfig) -> Iterator[Problem]:
    surveyed = results.surveyed()
    memory = {rank: facts.memory for rank, facts in surveyed.items() if facts.memory is not None}
    usual = statistics.median_high(memory.values() or [0])
    for rank, free in memory.items():
        if free < _LOW_MEMORY * usual:
            text = f"has {size(free)} of memory free, and the median node {size(usual)}"
            yield Problem(rank, "memory", text, not brief.has_uneven_nodes)
    for rank, lead in clock_leads(results).items():
        if abs(lead) > _CLOCK_LIMIT:
            way = "ahead" if lead > 0 else "behind"
            text = f"its clock is {seconds(abs(lead))} {way}, so blame may go to the wrong rank"
            yield Problem(rank, "clock", text, False)


def clock_leads(results: CheckResults) -> dict[int, float]:
    """Over the median node's."""
    clocks = {rank: results.nodes[rank].clock for rank in results.surveyed()}
    usual = statistics.median_low(clocks.values() or [0])
    return {rank: clock - usual for rank, clock in clocks.items()}


def _folder(results: CheckResults) -> Iterator[Problem]:
    nodes = {rank: it for rank, it in enumerate(results.nodes) if it.facts and not it.absence}
    if not any(node.has_folder for node in nodes.values()):
        return
    for rank, node in nodes.items():
        if not node.has_folder:
            yield Problem(rank, "folder", "has no --checkpoint-dir, and others have", False)
        elif node.folder_trouble:
            yield Problem(rank, "folder", f"cannot use --checkpoint-dir: {node.folder_trouble}")
        elif (free := node.free_space) is not None and free < results.newest_checkpoint:
            newest = f"its newest checkpoint takes {size(results.newest_checkpoint)}"
            yield Problem(rank, "space", f"--checkpoint-dir has {size(free)} free, and {newest}")
        elif free is not None and free < _LOW_SPACE:
            yield Problem(rank, "space", f"--checkpoint-dir has only {size(free)} free", False)

    writers = [rank for rank, it in nodes.items() if it.has_folder and not it.folder_trouble]
    groups = _sharing({rank: nodes[rank].seen for rank in writers})
    if len(groups) > 1 and len(groups[0]) == 1:
        text = "--checkpoint-dir is not shared: no node finds another's files in it"
        yield from (Problem(rank, "folder", text) for rank in writers)
    elif len(groups) > 1:
        text = "--checkpoint-dir is not the folder that the other nodes share. Is it mounted?"
        yield from (Problem(rank, "folder", text) for group in groups[1:] for rank in group)


def _sharing(seen: Mapping[int, list[int]]) -> list[list[int]]:
    """The groups of nodes that share a folder, the largest first."""
    links: dict[int, set[int]] = {rank: set() for rank in seen}
    for rank, peers in seen.items():
        for peer in filter(links.__contains__, peers):
            links[rank].add(peer)
            links[peer].add(rank)
    groups = []
    for start in seen:
        group = [start] if start in links else []
        found = set(group)
        for rank in group:
            group += (new := links.pop(rank) - found)
            found |= new
        groups += [sorted(group)] * bool(group)
    return sorted(groups, key=len, reverse=True)


def _all_reduce(results: CheckResults) -> Iterator[Problem]:
    nodes = results.nodes
    over = f"all-reduce over {results.backend}"
    for rank, node in enumerate(nodes):
        if node.own_trouble and not node.absence:
            yield Problem(rank, "all-reduce", f"{over} fails on it alone: {node.own_trouble}")
    speeds = {
        rank: it.speed for rank, it in enumerate(nodes) if it.speed is not None and not it.absence
    }
    # Nodes on one machine have no link of their own, and only take turns at its cores.
    judges_speed = len({facts.machine for facts in results.surveyed().values()}) > 1
    for rank in pairing.suspects(speeds):
        troubles = [why for peer, why in nodes[rank].pair_troubles.items() if peer in speeds]
        if not speeds[rank] and troubles:
            yield Problem(rank, "all-reduce", f"{over} fails with every partner: {troubles[0]}")
        elif speeds[rank] and judges_speed:
            own = size(speeds[rank])
            usual = size(pairing.typical(speeds))
            text = f"is slow: {own}/s in all-reduce with any partner, and the median node {usual}/s"
            yield Problem(rank, "slow", text)
    for rank, speed in speeds.items():
        for peer, why in nodes[rank].pair_troubles.items():
            if speed and speeds.get(peer) and rank < peer:
                yield Problem(rank, "all-reduce", f"{over} with {nodes[peer].name} fails: {why}")
    if results.whole_trouble and not any(nodes[rank].absence for rank in results.whole):
        rank_or_none = results.whole[0] if len(results.whole) == 1 else None
        text = f"{over} on {count(len(results.whole), 'node')} fails: {results.whole_trouble}"
        yield Problem(rank_or_none, "all-reduce", text)


# MERGED
# The results as text. Only the first node prints every row, or N nodes would print N each.


_COLUMNS = (
    "NODE",
    "ADDRESS",
    "DEVICES",
    "FREE MEMORY",
    "REACHES",
    "FOLDER",
    "ALL-REDUCE",
    "RESULT",
)
_LINES_FOR_A_NODE = 12


class Table:
    def __init__(self, results: CheckResults, findings: list[Problem], brief: CheckConfig) -> None:
        self.passed = not any(finding.is_fault for finding in findings)
        self._results = results
        self._brief = brief
        self._of_node: dict[int | None, list[Problem]] = defaultdict(list)
        for finding in findings:
            self._of_node[finding.rank].append(finding)
        self._rows = [self._row(rank) for rank in range(len(results.nodes))]
        self._findings, self._verdict = self._lines(findings), self._conclude(findings)

    def for_all(self) -> str:
        gone = [[printable(name), *"-" * 6, "FAULT: lost"] for name in self._results.lost]
        parts = [_aligned([*self._rows, *gone]), self._summary(), self._findings, [self._verdict]]
        return "\n\n".join("\n".join(part) for part in parts if part)

    def for_node(self, rank: int) -> str:
        lines = self._findings
        if len(lines) > _LINES_FOR_A_NODE:
            lines = [*self._lines(self._of_node[rank]), *lines][:_LINES_FOR_A_NODE]
            lines = [*dict.fromkeys(lines), "..."]
        whole = f"The whole table is on {printable(self._results.nodes[0].name)}."
        return "\n".join([*_aligned([self._rows[rank]]), *lines, f"{self._verdict} {whole}"])

    def _row(self, rank: int) -> list[str]:
        node = self._results.nodes[rank]
        findings = self._of_node[rank]
        faults = [*dict.fromkeys(it.topic for it in findings if it.is_fault)]
        result = f"FAULT: {', '.join(faults)}" if faults else "ok" if node.facts else "not checked"
        if (facts := node.facts) is None:
            return [printable(node.name), *"-" * 6, result]
        folder = "ok" if node.free_space is None else f"{size(node.free_space)} free"
        if "folder" in faults:
            folder = "unusable" if node.folder_trouble else "not shared"
        reached = sum(not error for error in node.dialled.values())
        speed = node.speed
        if speed is None and self._results.whole == [rank]:
            speed = self._results.whole_speed or None
        cells = [
            node.name,
            facts.contact[1],
            describe_devices(self._results, rank) if facts.device_count else "CPU",
            "-" if facts.memory is None else size(facts.memory),
            f"{reached} of {len(node.dialled)}" if node.dialled else "-",
            folder if node.has_folder else "-",
            f"{size(speed)}/s" if speed else "failed" if "all-reduce" in faults else "-",
            result,
        ]
        return [printable(cell) for cell in cells]

    def _summary(self) -> list[str]:
        results = self._results
        surveyed = self._results.surveyed()
        versions: dict[str, Counter[str]] = defaultdict(Counter)
        for facts in surveyed.values():
            for name, version in facts.versions.items():
                versions[name.removeprefix("the ")][version] += 1
        usual = [f"{name} {found.most_common(1)[0][0]}" for name, found in versions.items()]
        lines = [f"Versions:    {', '.join(usual)}"] * bool(usual)
        lines.append(f"Folder:      {self._brief.directory or 'none; give --checkpoint-dir'}")
        if len(leads := clock_leads(results).values()) > 1:
            lines.append(f"Clocks:      within {max(leads) - min(leads):.3f} s")
        if results.whole_speed:
            where = f"{count(results.whole_ranks, 'rank')} on {count(len(results.whole), 'node')}"
            speed = f"{size(results.whole_speed)}/s"
            lines.append(f"All-reduce:  {speed} over {results.backend}, with {where}")
        return [printable(line) for line in lines]

    def _lines(self, findings: list[Problem]) -> list[str]:
        """Nodes that have the same trouble share a line."""
        names: dict[tuple[bool, str], list[str]] = defaultdict(list)
        for it in sorted(findings, key=lambda it: not it.is_fault):
            own = [] if it.rank is None else [self._results.nodes[it.rank].name]
            names[it.is_fault, it.text] += own
        return [
            printable(
                f"{'FAULT' if is_fault else 'Note'}: {f'{listed(who)}: ' * bool(who)}{text}"
                + "." * (not text.endswith("?"))
            )
            for (is_fault, text), who in names.items()
        ]

    def _conclude(self, findings: list[Problem]) -> str:
        nodes = self._results.nodes
        if self.passed:
            return f"The check passed on {count(len(nodes), 'node')}."
        ranks = sorted({it.rank for it in findings if it.is_fault and it.rank is not None})
        names = [*dict.fromkeys([*(nodes[rank].name for rank in ranks), *self._results.lost])]
        return printable(f"The check failed{f' on {listed(names)}' * bool(names)}.")


def _aligned(rows: list[list[str]]) -> list[str]:
    rows = [list(_COLUMNS), *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
