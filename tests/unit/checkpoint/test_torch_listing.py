"""The quick walk over a module's state, against torch's own methods."""

import torch
from torch import nn

from elastic.frameworks.torch.state.modules import ModuleListing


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
