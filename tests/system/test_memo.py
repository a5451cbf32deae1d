import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.system import memo


@given(st.integers(1, 200), st.integers(1, 2000), st.data())
def test_it_gives_what_would_be_made_and_makes_kept_rows_once(count, most_bytes, data):
    table, made = torch.arange(count * 3.0).view(count, 3), []

    def make(numbers):
        made.extend(numbers.tolist())
        return table[numbers], -table[numbers, :1]

    before, memo.MOST_BYTES = memo.MOST_BYTES, most_bytes
    try:
        remembered = memo.Memo(count, make)
        for _ in range(3):
            numbers = np.array(data.draw(st.lists(st.integers(0, count - 1), min_size=1)))
            first, second = remembered(numbers)
            assert torch.equal(first, table[numbers]) and torch.equal(second, -first[:, :1])
    finally:
        memo.MOST_BYTES = before
    kept = max(1, most_bytes // (16 * memo.BLOCK)) * memo.BLOCK
    kept = kept if 4 * kept >= count else memo.BLOCK
    assert all(made.count(number) == 1 for number in made if number < kept)
    assert len(remembered._tables[0]) <= kept
