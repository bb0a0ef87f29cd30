"""The comparison that all start-up checks share."""

import pytest
import torch

from trainloop.models.check.compare import Expected, by_norm, compare, problem_in

RIGHT = torch.tensor([3.0, 4.0])
BY_ENTRY, BY_NORM = {"x": Expected(RIGHT, 0.11, relative_to=RIGHT)}, by_norm({"x": RIGHT}, 0.11)


@pytest.mark.parametrize(
    ("found", "by_entry", "as_a_whole"),
    [
        ([3.3, 4.4], None, None),
        ([3.45, 4.0], "15.00%", None),
        ([3.6, 4.8], "20.00%", "20.00%"),
        ([3.0, torch.nan], "nan%", "nan%"),
        (None, "100.00%", "100.00%"),
    ],
)
def test_it_says_how_far_off_a_result_is(found, by_entry, as_a_whole):
    results = {"x": torch.tensor(found)} if found else {}
    for reference, error in ((BY_ENTRY, by_entry), (BY_NORM, as_a_whole)):
        assert problem_in(compare, results, reference) == (error and f"x is off by {error}")


def test_an_error_counts_against_the_candidate_unless_memory_ran_out():
    assert problem_in(int, "x").startswith("it fails with ValueError")
    with pytest.raises(RuntimeError, match="allocate"):
        problem_in(torch.empty, 2**60)
