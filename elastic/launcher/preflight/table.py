"""Puts the results into text. Only the first node prints every row, or N would print N each."""

from collections import Counter, defaultdict

from elastic.formatting import count, listed, printable, size
from elastic.launcher.preflight.config import CheckConfig
from elastic.launcher.preflight.diagnosis import CheckResults, Problem, describe_devices

_HEADER = ["NODE", "ADDRESS", "DEVICES", "FREE MEMORY", "REACHES", "FOLDER", "ALL-REDUCE", "RESULT"]
_NO_CELLS = ["-"] * (len(_HEADER) - 2)
_LINES_FOR_A_NODE = 12


class Table:
    """A row for each node, a summary, the problems and the verdict."""

    def __init__(self, results: CheckResults, problems: list[Problem], config: CheckConfig) -> None:
        self.passed = not any(problem.is_fault for problem in problems)
        self._results = results
        self._config = config
        self._by_rank: dict[int | None, list[Problem]] = defaultdict(list)
        for problem in problems:
            self._by_rank[problem.rank].append(problem)
        self._problem_lines = self._lines(problems)
        self._verdict = self._conclude(problems)

    def for_all(self) -> str:
        """Returns the whole report."""
        rows = [self._row(rank) for rank in range(len(self._results.nodes))]
        rows += [[name, *_NO_CELLS, "FAULT: lost"] for name in self._results.lost]
        parts = [_aligned(rows), self._summary(), self._problem_lines, [self._verdict]]
        return "\n\n".join("\n".join(part) for part in parts if part)

    def for_node(self, rank: int) -> str:
        """Returns that node's row, and the problems: of many, its own first."""
        lines = self._problem_lines
        if len(lines) > _LINES_FOR_A_NODE:
            lines = [*self._lines(self._by_rank[rank]), *lines][:_LINES_FOR_A_NODE]
            lines = [*dict.fromkeys(lines), "..."]
        whole = f"The whole table is on {printable(self._results.nodes[0].name)}."
        return "\n".join([*_aligned([self._row(rank)]), *lines, f"{self._verdict} {whole}"])

    def _row(self, rank: int) -> list[str]:
        node = self._results.nodes[rank]
        faults = dict.fromkeys(problem.topic for problem in self._by_rank[rank] if problem.is_fault)
        result = f"FAULT: {', '.join(faults)}" if faults else ""
        if node.inventory is None:
            return [node.name, *_NO_CELLS, result or "not checked"]
        folder = "ok" if node.free_space is None else f"{size(node.free_space)} free"
        if "folder" in faults:
            folder = "unusable" if node.folder_failure else "not shared"
        reached = sum(not error for error in node.link_errors.values())
        speed = node.speed
        if speed is None and self._results.final_nodes == [rank]:
            speed = self._results.final_speed
        no_speed = "failed" if "all-reduce" in faults else "-"
        return [
            node.name,
            node.inventory.server.address,
            describe_devices(node.inventory) if node.inventory.device_count else "CPU",
            "-" if node.inventory.memory is None else size(node.inventory.memory),
            f"{reached} of {len(node.link_errors)}" if node.link_errors else "-",
            folder if node.has_folder else "-",
            f"{size(speed)}/s" if speed else no_speed,
            result or "ok",
        ]

    def _summary(self) -> list[str]:
        results = self._results
        versions: dict[str, Counter[str]] = defaultdict(Counter)
        for node in results.inventories().values():
            for name, version in node.versions.items():
                versions[name.removeprefix("the ")][version] += 1
        usual = [f"{name} {found.most_common(1)[0][0]}" for name, found in versions.items()]
        lines = [f"Versions:    {', '.join(usual)}"] if usual else []
        lines.append(f"Folder:      {self._config.directory or 'none; give --checkpoint-dir'}")
        leads = results.clock_leads().values()
        if len(leads) > 1:
            lines.append(f"Clocks:      within {max(leads) - min(leads):.3f} s")
        if results.final_speed:
            speed = f"{size(results.final_speed)}/s over {results.backend}"
            nodes = count(len(results.final_nodes), "node")
            lines.append(
                f"All-reduce:  {speed}, with {count(results.final_size, 'rank')} on {nodes}"
            )
        return [printable(line) for line in lines]

    def _lines(self, problems: list[Problem]) -> list[str]:
        """Words the problems, faults first. Nodes that have the same one share a line."""
        names: dict[tuple[str, str], list[str]] = defaultdict(list)
        for rank, _, text, is_fault in sorted(problems, key=lambda problem: not problem.is_fault):
            label = "FAULT" if is_fault else "Note"
            sentence = text if text.endswith("?") else f"{text}."
            names[label, sentence] += [] if rank is None else [self._results.nodes[rank].name]
        return [
            printable(f"{label}: {listed(who)}: {sentence}" if who else f"{label}: {sentence}")
            for (label, sentence), who in names.items()
        ]

    def _conclude(self, problems: list[Problem]) -> str:
        nodes = self._results.nodes
        if self.passed:
            return f"The check passed on {count(len(nodes), 'node')}."
        ranks = sorted({p.rank for p in problems if p.is_fault and p.rank is not None})
        names = [*dict.fromkeys([*(nodes[rank].name for rank in ranks), *self._results.lost])]
        return printable(f"The check failed on {listed(names)}." if names else "The check failed.")


def _aligned(rows: list[list[str]]) -> list[str]:
    rows = [[printable(cell) for cell in row] for row in [_HEADER, *rows]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
