"""A user's script, as a draw has it: its arguments are the framework and the seed.

It writes its results to `results/`. At each point that has a file in `faults/`, the last rank dies
or waits for the test to deal the fault.
"""

import importlib
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np

import elastic
from tests.differential.faults.draws import SHAPES, draw_from

_SAMPLES = 22
_PATIENCE = 300


class Script:
    def __init__(self, draw):
        self.draw = draw
        self.parts = parts = importlib.import_module(
            f"tests.differential.faults.{draw.framework}_parts"
        )
        self.job = elastic.init(framework=draw.framework)
        self.points = []
        generator = np.random.default_rng(0)
        self.samples = [
            (generator.normal(size=6), generator.normal(size=3)) for _ in range(_SAMPLES)
        ]
        random.seed(0)
        model = parts.build_model(0.2 if draw.has("dropout") else 0.0)
        parts.set_trainable(model[0], not draw.has("thaw"))
        self.model = elastic.parallelize(model, self.job.mesh)
        self.state = {"model": self.model, "best": float("inf"), "steps": 0, "loops": 0}
        if draw.has("average"):
            self.state["average"] = parts.build_model(0.0)
        self.build_optimizer()

    def build_optimizer(self):
        draw = self.draw
        parts = self.parts
        trained = self.model[3] if draw.has("add_group") else self.model
        optimizer = parts.build_optimizer(trained.parameters(), draw.has("adam"))
        if draw.has("step_schedule") or draw.has("epoch_schedule"):
            self.state["scheduler"] = parts.build_scheduler(optimizer)
        if draw.has("sharded"):
            optimizer = elastic.ShardedOptimizer(self.model, optimizer)
        self.state["optimizer"] = optimizer

    def run(self):
        for stage, epochs in enumerate(SHAPES[self.draw.shape]):
            if stage and self.draw.has("new_optimizer"):
                self.build_optimizer()
            if epochs:
                self.train_epochs(stage, epochs)
            else:
                self.train(f"{stage}", self.state)
            self.validate(f"{stage}")
        self.write("final", self.parts.weights_of(self.model))

    def train_epochs(self, stage, epochs):
        for epoch in self.job.epochs(epochs, self.state):
            step = self.train(f"{stage}.{epoch}", None)
            self.validate(f"{stage}.{epoch}")
            if epoch == 2 and self.draw.has("stop"):
                step.stop()
            if epoch == 2 and self.draw.has("break_epochs"):
                break

    def train(self, place, own_state):
        draw = self.draw
        state = self.state
        state["loops"] += 1
        scale = 1 + random.random() if draw.has("noise") else 1
        if draw.has("epoch_schedule"):
            state["scheduler"].step()
        self.point(f"{place} top")
        if draw.has("loader"):
            steps = self.job.steps(self.parts.build_loader(self.samples), own_state, global_batch=6)
        else:
            steps = self.job.steps(
                4, own_state, dataset=self.samples, global_batch=6, micro_batch=2
            )
        step = None
        for step in steps:
            self.train_step(step, f"{place} step {step.index}", scale)
            if step.index == 2 and state["loops"] == 2 and draw.has("break_steps"):
                break
        return step

    def train_step(self, step, place, scale):
        draw = self.draw
        parts = self.parts
        state = self.state
        period = 3 if draw.has("accumulate") else 1
        if state["steps"] == 3 and draw.has("thaw"):
            parts.set_trainable(self.model[0], True)
            if draw.has("add_group"):
                parts.add_group(state["optimizer"], self.model[0])
        if state["steps"] % period == 0 and draw.has("zero_first"):
            parts.zero(state["optimizer"])
        step.forward_backward(self.model, lambda output, batch: scale * _loss(output, batch))
        self.point(f"{place} backward")
        state["steps"] += 1
        if state["steps"] % period == 0:
            state["optimizer"].step()
            if not draw.has("zero_first"):
                parts.zero(state["optimizer"])
        if draw.has("step_schedule"):
            state["scheduler"].step()
        if draw.has("average"):
            parts.update_average(state["average"], self.model)

    def validate(self, place):
        model = self.state.get("average", self.model)
        self.point(f"{place} validation")
        loss = self.job.evaluate(model, self.samples[:5], _loss, micro_batch=2)
        self.write(f"loss after {place}", [[loss, self.state["steps"]]])
        if loss < self.state["best"]:
            self.state["best"] = loss
            self.write("best", self.parts.weights_of(model))
        self.point(f"{place} validated")

    def write(self, name, arrays):
        if self.job.rank == 0:
            np.save(f"results/{name}.npy", np.concatenate(arrays))

    def point(self, name):
        self.points.append(name)
        fault = Path("faults", name)
        if self.job.rank != self.job.world_size - 1 or not fault.exists():
            return
        if self.draw.fault == "kill a worker":
            fault.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        print("waiting for the fault", flush=True)
        deadline = time.monotonic() + _PATIENCE
        while fault.exists() and time.monotonic() < deadline:
            time.sleep(0.01)


def _loss(output, batch):
    return ((output - batch[1]) ** 2).mean()


def main():
    Script(draw_from(sys.argv[1], int(sys.argv[2]))).run()
