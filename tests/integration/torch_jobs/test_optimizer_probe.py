"""Telling by trial whether an optimizer's update of one parameter depends on the others."""

import copy

import pytest
import torch
from torch import nn

from elastic.frameworks.torch.optim.probe import update_dependence
from elastic.runtime.optim.probe import UpdateDependence

pytestmark = pytest.mark.torch_stack


class Custom(torch.optim.Optimizer):
    """Moves each parameter by what `rule(gradient, all gradients)` gives."""

    def __init__(self, parameters, rule):
        super().__init__(parameters, {"lr": 0.1})
        self.rule = rule
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        (group,) = self.param_groups
        gradients = [parameter.grad for parameter in group["params"]]
        for parameter in group["params"]:
            parameter -= group["lr"] * self.rule(parameter.grad, gradients)


def total_of(gradients):
    return sum(gradient.norm().item() for gradient in gradients)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (lambda own, _: own / own.norm(), False),
        (lambda own, _: own + torch.randn_like(own), False),
        (lambda own, every: own / total_of(every), True),
        (lambda own, every: own / max(total_of(every) / 100, 1), True),
        (lambda own, every: own * sum(other.sign().sum() for other in every), True),
    ],
    ids=["own norm", "noise", "global norm", "rare clipping", "signs"],
)
def test_the_dependence_follows_the_rule_and_the_trial_leaves_no_trace(rule, expected):
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1))
    optimizer = Custom(model.parameters(), rule)
    # Its first rate is zero, and it wraps the optimizer's `step`.
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    model(torch.ones(3)).backward()
    weights = copy.deepcopy(model.state_dict())
    generator = torch.get_rng_state()

    assert update_dependence(optimizer) is (
        UpdateDependence.ALL_PARAMETERS if expected else UpdateDependence.PARAMETER
    )

    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert optimizer.steps == 0


class ClipsAfterWarmingUp(Custom):
    def __init__(self, parameters):
        super().__init__(parameters, self.update)

    def update(self, own, every):
        return own / total_of(every) if self.steps > 1000 and self.steps % 50 == 0 else own


class GrowsItsRate(Custom):
    """As D-Adaptation does, it uses its estimate only once that has outgrown the first rate."""

    def __init__(self, parameters):
        super().__init__(parameters, self.update)
        self.estimate = 0.0

    def update(self, own, every):
        self.estimate += 1e-9 * sum(other.sign().sum().item() for other in every)
        return own.sign() * max(1.0, self.estimate)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (ClipsAfterWarmingUp, UpdateDependence.ALL_PARAMETERS),
        (GrowsItsRate, UpdateDependence.UNKNOWN),
    ],
)
def test_an_optimizer_that_couples_parameters_only_later_does_not_pass(kind, expected):
    assert update_dependence(kind(nn.Linear(3, 5).parameters())) is expected
