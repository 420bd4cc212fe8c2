"""One walk serves a snapshot and a checkpoint, so the two see the same state."""

import numpy as np
import pytest

from elastic import PerRank
from elastic.checkpoint import CheckpointError
from elastic.checkpoint.state.entries import TensorEntry, Value
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.values import EXTRA


class Counting:
    calls = 0

    def state_dict(self):
        self.calls += 1
        return {"total": np.ones(2), "epoch": 3}


def state_of(step=0, width=2):
    weight = np.ones(width)
    return {"a": weight, "tied": [weight, step], "own": PerRank(weight), "counting": Counting()}


def test_the_table_has_the_tensors_and_values_that_the_walk_found():
    flat = FlatState(state_of(), rank=1, size=2)
    flat.add_extra({"loss": np.zeros(1)})
    flat.add_extra({"tokens": 7})

    table = flat.describe()

    entries = table.shared | table.own
    assert {key for key in entries if isinstance(entries[key], TensorEntry)} == set(flat.tensors)
    encoded = {key: entry.encoded for key, entry in entries.items() if isinstance(entry, Value)}
    assert encoded == dict(flat.values)
    assert list(table.shared)[-3:] == [(EXTRA,), (EXTRA, "loss"), (EXTRA, "tokens")]


def test_a_ranks_own_tensor_is_not_tied_to_a_shared_one():
    table = FlatState(state_of(), rank=1, size=2).describe()

    assert table.shared["tied", 0].tied == ("a",)
    assert table.own["own", 1].tied is None


def test_a_checkpoints_walk_gives_the_table_that_a_snapshots_does():
    state = state_of()

    assert (
        FlatState(state, probe_tensors=False).describe().shared
        == FlatState(state).describe().shared
    )


def test_describing_asks_no_object_for_its_state_again():
    state = state_of()

    FlatState(state).describe()

    assert state["counting"].calls == 1


def test_the_structure_changes_with_a_shape_but_not_with_a_value():
    structure = FlatState(state_of()).structure

    assert FlatState(state_of(step=1)).structure == structure
    assert FlatState(state_of(width=3)).structure != structure


@pytest.mark.parametrize("probe_tensors", [True, False])
@pytest.mark.parametrize("value", [object(), np.array(["text"]), {object(): np.ones(1)}])
def test_what_cannot_be_saved_is_refused_by_its_key(probe_tensors, value):
    with pytest.raises(CheckpointError, match=r"^outer/#0 is a .*which a checkpoint cannot hold"):
        FlatState({"outer": [value, np.ones(1)]}, probe_tensors=probe_tensors).describe()
