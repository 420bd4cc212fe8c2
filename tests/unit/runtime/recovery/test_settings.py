"""An edited schedule goes on as one that had always been so, and a resize edits nothing."""

import logging
import random

import numpy as np
import pytest

import elastic
from elastic.checkpoint.state.flatten import FlatState
from elastic.errors import TrainingError
from elastic.runtime.recovery.state.extras import ExtraState
from elastic.runtime.recovery.state.rng import RngState
from elastic.runtime.recovery.state.settings import Origin

TORCH = {
    "none": lambda s, o, rate, n: None,
    "step": lambda s, o, rate, n: s.StepLR(o, n // 4, 0.5),
    "cosine": lambda s, o, rate, n: s.CosineAnnealingLR(o, n, eta_min=0.01),
    "restarts": lambda s, o, rate, n: s.CosineAnnealingWarmRestarts(o, n // 4, 2),
    "function": lambda s, o, rate, n: s.LambdaLR(o, lambda step: 1 - step / 32),
    "one cycle": lambda s, o, rate, n: s.OneCycleLR(o, rate, n),
    "sequence": lambda s, o, rate, n: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, total_iters=3), s.CosineAnnealingLR(o, n)], [3]
    ),
}
PADDLE = {
    "none": lambda s, rate, n: rate,
    "cosine": lambda s, rate, n: s.CosineAnnealingDecay(rate, n, eta_min=0.01),
    "restarts": lambda s, rate, n: s.CosineAnnealingWarmRestarts(rate, n // 4, 2),
    "warm-up": lambda s, rate, n: s.LinearWarmup(s.CosineAnnealingDecay(rate, n), 3, 0.0, rate),
}
SCHEDULES = [("torch", name) for name in TORCH]
SCHEDULES += [pytest.param("paddle", name, marks=pytest.mark.long) for name in PADDLE]


class Script:
    """One process of a job, up to its loop."""

    def __init__(self, framework, schedule, rate, length):
        ml = pytest.importorskip(framework)
        model = ml.nn.Linear(1, 1)
        if framework == "torch":
            self.optimizer = ml.optim.SGD(model.parameters(), rate, momentum=0.9)
            self.scheduler = TORCH[schedule](ml.optim.lr_scheduler, self.optimizer, rate, length)
            self.rate = lambda: self.optimizer.param_groups[0]["lr"]
        else:
            given = PADDLE[schedule](ml.optimizer.lr, rate, length)
            self.optimizer = ml.optimizer.SGD(given, model.parameters())
            self.scheduler = None if given is rate else given
            self.rate = self.optimizer.get_lr
        self.state = {"model": model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.extra_state = ExtraState()
        self.extra_state.begin_loop(self.state)

    def rates(self, steps):
        rates = []
        for _ in range(steps):
            rates.append(self.rate())
            self.optimizer.step()
            if self.scheduler:
                self.scheduler.step()
        return rates

    def resume(self, earlier, folder, *, sizes=(2, 2), is_this_launch=False):
        flat = FlatState(earlier.state, 0, 1)
        earlier.extra_state.add_to(flat)
        elastic.checkpoint.save(earlier.state, folder)
        # Twice, as when the end of an earlier loop is loaded first.
        for _ in range(2):
            elastic.checkpoint.load(folder, self.state)
            origin = Origin("it", *sizes, is_this_launch, is_newest=True)
            self.extra_state.restore(self.state, flat.extra, origin=origin, rank=0)


@pytest.mark.parametrize(("rate", "length"), [(0.25, 16), (0.5, 24), (0.25, 24)])
@pytest.mark.parametrize(("framework", "schedule"), SCHEDULES)
def test_an_edited_schedule_goes_on_from_its_position(tmp_path, framework, schedule, rate, length):
    first = Script(framework, schedule, 0.5, 16)
    edited = Script(framework, schedule, rate, length)
    first.rates(7)

    edited.resume(first, tmp_path / "saved")

    assert edited.rates(6) == pytest.approx(Script(framework, schedule, rate, length).rates(13)[7:])


@pytest.mark.parametrize(("framework", "schedule"), SCHEDULES)
def test_a_rate_that_follows_the_size_stays_as_it_began(tmp_path, framework, schedule):
    on_two, on_three, relaunched, on_four = (
        Script(framework, schedule, 0.125 * size, 16) for size in (2, 3, 3, 4)
    )
    rates = on_two.rates(2)

    on_three.resume(on_two, tmp_path / "a", sizes=(2, 3), is_this_launch=True)
    rates += on_three.rates(5)
    relaunched.resume(on_three, tmp_path / "b", sizes=(3, 3))
    rates += relaunched.rates(5)

    assert rates == Script(framework, schedule, 0.25, 16).rates(12)
    with pytest.raises(TrainingError, match=r"was 0\.\d+ and is now .* resume on 3 ranks"):
        on_four.resume(relaunched, tmp_path / "c", sizes=(3, 4))


def test_a_rate_that_is_set_between_two_loops_can_be_edited(tmp_path):
    first, edited = (Script("torch", "none", 0.5, 16) for _ in range(2))
    for script, rate in ((first, 0.25), (edited, 0.125)):
        script.optimizer.param_groups[0]["lr"] = rate
        script.extra_state.begin_loop(script.state)

    edited.resume(first, tmp_path / "saved")

    assert edited.rate() == 0.125


def test_a_generator_that_cannot_be_restored_is_named_and_does_not_repeat_itself(caplog):
    np.random.seed(0)
    at_step_0 = np.random.random()
    saved = RngState("cpu").dump()
    expected = random.random()
    np.random.seed(0)

    with caplog.at_level(logging.WARNING, "elastic"):
        RngState("cpu").load(saved + b"numpy 3 odd")

    assert "generator numpy cannot be restored" in caplog.text
    assert random.random() == expected and np.random.random() != at_step_0


def test_another_kind_of_global_numpy_generator_is_restored():
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        generators = RngState("cpu")
        saved = generators.dump()
        expected = np.random.random()
        generators.load(saved)
        assert np.random.random() == expected
    finally:
        np.random.set_bit_generator(usual)
