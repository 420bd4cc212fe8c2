"""Which changes between two epochs are put down to a resize."""

import pytest

from elastic.errors import TrainingError
from elastic.runtime.recovery.epoch_length import EpochLength, check_epoch_length

BEFORE = EpochLength(total=10, order={"length": 80, "global_batch": 8}, world_size=2, run="first")


@pytest.mark.parametrize(
    "changes",
    [
        {"total": 11},
        {"total": 5, "run": "second"},
        {"total": 5, "order": {"length": 40, "global_batch": 8}},
        {"order": {"length": 80, "global_batch": 16}},
    ],
)
def test_a_change_that_may_come_from_the_size_is_refused_only_on_another(changes):
    check_epoch_length(BEFORE, BEFORE._replace(**changes), step=10)
    with pytest.raises(TrainingError, match="--resume-from 10"):
        check_epoch_length(BEFORE, BEFORE._replace(world_size=4, **changes), step=10)


@pytest.mark.parametrize(
    "changes",
    [{}, {"total": 11, "run": "second"}, {"total": 11, "order": {"length": 88, "global_batch": 8}}],
)
def test_a_change_that_an_edit_or_other_data_explains_is_not(changes):
    check_epoch_length(BEFORE, BEFORE._replace(world_size=4, **changes), step=10)
