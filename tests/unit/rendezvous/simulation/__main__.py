import argparse

from tests.unit.rendezvous.simulation import MODES, simulate

parser = argparse.ArgumentParser(description="Print the story of one schedule of faults.")
parser.add_argument("mode", nargs="?", choices=MODES, default="embedded")
parser.add_argument("seed", type=int)
arguments = parser.parse_args()
try:
    print("\n".join(simulate(arguments.mode, arguments.seed).world.story))
except AssertionError as story:
    print(story)
    raise SystemExit(1) from None
