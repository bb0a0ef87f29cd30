import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from trainloop.config.flags import config_from_dict
from trainloop.data.example import Example, Tokens
from trainloop.data.packing import divide_among_ranks, group_by_length, pack
from trainloop.data.schedule import Schedule

LENGTHS = st.lists(st.integers(1, 60), min_size=1, max_size=30)
NAMES = {"model_name": "m", "output_dir": "o"}
seeded = settings(derandomize=True, deadline=None)


@seeded
@given(LENGTHS, st.integers(1, 100), st.integers(1, 8), st.sampled_from([pack, group_by_length]))
def test_micro_batches_hold_every_row_once_within_both_limits(lengths, budget, max_rows, split):
    examples = [Example([Tokens([row] * length, [True] * length)], 1) for row, length in enumerate(lengths)]
    batches = split(examples, budget, max_rows)
    assert sorted(example.sequences[0].ids[0] for batch in batches for example in batch) == list(range(len(lengths)))
    for batch in batches:
        assert 1 <= len(batch) <= max_rows
        assert len(batch) == 1 or sum(example.tokens for example in batch) <= budget


@seeded
@given(LENGTHS, st.integers(1, 5))
def test_ranks_differ_by_at_most_one_row_of_tokens(lengths, ranks):
    shares = divide_among_ranks(range(len(lengths)), np.array(lengths), ranks)
    assert sorted(row for share in shares for row in share) == list(range(len(lengths)))
    loads = [sum(lengths[row] for row in share) for share in shares]
    assert max(loads) - min(loads) <= max(lengths)


def test_each_epoch_has_every_row_once_in_an_order_of_its_own():
    schedule = Schedule(10, global_batch_size=4, num_epochs=2)
    updates = [schedule.rows(step) for step in range(1, schedule.total_steps + 1)]
    assert list(map(len, updates)) == [4, 4, 2] * 2
    first, second = ([row for rows in epoch for row in rows] for epoch in (updates[:3], updates[3:]))
    assert sorted(first) == sorted(second) == list(range(10)) and first != second


def test_weights_set_each_sets_share_and_no_row_repeats_before_its_set_is_used_up():
    config = config_from_dict(NAMES | {"train_path": ["a", "b"], "train_weights": [3, 7], "global_batch_size": 20})
    schedule = Schedule.from_config([18, 2], config)
    epochs = [schedule.rows(step) for step in (1, 2, 3)]
    assert [sum(row < 18 for row in rows) for rows in epochs] == [6, 6, 6]
    assert sorted(row for rows in epochs for row in rows) == [*range(18), *[18] * 21, *[19] * 21]
