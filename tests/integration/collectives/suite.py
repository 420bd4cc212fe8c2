"""One suite for every back end and framework, on real ranks. The cases are in `conformance.py`."""

from typing import NamedTuple

import pytest

from tests.support.puppet_job import PuppetJob

PRELUDE = "from tests.integration.collectives.conformance import *"


class Ranks(NamedTuple):
    job: PuppetJob
    backend: str
    device: str

    @property
    def size(self):
        return len(self.job.workers)

    def run(self, case):
        answers = self.job.ask(f"run({case!r}, {self.backend!r}, {self.device!r})")
        failures = [
            f"rank {rank}: {answer['failure']}"
            for rank, answer in enumerate(answers)
            if "failure" in answer
        ]
        assert not failures, "\n".join(failures)
        return [answer["result"] for answer in answers]


class Suite:
    """A module that derives from it has a fixture `ranks`."""

    @pytest.mark.parametrize(
        "case",
        [
            "every_reduction_of_every_dtype",
            "every_dtype_moves_bit_for_bit",
            "empty_and_single_elements",
            "megabytes",
            "a_nan_wins_and_infinities_compare",
            "in_place",
            "unusual_tensors",
            "calls_under_way_together",
            "a_call_does_not_wait_for_a_late_rank",
            "messages_find_their_tags",
            "a_message_needs_only_its_two_ranks",
            "receive_from_anyone",
            "overlapping_groups_on_threads",
            "abort_ends_calls_now_and_later",
            "a_message_that_does_not_fit_is_an_error",
            "a_timeout_names_who_never_came",
            "close_lets_calls_finish",
            "a_bad_call_leaves_the_group_usable",
        ],
    )
    def test_case(self, ranks, case):
        ranks.run(case)

    def test_a_reduction_has_the_same_bits_on_every_rank_and_run(self, ranks):
        assert len({*ranks.run("hash_of_rounded_sums"), *ranks.run("hash_of_rounded_sums")}) == 1

    def test_groups_follow_the_axes_of_the_mesh(self, ranks):
        everyone = list(range(ranks.size))

        for rank, (tp, dp, pp, both) in enumerate(ranks.run("groups_along_axes")):
            if ranks.size == 4:
                assert (tp, dp) == ([[0, 1], [2, 3]][rank // 2], [[0, 2], [1, 3]][rank % 2])
            else:
                assert (tp, dp) == ([rank], everyone)
            assert (pp, both) == ([rank], everyone)
