"""What a seed stands for: a script with epochs, stages and habits, and the faults that it meets."""

import random
from dataclasses import dataclass

# The loops of each shape, as how many epochs each has. None is a bare loop of steps.
SHAPES = {
    "steps": [None],
    "epochs": [4],
    "stages": [None, None],
    "loop for each epoch": [None] * 5,
    "stages of epochs": [2, None, 2],
}
HABITS = {
    "sharded": "a ShardedOptimizer",
    "adam": "AdamW, and not SGD with momentum",
    "loader": "the data is a DataLoader",
    "dropout": "the model has dropout",
    "step_schedule": "a scheduler steps after each step",
    "epoch_schedule": "a scheduler steps before each loop of steps",
    "average": "an average of the weights is validated",
    "accumulate": "the optimizer steps every third time",
    "zero_first": "gradients are discarded before backward, not after the step",
    "thaw": "the first layer thaws in one step",
    "add_group": "and only then joins the optimizer",
    "new_optimizer": "each stage has its own optimizer",
    "noise": "the code before the steps draws a random number, which scales the loss",
    "break_steps": "the second loop of steps is left by break",
    "break_epochs": "early stopping by break",
    "stop": "early stopping by step.stop()",
}
# By how often each is drawn.
FAULTS = {
    "kill a worker": 5,
    "kill the job": 2,
    "preempt the job": 2,
    "kill a node": 2,
    "preempt a node": 1,
    "join": 2,
}
_CONFLICTS = [
    ("sharded", "thaw"),
    ("step_schedule", "epoch_schedule"),
    ("new_optimizer", "thaw"),
    ("new_optimizer", "sharded"),
    ("step_schedule", "add_group"),
    ("epoch_schedule", "add_group"),
    ("break_epochs", "stop"),
]


@dataclass(frozen=True)
class Draw:
    framework: str
    seed: int
    shape: str
    habits: tuple[str, ...]
    fault: str
    # Before the fault and after it, where the fault leaves a choice.
    workers: tuple[int, int]
    snapshots_each_step: bool

    def __str__(self):
        return f"{self.shape}; {' '.join(self.habits)}; {self.fault}, workers {self.workers}"

    def has(self, habit):
        assert habit in HABITS, habit
        return habit in self.habits

    def moments(self, points):
        """Returns the points of the script at which a fault strikes."""
        count = 3 if self.fault == "kill a worker" else 1
        return random.Random(f"{self.seed}/moments").sample(points, count)


def draw_from(framework, seed):
    """Each choice has a generator of its own, so a new habit leaves the others as they were."""

    def generator(choice):
        return random.Random(f"{framework}/{seed}/{choice}")

    fault = generator("fault").choices(list(FAULTS), list(FAULTS.values()))[0]
    habits = {habit for habit in HABITS if generator(habit).random() < 0.4}
    for habit, other in _CONFLICTS:
        if habit in habits:
            habits.discard(other)
    # Paddle has no public way to add a group.
    if "thaw" not in habits or framework == "paddle":
        habits.discard("add_group")
    if fault.endswith("the job"):
        # A new launch trains on after a break.
        habits -= {"break_steps", "break_epochs"}
    return Draw(
        framework=framework,
        seed=seed,
        shape=generator("shape").choice(list(SHAPES)),
        habits=tuple(sorted(habits)),
        fault=fault,
        workers=generator("workers").choice([(1, 2), (2, 1), (2, 2), (2, 3), (1, 1)]),
        snapshots_each_step=generator("snapshots").random() < 0.5,
    )
