import argparse

from tests.unit.runtime.recovery.simulation import simulate

parser = argparse.ArgumentParser(description="Print the story of one schedule of faults.")
parser.add_argument("seed", type=int)
try:
    print("\n".join(simulate(parser.parse_args().seed).world.story))
except AssertionError as story:
    print(story)
    raise SystemExit(1) from None
