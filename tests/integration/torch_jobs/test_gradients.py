"""Each collective's result, and its first two derivatives, are those of one process."""

import pytest


@pytest.mark.parametrize("backend", [pytest.param("grpc", marks=pytest.mark.full_stack), "gloo"])
@pytest.mark.parametrize(
    "call",
    [
        "fan_out",
        "summed",
        "gather, 4",
        "gather, 5",
        # The second rank has nothing.
        "gather, 1",
        "gather_sequence, 5",
        "exchange, [[1, 3], [2, 1]]",
        # The second rank gives nothing, and then takes nothing.
        "exchange, [[2, 3], [0, 0]]",
        "exchange, [[2, 0], [3, 0]]",
    ],
)
def test_a_collective_is_differentiated_as_in_one_process(ranks_for, call, backend):
    ranks = ranks_for("tp=2", backend)
    ranks.run("from tests.integration.torch_jobs import collectives")

    results = ranks.ask(f"collectives.compared('tp=2', collectives.{call})")

    for found, expected in results:
        assert expected
        assert found == pytest.approx(expected, rel=1e-10)
