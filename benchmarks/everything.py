"""Runs the benchmarks one after another, and writes their tables into docs/performance.md.

A benchmark that fails leaves its part of the page as it was.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

import targets

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"
# By the anchor of their section. The rest of the page is written by hand.
SECTIONS = {
    "recovery": ["recovery.py"],
    "goodput": ["goodput.py"],
    "fine-tuning": ["fine_tuning.py"],
    "rendezvous": ["rendezvous.py"],
    "checkpoints": ["checkpoint.py"],
    "collectives": ["collectives.py"],
    "sharding": ["sharding.py"],
    "ten-times-the-size": [
        "recovery.py --launchers elastic-run --cases crash kill --more-nodes 21 --repeats 3 "
        "--deadline 240",
        "goodput.py --under elastic-run --cases kills --kills 2 --length 8 --width 1024",
        "goodput.py --under elastic-run --cases kills --kills 6 --length 8 --layers 40",
        "rendezvous.py --modes sqlite --sizes 6400 --repeats 1 --hold 0.3 --deadline 120",
        "checkpoint.py --no-dcp --cases large --megabytes 5000",
        "checkpoint.py --no-dcp --cases small reshard --repeats 1 --megabytes 5000 "
        "--tensors 200000",
        "collectives.py --contenders elastic --cases all_reduce --ranks 2 --sizes 2684354560",
        "collectives.py --contenders elastic --cases all_reduce --ranks 40 --sizes 4 33554432",
        "sharding.py --only 'stage 2, grpc' --layers 120 --tokens 128 --steps 2 --repeats 1",
        "at_scale.py",
    ],
}


def measure(command: str) -> str | None:
    script, *flags = shlex.split(command)
    run = subprocess.run([sys.executable, HERE / script, *flags], stdout=subprocess.PIPE, text=True)
    print(run.stdout, flush=True)
    return None if run.returncode else run.stdout


def rewritten(page: str, section: str, outputs: dict[str, str]) -> str:
    """`outputs` are by command. Their targets replace the section's rows of the first table."""
    link, details, rows = f"| [{section.replace('-', ' ').capitalize()}](#{section}) ", [], []
    for command, output in outputs.items():
        tables, _, own = output.partition(f"\n### {targets.TITLE}\n")
        # As headings, they would take the anchors of the page's own.
        tables = re.sub(r"^### (.*)", r"**\1**", tables.strip(), flags=re.MULTILINE)
        summary = f"<summary><code>benchmarks/{command}</code></summary>"
        details.append(f"<details>\n{summary}\n\n{tables}\n\n</details>")
        rows += [link + row for row in own.strip().splitlines()[2:]]
    page = _with_part(page, section, "\n".join(details))
    if section == "ten-times-the-size":
        return page
    rows += [row for row in _part(page, "targets")[1].splitlines()[2:] if not row.startswith(link)]
    rows.sort(key=lambda row: [f"(#{it})" in row for it in SECTIONS].index(True))
    header = ("Benchmark", *targets.HEADER)
    top = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    return _with_part(page, "targets", "\n".join(top + rows))


def _part(page: str, name: str) -> tuple[str, str, str]:
    before, start, rest = page.partition(f"<!-- make bench: {name} -->\n")
    inside, end, after = rest.partition("<!-- end -->")
    if not end:
        sys.exit(f"{PAGE} needs `<!-- make bench: {name} -->`, and `<!-- end -->` on a later line.")
    return before + start, inside.strip(), end + after


def _with_part(page: str, name: str, text: str) -> str:
    before, _, after = _part(page, name)
    return f"{before}\n{text}\n\n{after}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    sections = parser.parse_args().sections or list(SECTIONS)
    if unknown := set(sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}. Choose from {', '.join(SECTIONS)}.")
    for name in ("targets", *sections):
        _part(PAGE.read_text(), name)
    failed = []
    for section in sections:
        outputs = {it: text for it in SECTIONS[section] if (text := measure(it)) is not None}
        failed += [command for command in SECTIONS[section] if command not in outputs]
        if len(outputs) == len(SECTIONS[section]):
            PAGE.write_text(rewritten(PAGE.read_text(), section, outputs))
    sys.exit(f"These failed: {'; '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
