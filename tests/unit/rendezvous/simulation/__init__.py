"""A job under a seeded schedule of faults.

The coordinator, the participants, `JobSession` and `LeaderLease` are real. The network, the clock,
etcd, the workers and the asyncio code around those parts are simulated. To read a seed's story:

    python -m tests.unit.rendezvous.simulation [embedded|failover|etcd|daemon] SEED
"""

from tests.unit.rendezvous.simulation.modes import MODES


def simulate(mode, seed):
    simulation = MODES[mode](seed)
    try:
        simulation.run()
    except Exception as error:
        end = f"{type(error).__name__}: {error} (python -m {__name__} {mode} {seed})"
        raise AssertionError("\n".join([*simulation.world.story, end])) from error
    return simulation
