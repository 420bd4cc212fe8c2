"""The results as text. Only the first node prints every row, or N nodes would print N each."""

from collections import Counter, defaultdict

from elastic.launcher.check.brief import Brief
from elastic.launcher.check.findings import Finding, clock_leads, describe_devices
from elastic.launcher.check.results import Results
from elastic.phrases import count, listed, printable, size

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
    def __init__(self, results: Results, findings: list[Finding], brief: Brief) -> None:
        self.passed = not any(finding.is_fault for finding in findings)
        self._results, self._brief = results, brief
        self._of_node: dict[int | None, list[Finding]] = defaultdict(list)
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
        node, findings = self._results.nodes[rank], self._of_node[rank]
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
        results, surveyed = self._results, self._results.surveyed()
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

    def _lines(self, findings: list[Finding]) -> list[str]:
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

    def _conclude(self, findings: list[Finding]) -> str:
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
