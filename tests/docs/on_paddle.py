"""Stand-ins for Paddle's blocks. A block also sees this module's own names, such as its imports."""

from functools import cached_property

import numpy as np
import paddle
import paddle.distributed.fleet

import elastic
import elastic.frameworks.paddle.preloaded
from elastic.frameworks.paddle.state import layouts
from tests.docs.stage import StandIns
from tests.integration.paddle_jobs.parallel import models


def build_model():
    return paddle.nn.Linear(4, 3)


def loss_fn(output, batch):
    return paddle.nn.functional.cross_entropy(output, batch[1])


class Classifier(StandIns):
    dataset = tuple((np.full(4, n / 10, np.float32), n % 3) for n in range(10))

    @property
    def job(self):
        return elastic.init()

    @cached_property
    def model(self):
        return build_model()

    @cached_property
    def scheduler(self):
        return paddle.optimizer.lr.StepDecay(0.1, 1)

    @cached_property
    def adamw(self):
        return paddle.optimizer.AdamW(self.scheduler, parameters=self.model.parameters())


class Alone(Classifier):
    mesh = None


class Saved(Alone):
    """An earlier run's files, in both forms."""

    def before(self):
        model = build_model()
        adamw = paddle.optimizer.AdamW(0.1, parameters=model.parameters())
        model(paddle.ones([1, 4])).sum().backward()
        adamw.step()
        paddle.save(model.state_dict(), "model.pdparams")
        paddle.save(adamw.state_dict(), "model.pdopt")
        state = {"model": model, "optimizer": adamw, "scheduler": self.scheduler}
        elastic.checkpoint.save(state, "for-paddle")
        self._weight = model.weight

    def after(self, names):
        assert paddle.equal_all(self.model.weight, self._weight)


class Uncut(Classifier):
    mesh = "tp=2"

    @cached_property
    def model(self):
        return models.llama()


class Plan(StandIns):
    mesh = "tp=2"

    def after(self, names):
        job = elastic.init()
        model = models.Own()
        elastic.parallelize(model, job.mesh, plan=names["plan"])
        data = {"dataset": models.Sentences(), "global_batch": 4, "micro_batch": 2}
        for step in job.steps(1, collate=models.pad, **data):
            assert step.forward_backward(model) > 0


class Fused(Alone):
    @cached_property
    def qkv(self):
        return paddle.nn.Linear(4, 12)

    def after(self, names):
        assert layouts.parts_of(self.qkv.weight) == layouts.parts_of(self.qkv.bias) == (1, 1, 1)


# By a phrase of the block. The rest get a classifier.
_SPECIAL = {
    "fleet.init(": Alone,
    "paddle.load(": Saved,
    '"for-paddle"': Saved,
    "fused_parts": Fused,
    "plan=None": Uncut,
    "plan = {": Plan,
}


def stand_ins_for(block):
    return next((kind for phrase, kind in _SPECIAL.items() if phrase in block.text), Classifier)()


def prepare_example(folder, argv):
    """They need no file."""
