"""A job on a stream whose ranks take turns in this process, and can be restarted on any number."""

import contextlib
import copy
from types import SimpleNamespace

from elastic.runtime.data.steps import DataOptions, data_of
from elastic.runtime.loop.step import LoopContext
from tests.support.streaming import Plain


def stream_of(dataset, rank=0, ranks=1, **options):
    # Ranks that take turns cannot wait for each other, so each is a world of its own.
    alone = SimpleNamespace(world_size=1)
    mesh = SimpleNamespace(data_rank=rank, data_size=ranks, backend=Plain, sizes=alone)
    epoch = options.pop("epoch", None)
    options = {"global_batch": 4, "micro_batch": 2, "shards": 2} | options
    return data_of(mesh, DataOptions(dataset=dataset, **options), epoch=epoch)


class SimulatedJob:
    def __init__(self, dataset, **options):
        self.dataset = dataset
        self.options = options
        self.saved = None
        # For each step: its micro-batches by their seeds, its names, and the rounds of each rank.
        self.batches = []
        self.names = []
        self.rounds = []

    def run(self, steps, ranks=1, skips=(), **changes):
        loop = LoopContext(range(len(self.batches), len(self.batches) + steps), print, skips=skips)
        states = []
        loops = []
        with contextlib.ExitStack() as stack:
            for rank in range(ranks):
                data = stream_of(self.dataset, rank, ranks, **self.options | changes)
                states.append(data.kept_with({})["elastic.stream"])
                states[-1].load_state_dict(copy.deepcopy(self.saved))
                loops.append(stack.enter_context(contextlib.closing(data.steps(loop))))
            for each in zip(*loops, strict=True):
                self._note(each)
        self._save([state.state_dict() for state in states])
        return self

    @property
    def samples(self):
        return [sample for step in self.batches for batch in step.values() for sample in batch]

    def _note(self, steps):
        of_ranks = [step.forward_backward(None) for step in steps]
        loaded = [micro_batch for of_rank in of_ranks for micro_batch in of_rank]
        real = [(spec.seed, batch) for batch, spec in loaded if not spec.is_padding]
        assert len(dict(real)) == len(real)
        assert all(batch for batch, _ in loaded)
        assert all(step.samples == steps[0].samples for step in steps)
        (rounds,) = {len(of_rank) for of_rank in of_ranks}
        self.batches.append(dict(real))
        self.names.append(steps[0].samples)
        self.rounds.append(rounds)

    def _save(self, states):
        positions = {}
        for state in states:
            assert (state["batch"], state["given"]) == (states[0]["batch"], states[0]["given"])
            for shard, position in state["positions"].items():
                assert positions.setdefault(shard, position) == position
        self.saved = states[0] | {"positions": positions}
