from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ablation.fit.knapsack import Option, solve

OPTIONS = st.builds(Option, st.integers(1, 60), st.sampled_from([0, 1e-6, 0.01, 0.3, 1, 2.5, 40]), st.just(""))


@given(st.lists(st.lists(OPTIONS, min_size=1, max_size=4), min_size=1, max_size=5), st.integers(0, 200))
def test_it_finds_what_trying_everything_finds(menus, room):
    fitting = [sum(o.cost for o in choice) for choice in product(*menus) if sum(o.size for o in choice) <= room]
    chosen = solve({str(item): menu for item, menu in enumerate(menus)}, room)
    assert (chosen is not None) == bool(fitting)
    if chosen:
        assert sum(option.size for option in chosen.values()) <= room
        assert sum(option.cost for option in chosen.values()) == pytest.approx(min(fitting), abs=1e-9)
