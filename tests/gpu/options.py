"""The command line of `python -m tests.gpu`."""

import argparse
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Each is a file of tests in this folder.
TEST_PARTS = ("collectives", "axes", "recovery", "trainer")
PARTS = (*TEST_PARTS, "benchmark")


def parse():
    parser = argparse.ArgumentParser(
        prog="python -m tests.gpu",
        description="Tests and measures this checkout on the devices of this Python's torch.",
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("-k", dest="pattern", default="", help="chooses tests, as pytest's does")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels that this Python lacks")
    parser.add_argument(
        "--out",
        type=Path,
        default=ROOT / "build/gpu",
        help="gets summary.md and a log of each part",
    )
    parser.add_argument("--seconds", type=float, default=480, help="the deadline of the whole run")
    parser.add_argument("--devices", type=int, help="uses no more than this many")
    parser.add_argument(
        "--rehearse",
        choices=["cpu", "strict"],
        help="runs at a tiny size on the CPU, or on the strict test device",
    )
    return parser.parse_args()
