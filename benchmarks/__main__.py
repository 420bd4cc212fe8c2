"""Runs the benchmarks in turn, and writes their tables to benchmarks/results/.

It also rewrites the summary table of docs/performance.md. A section in which a benchmark fails
keeps its earlier results.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks.support import markdown, targets
from benchmarks.support.paths import ROOT

RESULTS = ROOT / "benchmarks" / "results"
PAGE = ROOT / "docs" / "performance.md"
_SUMMARY = re.compile(r"(?<=<!-- make bench: targets -->\n).*?(?=<!-- end -->)", re.DOTALL)

# A section's name is also that of its file of results, and the anchor of its heading in PAGE.
SECTIONS_WITH_TARGETS = {
    "recovery": ["recovery"],
    "failover": ["recovery.failover"],
    "goodput": ["goodput"],
    "fine-tuning": ["training.fine_tuning"],
    "rendezvous": ["rendezvous"],
    "checkpoints": ["checkpoint"],
    "collectives": ["collectives"],
    "sharding": ["training.sharding"],
}
SECTIONS = SECTIONS_WITH_TARGETS | {
    "ten-times-the-size": [
        "recovery --launchers elastic-run --cases crash kill --more-nodes 21 --repeats 3 "
        "--deadline 240",
        "goodput --under elastic-run --cases kills --kills 2 --length 8 --width 1024",
        "goodput --under elastic-run --cases kills --kills 6 --length 8 --layers 40",
        "rendezvous --modes sqlite --sizes 6400 --repeats 1 --hold 0.3 --deadline 120",
        "checkpoint --no-dcp --cases large --megabytes 5000",
        "checkpoint --no-dcp --cases small reshard --repeats 1 --megabytes 5000 --tensors 200000",
        "collectives --contenders elastic --cases all_reduce --ranks 2 --sizes 2684354560",
        "collectives --contenders elastic --cases all_reduce --ranks 40 --sizes 4 33554432",
        "training.sharding --only 'stage 2, grpc' --layers 120 --tokens 128 --steps 2 --repeats 1",
    ],
    "unit-costs": ["unit_costs"],
}


def run_benchmark(command: str) -> str | None:
    """Runs one of the commands of SECTIONS. Returns its output, or None if it fails."""
    words = [sys.executable, "-m", *shlex.split(f"benchmarks.{command}")]
    process = subprocess.run(words, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    print(process.stdout, flush=True)
    return None if process.returncode else process.stdout


def write_results(folder: Path, section: str, outputs: dict[str, str]) -> None:
    """Writes a section's file, from the output of each of its commands."""
    parts = [f"# {_title(section)}", f"Written by `make bench ONLY={section}`."]
    for command, output in outputs.items():
        parts += [f"## `python -m benchmarks.{command}`", output.strip()]
    (folder / f"{section}.md").write_text("\n\n".join(parts) + "\n")


def with_summary(page: str, folder: Path) -> str:
    """Returns the page, with the targets of the results in `folder` as its summary table."""
    header = ("Benchmark", *targets.HEADER)
    lines = [markdown.row(header), markdown.row(["---"] * len(header))]
    for section in SECTIONS_WITH_TARGETS:
        results = (folder / f"{section}.md").read_text()
        table = results.partition(f"\n### {targets.TITLE}\n")[2]
        rows = table.strip().splitlines()[2:]
        lines += [f"| [{_title(section)}](#{section}) {row}" for row in rows]
    marks = _SUMMARY.search(page)
    if marks is None:
        sys.exit(f"{PAGE} needs `<!-- make bench: targets -->`, and `<!-- end -->` after it.")
    return "\n".join([page[: marks.start()], *lines, "", page[marks.end() :]])


def _title(section: str) -> str:
    return section.replace("-", " ").capitalize()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    sections = parser.parse_args().sections or list(SECTIONS)
    for section in sections:
        if section not in SECTIONS:
            parser.error(f"there is no section {section}. Choose from {', '.join(SECTIONS)}.")

    failed = []
    for section in sections:
        outputs = {}
        for command in SECTIONS[section]:
            output = run_benchmark(command)
            if output is None:
                failed.append(command)
            else:
                outputs[command] = output
        if len(outputs) == len(SECTIONS[section]):
            write_results(RESULTS, section, outputs)
            PAGE.write_text(with_summary(PAGE.read_text(), RESULTS))
    if failed:
        sys.exit(f"These failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
