"""The only part of these scripts that is for the test: it reports, and holds a generation."""

import os
import sys
import time

GENERATION = int(os.environ.get("ELASTIC_GENERATION", 1))
STEPS = 12
_steps = []


def after_step(step, warm):
    """`warm` is the modules that were there before the script's first line."""
    _steps.append(step)
    print(f"generation {GENERATION} of {os.environ.get('WORLD_SIZE')} did step {step}")
    if len(_steps) == 3:
        late = (name for name in sys.modules.keys() - warm)
        print("imported late:", *sorted(late))
        if GENERATION < 3:
            print(f"generation {GENERATION} is held")
            while True:
                time.sleep(60)
