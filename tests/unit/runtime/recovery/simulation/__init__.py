"""A job's snapshots and checkpoints under a seeded schedule of faults.

The state machine, the buffer pools and the placement plan are real. The clock, the collectives,
the network, storage, and the rest of an agent are simulated. To read the story of a seed:

    python -m tests.unit.runtime.recovery.simulation SEED
"""

from tests.unit.runtime.recovery.simulation.job import Job


def simulate(seed):
    job = Job(seed)
    try:
        job.run()
    except Exception as error:
        end = f"{type(error).__name__}: {error} (python -m {__name__} {seed})"
        raise AssertionError("\n".join([*job.world.story, end])) from error
    return job
