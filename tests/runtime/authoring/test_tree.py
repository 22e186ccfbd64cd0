import pytest
from hypothesis import given
from hypothesis import strategies as st

from stratagem.authoring import Tree


def test_selection_goes_level_by_level():
    root = Tree("root", visits=5)
    strong, weak = root.children = [
        Tree(n, root, value=v, visits=2) for n, v in enumerate((0.8, 0.3))
    ]
    strong.children = [Tree("under the strong", strong, value=0.1)]
    weak.children = [Tree("best of all", weak, value=1.0)]
    assert root.select(1.0).content == "under the strong"
    strong.visits, root.visits = 40, 43
    assert root.select(1.0).content == "best of all"


@given(st.lists(st.floats(0, 1), min_size=1))
def test_a_value_is_the_running_mean(rewards):
    leaf = Tree("leaf", root := Tree("root"), value=0.5)
    for reward in rewards:
        leaf.back_up(reward)
    assert leaf.value == pytest.approx((0.5 + sum(rewards)) / (len(rewards) + 1))
    assert leaf.visits == root.visits == len(rewards) + 1


def test_selection_skips_exhausted_subtrees():
    root = Tree("root")
    best, other = root.add("best", value=1.0), root.add("other", value=0.1)
    end = best.add("end", closed=True)
    assert (end.path, best.exhausted, root.exhausted) == ([best, end], True, False)
    assert root.select(1.0) is other
    other.closed = True
    assert root.exhausted
