"""The parts of the drawn script that are torch's."""

import torch
from torch import nn
from torch.utils.data import DataLoader

torch.set_default_dtype(torch.float64)


def build_model(dropout):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))


def build_optimizer(parameters, is_adam):
    if is_adam:
        return torch.optim.AdamW(parameters, 0.02)
    return torch.optim.SGD(parameters, 0.02, momentum=0.9)


def build_scheduler(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def build_loader(samples):
    return DataLoader(samples, batch_size=2, shuffle=True)


def set_trainable(layer, is_trainable):
    layer.requires_grad_(is_trainable)


def add_group(optimizer, layer):
    optimizer.add_param_group({"params": layer.parameters(), "lr": 0.005})


def zero(optimizer):
    optimizer.zero_grad()


@torch.no_grad()
def update_average(average, model):
    for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
        mean.lerp_(parameter, 0.3)


def weights_of(model):
    return [parameter.detach().numpy().ravel() for parameter in model.parameters()]
