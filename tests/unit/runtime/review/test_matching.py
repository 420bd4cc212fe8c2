"""Which tensors on different ranks count as copies of one parameter."""

from elastic.runtime.review.matching import Candidate, match


def test_tensors_that_look_alike_are_matched_by_age_or_value_or_not_at_all():
    def candidates(*ages_and_checksums):
        return [Candidate(7, age, checksum, True) for age, checksum in ages_and_checksums]

    by_age = match([candidates((0, 5), (1, 5)), candidates((9, 5), (3, 5))])
    by_value = match([candidates((None, 5), (None, 6)), candidates((None, 6), (None, 5))])
    by_nothing = match([candidates((None, 5), (None, 5))] * 2)

    assert by_age == by_value == ([[0, 1], [1, 0]], [])
    assert by_nothing == ([], [(0, 0), (0, 1), (1, 0), (1, 1)])
