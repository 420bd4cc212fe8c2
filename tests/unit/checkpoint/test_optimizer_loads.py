"""An optimizer that a checkpoint has restored takes the steps that the saved one would have."""

import pytest
import torch
from torch import nn

from elastic.checkpoint import CheckpointError, load, save


class OwnAdamW(torch.optim.AdamW):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)


def convolution(kind):
    torch.manual_seed(0)
    model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    return {"model": model, "optimizer": kind(model.parameters(), 0.1, fused=True)}


def take_step(state, seed):
    torch.manual_seed(seed)
    state["model"](torch.randn(2, 3, 5, 5)).square().sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, OwnAdamW])
def test_moments_come_back_with_their_parameters_strides(tmp_path, kind):
    unbroken = convolution(kind)
    resumed = convolution(kind)
    take_step(unbroken, seed=1)
    save(unbroken, tmp_path / "saved")

    load(tmp_path / "saved", into=resumed)
    take_step(unbroken, seed=2)
    take_step(resumed, seed=2)

    assert torch.equal(resumed["model"].weight, unbroken["model"].weight)


def save_numbered(path):
    state = convolution(torch.optim.AdamW)
    take_step(state, seed=1)
    save({name: value.state_dict() for name, value in state.items()}, path)
    return state


def test_a_numbered_optimizer_goes_on_where_it_was(tmp_path):
    unbroken = save_numbered(tmp_path / "saved")
    resumed = convolution(torch.optim.AdamW)

    load(tmp_path / "saved", into=resumed)
    take_step(unbroken, seed=2)
    take_step(resumed, seed=2)

    assert torch.equal(resumed["model"].weight, unbroken["model"].weight)


@pytest.mark.parametrize(
    "groups, reason",
    [
        ([["weight"]], "its group 0 was saved with 2 parameters, and has 1"),
        ([["weight"], ["bias"]], "it was saved with 1 group, and has 2"),
        ([["bias", "weight"]], "misshapen"),
    ],
)
def test_numbers_do_not_go_to_other_parameters(tmp_path, groups, reason):
    save_numbered(tmp_path / "saved")
    model = nn.Conv2d(3, 4, 3)
    given = [{"params": [model.get_parameter(name) for name in group]} for group in groups]
    optimizer = torch.optim.AdamW(given)

    with pytest.raises(CheckpointError, match=reason):
        load(tmp_path / "saved", into={"model": model, "optimizer": optimizer})
    assert not optimizer.state
