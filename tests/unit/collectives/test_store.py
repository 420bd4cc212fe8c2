"""What groups do with the job's store."""

import torch.distributed as dist

from elastic.collectives import store as store_module
from elastic.collectives.store import PrefixStore, missing_keys, set_once


def test_the_first_value_that_is_set_once_counts():
    store = PrefixStore(dist.HashStore(), "group")

    assert [set_once(store, "fault", value) for value in ("a", "b")] == ["a", "a"]


def test_a_rank_that_claims_a_key_and_dies_does_not_hold_up_the_others(monkeypatch):
    monkeypatch.setattr(store_module, "_CLAIM_TIMEOUT", 0.01)
    store = dist.HashStore()
    store.add("fault/claims", 1)

    assert set_once(store, "fault", "b") == "b"


def test_missing_keys_are_found_in_few_requests():
    keys = [str(number) for number in range(10_000)]
    requests = []

    def has_all(asked):
        requests.append(asked)
        return not {"17", "9999"}.intersection(asked)

    assert missing_keys(has_all, keys) == [17, 9999]
    assert len(requests) == 300
