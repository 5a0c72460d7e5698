from hypothesis import given
from hypothesis import strategies as st

from offprints.shared.lm.batching import batches_by_length


@given(st.lists(st.integers(1, 40)), st.booleans())
def test_every_sequence_is_in_one_batch_within_the_limits(lengths, longest_first):
    limits = {"max_size": 4, "max_tokens": 30, "max_stretch": 1.5}
    batches = batches_by_length(lengths, **limits, longest_first=longest_first)
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for batch in batches:
        shortest, longest = min(lengths[i] for i in batch), max(lengths[i] for i in batch)
        assert len(batch) <= 4 and longest <= 1.5 * shortest
        assert len(batch) == 1 or len(batch) * longest <= 30


def test_batches_are_full_and_equal_lengths_keep_their_order():
    lengths = [2, 9, 2, 5, 2]
    assert batches_by_length(lengths, max_size=3) == [[1, 3, 0], [2, 4]]
    assert batches_by_length(lengths, max_size=3, longest_first=False) == [[0, 2, 4], [3, 1]]
    assert batches_by_length(lengths, max_stretch=1) == [[1], [3], [0, 2, 4]]
