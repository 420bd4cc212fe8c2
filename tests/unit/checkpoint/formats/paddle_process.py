"""Real Paddle, in a process of its own: `Paddle().train(...)` runs `train` there.

Each call numbers its layers from zero, as a new process would.
"""

import os
import pickle
import subprocess
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.storage.filesystem import storage_path

TOKENS = np.array([[1, 4, 2], [0, 3, 3]])


class Paddle:
    def __enter__(self):
        command = [sys.executable, "-m", __name__]
        root = Path(__file__).parents[4]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, cwd=root, **pipes)
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.communicate()

    def __getattr__(self, name):
        def call(*arguments, **options):
            pickle.dump((name, arguments, options), self._process.stdin)
            self._process.stdin.flush()
            failure, result = pickle.load(self._process.stdout)
            if failure:
                raise RuntimeError(failure)
            return result

        return call


def read(module, path):
    """With every tensor as an array."""
    with ExitStack() as opened:
        assert module.matches(storage_path(path))
        return mapped(module.read(storage_path(path), opened), LazyTensor, LazyTensor.array)


def write(module, state, path):
    state = mapped(state, np.ndarray, LazyTensor.of_array)
    return module.write(state, storage_path(path), lambda _: None)


def mapped(value, kind, change, made=None):
    made = {} if made is None else made
    if isinstance(value, kind):
        return made.setdefault(id(value), change(value))
    if isinstance(value, dict):
        return {key: mapped(child, kind, change, made) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(mapped(child, kind, change, made) for child in value)
    return value


def bits(value):
    return mapped(value, np.ndarray, lambda array: (array.dtype.name, array.shape, array.tobytes()))


def _network(dtype, tied):
    paddle.seed(1)
    nn = paddle.nn
    layers = {"embed": nn.Embedding(5, 4), "fc": nn.Linear(4, 6), "norm": nn.LayerNorm(6)}
    model = nn.Sequential(*layers.items(), ("head", nn.Linear(6, 4)))
    if tied:
        model.again = nn.Identity()
        model.again.weight = model.embed.weight
    # In mixed precision, a norm stays float32.
    for layer in model.children() if dtype != "float32" else ():
        if dtype == "float64" or layer is not model.norm:
            layer.to(dtype=dtype)
    return model


def train(
    steps,
    load=None,
    save=None,
    *,
    kind="AdamW",
    dtype="float32",
    tied=False,
    scheduled=False,
    layers_before=0,
    take_names=False,
    protocol=4,
    together=False,
    **options,
):
    """`load` and `save` are stems. Returns the model's and the optimizer's state dicts."""
    for _ in range(layers_before):
        paddle.nn.Linear(1, 1)
    model = _network(dtype, tied)
    if load:
        saved = paddle.load(f"{load}.pdparams")
        assert model.set_state_dict(saved) == ([], [])
        for key, tensor in model.state_dict().items() if take_names else ():
            tensor.name = saved[key].name
    rate = paddle.optimizer.lr.ExponentialDecay(0.01, 0.5) if scheduled else 0.01
    optimizer = getattr(paddle.optimizer, kind)(rate, parameters=model.parameters(), **options)
    if load:
        optimizer.set_state_dict(paddle.load(f"{load}.pdopt"))
    if options.get("multi_precision"):
        _fill_accumulators(model, optimizer, fresh=not load)
    for _ in range(steps):
        (model(paddle.to_tensor(TOKENS)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        if scheduled:
            rate.step()
    state = {"model": model.state_dict(), "opt": optimizer.state_dict()}
    if together:
        paddle.save(state | {"epoch": 7}, f"{save}.pdparams", protocol)
    elif save:
        paddle.save(state["model"], f"{save}.pdparams", protocol)
        paddle.save(state["opt"], f"{save}.pdopt", protocol)
    return mapped(state, paddle.Tensor, np.array)


def _fill_accumulators(model, optimizer, fresh):
    """Paddle has no 16-bit AdamW on a CPU. This is what its first step does before the kernel."""
    optimizer._create_accumulators(
        paddle.static.default_main_program().global_block(), model.parameters()
    )
    for key, tensor in optimizer.state_dict().items() if fresh else ():
        if "moment" in key:
            tensor.set_value(paddle.rand(tensor.shape))
    for master in optimizer._master_weights.values() if fresh else ():
        master.set_value(master + 1e-4)


def load(path):
    """Each tensor as its name, its type and its array."""
    saved = paddle.load(str(path), keep_name_table=True)
    return mapped(saved, paddle.Tensor, lambda t: (t.name, str(t.dtype), np.array(t)))


def save(state, path, dense=False, **options):
    tensors = mapped(state, np.ndarray, paddle.to_tensor)
    inner = mapped(tensors, paddle.Tensor, lambda tensor: tensor.value().get_tensor())
    paddle.save(inner if dense else tensors, str(path), **options)


def save_in_slices(state, path, most_bytes):
    """Paddle's own slicing, with its limit of a gigabyte made smaller."""
    function = paddle.framework.io_utils._unpack_saved_dict
    code = function.__code__
    assert 2**30 - 1 in code.co_consts
    constants = tuple(most_bytes if value == 2**30 - 1 else value for value in code.co_consts)
    function.__code__ = code.replace(co_consts=constants)
    try:
        save(state, path, protocol=3)
    finally:
        function.__code__ = code


def convolutional():
    """The state dict of a model with the other usual layers, and its internal names."""
    nn = paddle.nn
    model = nn.Sequential(
        *(nn.Conv2D(1, 2, 3), nn.BatchNorm2D(2), nn.Conv2D(2, 2, 3, bias_attr=False)),
        *(nn.Conv1D(2, 2, 3), nn.BatchNorm1D(2), nn.Linear(2, 3, bias_attr=False), nn.LayerNorm(3)),
    )
    state = model.state_dict()
    return mapped(state, paddle.Tensor, np.array), {key: t.name for key, t in state.items()}


def describe_dtypes(names):
    """What Paddle calls each that it has, and its size."""
    found = {name: getattr(paddle, name) for name in names if hasattr(paddle, name)}
    return {name: (str(dtype), paddle.core.size_of_dtype(dtype)) for name, dtype in found.items()}


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import paddle

    while sys.stdin.buffer.peek(1):
        name, arguments, options = pickle.load(sys.stdin.buffer)
        try:
            with paddle.utils.unique_name.guard():
                answer = None, globals()[name](*arguments, **options)
        except Exception:
            answer = traceback.format_exc(), None
        pickle.dump(answer, answers)
        answers.flush()
