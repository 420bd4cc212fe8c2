"""Paddle's recurrent layers keep their weights in one flat buffer, and under two names each."""

import numpy as np
import pytest

from elastic.checkpoint import load
from tests.integration.paddle_jobs.parallel import recurrent


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "SimpleRNN"])
def test_a_recurrent_layer_trains_on_through_checkpoints(ranks_for, tmp_path, kind):
    ranks = ranks_for("dp=2")
    ranks.run("from tests.integration.paddle_jobs.parallel.recurrent import train")

    ranks.ask(f"train('sharding=2', {kind!r}, [0, 1], is_sharded=True, save='a')")
    ranks.ask(f"train('dp=2', {kind!r}, [2], is_sharded=False, save='b', load='a')")
    ranks.ask(f"train('pp=2', {kind!r}, [3], is_sharded=True, save='c', load='b')")

    found = load(tmp_path / "c")["model"]
    expected = recurrent.in_one_process(kind)
    assert found.keys() == expected.keys()
    for name, weight in expected.items():
        np.testing.assert_allclose(found[name], weight, rtol=0, atol=1e-5, err_msg=name)
