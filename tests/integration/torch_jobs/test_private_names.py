"""torch still has each private name that we use, and one that does not is refused in one line."""

import pytest
import torch
from torch import nn

import elastic
from elastic.checkpoint import CheckpointError, save
from elastic.frameworks.torch import _compat
from tests.support import private_names

pytestmark = pytest.mark.full_stack


@pytest.fixture(autouse=True)
def probing_afresh():
    _compat.problem.cache_clear()
    yield
    _compat.problem.cache_clear()


@pytest.mark.parametrize("name", _compat.PROBES)
def test_torch_has(name):
    _compat.PROBES[name]()


def test_no_private_name_is_used_outside_compat():
    assert private_names.outside_compat("torch") == []


def test_each_private_name_has_a_probe():
    assert private_names.without_probe("torch", _compat.PROBES) == []


def test_an_older_torch_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "__version__", "2.6.0+cu124")

    with pytest.raises(CheckpointError) as raised:
        save({"model": nn.Linear(2, 2)}, tmp_path / "saved")

    assert "needs torch 2.7 or later, and 2.6.0+cu124 is installed" in str(raised.value)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("version", ["2.7.0a0+ecf3bae40a.nv25.02", "2.10.0", "3.0.0.dev20280101"])
def test_a_vendors_build_or_a_newer_torch_is_tried(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)

    assert [
        _compat.problem(feature) for feature in _compat.FEATURES if _compat.problem(feature)
    ] == []


def test_a_missing_name_stops_only_the_feature_that_needs_it(monkeypatch):
    monkeypatch.delattr("torch.distributed.tensor.placement_types._StridedShard")

    with pytest.raises(elastic.TrainingError, match=r"parallelize needs torch\S+_StridedShard, "):
        elastic.parallelize(nn.Linear(2, 2), None)

    assert _compat.problem("elastic.init()") is None
