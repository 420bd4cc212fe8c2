"""The parts of the drawn script that are Paddle's."""

import paddle
from paddle import nn
from paddle.io import DataLoader

paddle.set_default_dtype("float64")


def build_model(dropout):
    paddle.seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))


def build_optimizer(parameters, is_adam):
    groups = [{"params": list(parameters)}]
    if is_adam:
        return paddle.optimizer.AdamW(0.02, parameters=groups)
    return paddle.optimizer.Momentum(0.02, parameters=groups)


def build_scheduler(optimizer):
    scheduler = paddle.optimizer.lr.ExponentialDecay(0.02, 0.9)
    optimizer.set_lr_scheduler(scheduler)
    return scheduler


def build_loader(samples):
    class Samples(paddle.io.Dataset):
        def __len__(self):
            return len(samples)

        def __getitem__(self, index):
            return samples[index]

    return DataLoader(Samples(), batch_size=2, shuffle=True)


def set_trainable(layer, is_trainable):
    for parameter in layer.parameters():
        parameter.stop_gradient = not is_trainable


def zero(optimizer):
    optimizer.clear_grad()


@paddle.no_grad()
def update_average(average, model):
    for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
        mean.set_value(0.7 * mean + 0.3 * parameter)


def weights_of(model):
    return [parameter.numpy().ravel() for parameter in model.parameters()]
