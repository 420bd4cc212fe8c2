"""The training script and the launcher's flags of one seed. Every start runs the same."""

from elastic.runtime.recovery.decisions.schedule import Intervals
from elastic.snapshot.metadata import SaveRequest

_CALM_STEPS = 30
# Long enough together for every retry of a checkpoint, however far its delay has grown.
_CALM_STEP_TIME = 15.0


class Script:
    def __init__(self, random):
        self.nodes = random.randint(1, 4)
        self.workers = random.choice([1, 1, 2])
        self.replicas = random.choice([0, 1, 1, 1, 2])
        self.is_sharded = random.random() < 0.7
        self.intervals = Intervals(
            snapshot_steps=random.choice([0, 0, 1, 3]),
            checkpoint_steps=random.choice([0, 5, 11]),
            checkpoint_seconds=random.choice([3, 600]),
            milestone_steps=random.choice([0, 0, 9]),
        )
        # Faults strike until this step. Half of the jobs then train on in peace.
        self.stormy_steps = random.randint(10, 30)
        self.total = self.stormy_steps + random.choice([0, _CALM_STEPS])
        self._step_time = random.choice([0.02, 0.1, 0.5])

        def some_steps(counts):
            return random.sample(range(1, self.stormy_steps), random.choice(counts))

        kinds = [SaveRequest.SAVE, SaveRequest.KEEP]
        # `step.save()` on all ranks, and on the last rank alone.
        self.requests = {step: random.choice(kinds) for step in some_steps([0, 1, 3])}
        self.lone_requests = {step: random.choice(kinds) for step in some_steps([0, 0, 0, 1])}
        self.epoch_ends = set(some_steps([0, 0, 2]))
        self.has_frozen = random.random() < 0.4
        # Writes to frozen weights that only a hash of every byte shows.
        self._frozen_writes = some_steps([0, 1, 2])
        self._first_nan = min(some_steps([0] * 19 + [1]), default=None)

    def __str__(self):
        return ", ".join(f"{name.strip('_')}={value}" for name, value in vars(self).items())

    def step_time(self, step):
        return self._step_time if step <= self.stormy_steps else _CALM_STEP_TIME

    def frozen_version(self, step):
        return sum(written <= step for written in self._frozen_writes)

    def is_finite(self, step):
        return self._first_nan is None or step < self._first_nan

    def requested_checkpoints(self):
        """Returns those that must be of their very step, unless a fault prevents it."""
        milestones = self._multiples_of(self.intervals.milestone_steps)
        return self.requests | dict.fromkeys(milestones, SaveRequest.KEEP)

    def due_checkpoints(self):
        """Returns the kind of checkpoint that falls due at each step that has one."""
        periodic = self._multiples_of(self.intervals.checkpoint_steps)
        due = dict.fromkeys([*periodic, self.total], SaveRequest.SAVE)
        for step, kind in [*self.requested_checkpoints().items(), *self.lone_requests.items()]:
            due[step] = max(kind, due.get(step, kind))
        return due

    def _multiples_of(self, every):
        return range(every, self.total + 1, every) if every else ()
