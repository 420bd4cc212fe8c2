"""The random state of a rank that has none saved."""

import random

import numpy as np

from elastic.runtime.recovery.state.rng import RngState


def test_a_new_rank_shares_the_generators_that_all_share_and_has_the_others_to_itself():
    def begin(rank):
        random.seed(0)
        np.random.seed(rank)
        return RngState("cpu")

    def draw():
        return random.random(), np.random.random()

    first = begin(0)
    draw()
    saved = first.dump()
    next_of_first = draw()
    begin(1)
    at_step_0 = draw()

    newcomer = begin(1)
    newcomer.adopt(saved, {"numpy": newcomer.digests()["numpy"]}, step=1)

    shared, own = draw()
    assert shared == next_of_first[0] and own not in (next_of_first[1], at_step_0[1])
