"""The backward of each collective gives what one process gives, in float64."""

import pytest

from tests.integration.paddle_jobs.parallel import collectives


@pytest.mark.parametrize("backend", ["grpc", "gloo"])
@pytest.mark.parametrize(
    "call",
    [
        "fan_out",
        "summed",
        "gather, [2, 2, 2, 1], 0",
        "gather, [2, 2, 1, 0], -1",
        "gather_sequence, [2, 2, 1, 1], 1",
        "gather_sequence, [1, 1, 1, 0], 1",
        "exchange",
    ],
)
def test_a_collectives_gradient_is_that_of_one_process(ranks_for, call, backend):
    ranks = ranks_for(collectives.MESH, backend)
    ranks.run("from tests.integration.paddle_jobs.parallel import collectives")

    results = ranks.ask(f"collectives.gradients(collectives.{call})")

    assert sum(bool(expected) for _, expected in results) >= 3
    for found, expected in results:
        assert found == pytest.approx(expected, rel=0, abs=1e-12)
