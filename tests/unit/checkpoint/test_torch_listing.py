"""The quick walk over a module's state, against torch's own methods."""

from unittest import mock

import torch
from torch import nn

from elastic.checkpoint.state.flatten import FlatState
from elastic.frameworks.torch.state.modules import ModuleListing
from elastic.runtime.recovery.state.extras import ExtraState


def ids(pairs):
    return [(name, id(tensor)) for name, tensor in pairs]


def test_it_lists_what_torch_does():
    shared = nn.Linear(2, 2, bias=False)
    model = nn.Sequential(
        shared, nn.BatchNorm1d(2), nn.ModuleDict({"module": shared}), nn.LSTM(2, 2)
    )
    model.register_buffer("cache", torch.ones(1), persistent=False)
    model.register_module("absent", None)

    for listing in (ModuleListing(model), ModuleListing(nn.DataParallel(model))):
        assert listing.is_whole
        assert ids(listing.state.items()) == ids(model.state_dict(keep_vars=True).items())
        assert ids(listing.parameters) == ids(model.named_parameters(remove_duplicate=False))
        assert listing.buffers == set(map(id, model.buffers()))


def test_one_walk_finds_a_snapshots_tensors_what_is_frozen_and_the_modes(monkeypatch):
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Dropout(), nn.Linear(2, 2)))
    state = {"model": nn.DataParallel(model), "optimizer": torch.optim.SGD(model.parameters())}
    extras = ExtraState()
    extras.begin_loop(state)
    model[0].bias.requires_grad_(False)
    model[1][0].eval()
    walks = mock.create_autospec(ModuleListing.__init__, side_effect=ModuleListing.__init__)
    monkeypatch.setattr(ModuleListing, "__init__", walks)
    monkeypatch.setattr(nn.Module, "named_children", None)

    flat = FlatState(state)
    extras.add_to(flat)

    assert walks.call_count == 1
    assert list(flat.extra["frozen"]) == ["model/0.bias"]
    assert list(flat.extra["to_eval"]) == ["model.module.1.0"]


def test_a_module_that_has_a_say_in_its_state_is_asked():
    class Extra(nn.Module):
        def get_extra_state(self):
            return 1

    hooked = nn.Linear(2, 2)
    patched = nn.Linear(2, 2)
    hooked.register_state_dict_post_hook(lambda *_: None)
    patched.state_dict = dict

    assert not any(
        ModuleListing(nn.Sequential(module)).is_whole for module in (Extra(), hooked, patched)
    )
