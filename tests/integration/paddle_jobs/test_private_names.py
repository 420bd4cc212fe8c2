"""Paddle still has each private name that we use, and one that does not is refused in one line."""

import re

import numpy as np
import paddle
import pytest
from paddle import nn

import elastic
from elastic import versions
from elastic.checkpoint import CheckpointError, load, save
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.distributed.groups import check_backend
from elastic.frameworks.paddle.optim import scaler
from tests.support import private_names

# For the probes that only read a class's code.
MAKERS = {
    "paddle.nn.Layer": nn.Layer,
    "paddle.nn.BatchNorm1D": lambda: nn.BatchNorm1D(2),
    "paddle.nn.Embedding": lambda: nn.Embedding(2, 2),
    "paddle.base.framework.EagerParamBase": lambda: nn.Linear(2, 2).weight,
    "paddle.optimizer.Optimizer": lambda: optimizer_of(nn.Linear(2, 2), paddle.optimizer.SGD),
    "paddle.optimizer.AdamW": lambda: optimizer_of(nn.Linear(2, 2)),
    "paddle.optimizer.Lamb": lambda: optimizer_of(nn.Linear(2, 2), paddle.optimizer.Lamb),
}


def optimizer_of(model, kind=paddle.optimizer.AdamW):
    return kind(0.1, parameters=model.parameters())


@pytest.fixture(autouse=True)
def probing_afresh():
    _compat.problem.cache_clear()
    yield
    _compat.problem.cache_clear()


@pytest.mark.parametrize("name", _compat.PROBES)
def test_paddle_has(name):
    _compat.PROBES[name]()

    owner, _, field = name.partition("().")
    if field and owner in MAKERS:
        with paddle.utils.unique_name.guard():
            assert hasattr(MAKERS[owner](), field)


def test_no_private_name_is_used_outside_compat():
    assert private_names.outside_compat("paddle") == []


def test_no_undocumented_module_is_used_outside_compat():
    undocumented = re.compile(
        r"paddle\.(base|pir|framework|io\.dataloader|distributed\.\w+\.base)\b"
    )
    files = (private_names.PACKAGE / "frameworks" / "paddle").rglob("*.py")

    assert [path.name for path in files if undocumented.search(path.read_text())] == ["_compat.py"]


def test_each_private_name_has_a_probe():
    assert private_names.without_probe("paddle", _compat.PROBES) == []


def number_of_next_tensor():
    return int(paddle.ones([1]).name.rpartition("_")[2])


def test_probes_draw_no_number_and_take_no_name():
    def after(probes):
        paddle.seed(0)
        with paddle.utils.unique_name.guard():
            before = number_of_next_tensor()
            for probe in probes:
                probe()
            tensors = number_of_next_tensor() - before
            layer = nn.Linear(2, 2)
            return tensors, layer.weight.name, layer.weight.tolist()

    assert after(_compat.PROBES.values()) == after([])


def refusal(feature, folder):
    """No job has begun, and none does."""
    model = nn.Linear(2, 2)
    error, call = {
        "elastic.init()": (elastic.TrainingError, lambda: elastic.init(framework="paddle")),
        "elastic.parallelize": (elastic.TrainingError, lambda: elastic.parallelize(model, None)),
        "ShardedOptimizer": (
            elastic.TrainingError,
            lambda: elastic.ShardedOptimizer(model, optimizer_of(model)),
        ),
        "scaler=": (elastic.TrainingError, lambda: scaler.scale_of(object(), None)),
        "a back end other than grpc": (ValueError, lambda: check_backend("gloo", "cpu")),
        "a checkpoint of Paddle's objects": (
            CheckpointError,
            lambda: save({"model": model}, folder / "saved"),
        ),
    }[feature]
    with pytest.raises(error) as raised:
        call()
    return str(raised.value)


NEEDED = {
    "elastic.init()": "paddle.base.core.eager.run_backward",
    "elastic.parallelize": "paddle.base.core.DenseTensor",
    "ShardedOptimizer": "paddle.base.layer_helper.LayerHelper",
    "scaler=": "paddle.amp.grad_scaler.AmpScaler",
    "a back end other than grpc": "paddle.base.core.ReduceOp",
    "a checkpoint of Paddle's objects": "paddle.Tensor._bump_inplace_version",
}


@pytest.mark.parametrize("feature", NEEDED)
def test_an_older_paddle_is_refused(monkeypatch, tmp_path, feature):
    monkeypatch.setattr(paddle, "__version__", "3.2.2")

    assert refusal(feature, tmp_path) == (
        f"{feature} needs paddlepaddle 3.3 or later, and 3.2.2 is installed. "
        "Upgrade with: pip install 'paddlepaddle>=3.3'"
    )


@pytest.mark.parametrize("feature", NEEDED)
def test_a_newer_paddle_is_refused_for_a_name_that_it_lacks(monkeypatch, tmp_path, feature):
    monkeypatch.setattr(paddle, "__version__", "9.0.0")
    monkeypatch.delattr(NEEDED[feature])

    (line,) = refusal(feature, tmp_path).splitlines()

    assert line.startswith(f"{feature} needs {NEEDED[feature]}")
    assert "which paddlepaddle 9.0.0 does not have" in line


def test_a_field_that_no_method_names_is_missing(monkeypatch):
    monkeypatch.setattr(nn, "Embedding", type("Embedding", (nn.Layer,), {}))

    problem = versions.PADDLE.problem("9.0.0", "cutting", _compat.PARALLELIZE)

    assert problem.startswith("cutting needs paddle.nn.Embedding()._padding_idx,")


def test_a_newer_paddle_is_tried_for_what_does_not_need_the_missing_name(monkeypatch, tmp_path):
    monkeypatch.setattr(paddle, "__version__", "9.0.0")
    monkeypatch.delattr(NEEDED["scaler="])

    save({"weight": paddle.ones([2])}, tmp_path / "saved")

    assert load(tmp_path / "saved")["weight"].tolist() == [1, 1]


def test_an_older_paddle_does_not_stop_a_checkpoint_with_nothing_of_its(monkeypatch, tmp_path):
    monkeypatch.setattr(paddle, "__version__", "2.6.2")
    state = {"weight": np.zeros(2)}

    save({"weight": np.ones(2)}, tmp_path / "saved")
    load(tmp_path / "saved", into=state)

    assert state["weight"].tolist() == [1, 1]


WITHOUT_NAMES = """
    import paddle
    paddle.__version__ = "2.6.2"
    del paddle.distributed.collective._new_process_group_impl
    del paddle.base.core.create_or_get_global_tcp_store, paddle.base.core.GeneratorState
    del paddle.pir.core.datatype_to_vartype, paddle.optimizer.ASGD, paddle.optimizer.NAdam
"""
UNCHANGED = """
    import sys
    was_warm = "paddle" in sys.modules
    import other_paddle
    import paddle
    print("drew", was_warm, paddle.rand([1], "float64").item())
    import elastic.frameworks.paddle.preloaded
    import elastic.frameworks.paddle.parallel.parallelize
"""


def test_a_script_starts_warm_on_a_paddle_that_lacks_names(cluster):
    cluster.write("site-packages/other_paddle.py", WITHOUT_NAMES)
    script = cluster.write("train.py", UNCHANGED)

    node = cluster.run("--nproc_per_node=2", script, env={"PYTHONPATH": "site-packages"})

    assert len(set(re.findall(r"drew True (\S+)", node.stdout))) == 2
