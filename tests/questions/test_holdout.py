import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import PipelineError
from pipeline.questions.holdout import folds, held_by_name, hold_out, shared_groups

rows = st.lists(st.tuples(st.integers(0, 40), st.none() | st.integers(0, 30)), max_size=60)


def sides(questions, spell="g{}".format):
    keys = [f"key{picture}" for picture, _ in questions]
    groups = ["" if group is None else spell(group) for _, group in questions]
    return dict(
        zip(
            questions, zip(hold_out(keys, groups), folds(keys, groups, 3), strict=True), strict=True
        )
    )


@given(rows, st.randoms())
def test_order_names_and_copies_change_no_split_and_nothing_straddles_one(questions, random):
    questions += [(picture, None) for picture in (50, 51, 52)]
    found = sides(questions)
    again = questions + random.sample(questions, 3)
    random.shuffle(again)
    assert sides(again, lambda group: str(99 - group)) == found
    for (picture, group), side in found.items():
        linked = (s for (p, g), s in found.items() if p == picture or g == group is not None)
        assert set(linked) == {side}
    assert {held for held, _ in found.values()} == {True, False}
    assert {fold for _, fold in found.values()} == {0, 1, 2}


def test_a_tenth_is_held_and_folds_are_even_whatever_the_groups():
    keys = list(map(str, range(200)))
    for groups in ([""] * 200, ["large"] * 40 + [str(n // 4) for n in range(160)]):
        assert hold_out(keys, groups).sum() == 20
        assert np.bincount(folds(keys, groups, 5)).tolist() == [40] * 5


def test_one_group_cannot_be_parted():
    assert not hold_out(list("abcdefghijkl"), ["g"] * 12).any()
    with pytest.raises(PipelineError, match="2 folds"):
        folds(["a", "b"], ["g", "g"], 2)


def test_the_split_of_released_runs_is_kept():
    table = pa.table({"image": [f"{n}.jpg" for n in range(30)]})
    assert np.flatnonzero(held_by_name(table)).tolist() == [15, 20, 25]


def test_shared_groups():
    assert shared_groups(pa.table({"group": ["a", "b", ""]}), pa.table({"group": ["b", ""]})) == [
        "b"
    ]
