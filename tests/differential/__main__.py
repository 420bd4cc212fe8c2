"""Runs a range of seeds, and counts those that are equal, refused and failed.

python -m tests.differential torch --seeds 0:1000
python -m tests.differential paddle --seeds 17 --shrink
"""

import argparse
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from tests.differential import refusals
from tests.differential.draws import FRAMEWORKS, Draw, draw_from, in_full, simpler_draws
from tests.differential.ranks import Ranks, grouped_by_mesh
from tests.differential.verdicts import Outcome, Verdict


def parse_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.split(","):
        first, _, end = part.partition(":")
        seeds += range(int(first), int(end) if end else int(first) + 1)
    if not seeds:
        raise argparse.ArgumentTypeError(f"{text} holds no seed")
    return seeds


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m tests.differential",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("framework", choices=FRAMEWORKS)
    parser.add_argument(
        "--seeds",
        type=parse_seeds,
        required=True,
        help="FIRST:END, or N, or several with commas; one seed alone is printed in full",
    )
    parser.add_argument("--mesh", help="run only those of the seeds that draw this mesh")
    parser.add_argument(
        "--shrink", action="store_true", help="simplify each failing draw while it still fails"
    )
    parser.add_argument(
        "--deadline", type=float, default=30, help="seconds after which a draw hangs (30)"
    )
    return parser.parse_args()


def shrink(ranks: Ranks, draw: Draw, verdict: Verdict) -> tuple[Draw, Verdict]:
    """Tries each simplification once, and keeps those with which it fails in the same way."""
    rejected: set[str] = set()
    while untried := [pair for pair in simpler_draws(draw) if pair[0] not in rejected]:
        change, simpler = untried[0]
        found = ranks.check(simpler)
        if found.outcome is verdict.outcome:
            draw = simpler
            verdict = found
        else:
            rejected.add(change)
    return draw, verdict


def print_counts(verdicts: list[Verdict]) -> None:
    equal = sum(verdict.outcome is Outcome.EQUAL for verdict in verdicts)
    causes = Counter(verdict.summary for verdict in verdicts if verdict.outcome is Outcome.REFUSED)
    failures = Counter(str(verdict.outcome) for verdict in verdicts if verdict.is_failure)
    print(f"\n{equal:5} equal")
    for heading, counts in (("refused", causes), ("failed", failures)):
        print(f"{counts.total():5} {heading}")
        for name, number in counts.most_common():
            print(f"{number:9} {name}")


def main() -> int:
    arguments = parse_arguments()
    # The frameworks warn of many things that the draws do on purpose.
    warnings.simplefilter("ignore")
    draws = [draw_from(arguments.framework, seed) for seed in arguments.seeds]
    draws = [draw for draw in draws if arguments.mesh in (None, draw.mesh)]
    if not draws:
        sys.exit(f"none of these seeds draws the mesh {arguments.mesh}")
    is_alone = len(arguments.seeds) == 1
    if is_alone:
        print(in_full(draws[0]))
        for refusal in refusals.allowed(draws[0]):
            print(f"may be refused for {refusal.cause}")

    verdicts = []
    with (
        tempfile.TemporaryDirectory(prefix="differential-") as root,
        Ranks(lambda: Path(tempfile.mkdtemp(dir=root)), arguments.deadline) as ranks,
    ):
        for draw in grouped_by_mesh(draws):
            verdict = ranks.check(draw)
            verdicts.append(verdict)
            if not verdict.is_failure:
                continue
            print(f"seed {draw.seed}: {draw}\n    {str(verdict)[:300]}", flush=True)
            if arguments.shrink:
                draw, verdict = shrink(ranks, draw, verdict)
                print(f"  shrunk to {draw}\n    {str(verdict)[:300]}", flush=True)
            if is_alone:
                print(verdict.details)
    print_counts(verdicts)
    return int(any(verdict.is_failure for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
