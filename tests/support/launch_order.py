"""Checks what each rank has launched on its device, in either framework."""

import graphlib
import itertools
from collections import Counter, defaultdict


def assert_one_order(launches_by_rank):
    """Each rank has a list of (communicator, call). One order of all calls must agree with each."""
    calls = defaultdict(lambda: defaultdict(list))
    order = graphlib.TopologicalSorter()
    for rank, launches in enumerate(launches_by_rank):
        counts = Counter()
        numbered = []
        for communicator, call in launches:
            calls[communicator][rank].append(call)
            counts[communicator] += 1
            numbered.append((communicator, counts[communicator]))
        for earlier, later in itertools.pairwise(numbered):
            order.add(later, earlier)
    for communicator, by_rank in calls.items():
        first, *others = by_rank.values()
        assert others, f"one rank is alone in {communicator}"
        assert all(theirs == first for theirs in others), f"the ranks differ in {communicator}"
    # It raises if there is a cycle.
    order.prepare()
