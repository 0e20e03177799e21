import math

import pytest

from benchmarks.routing.figures import cost_to_reach, share_of_cost
from benchmarks.routing.plan import CASES, TUNING_SEED, grid
from benchmarks.routing.store import Store

FAST = {"tokens": [0, 100, 200], "pass_at_1": [0.2, 0.6, 0.8]}
SLOW = {"tokens": [0, 100, 200], "pass_at_1": [0.2, 0.4, 0.5]}


def test_cost_is_read_between_points_and_a_target_out_of_reach_is_infinite():
    assert share_of_cost(FAST, SLOW, "tokens") == pytest.approx(75 / 200)
    assert share_of_cost(SLOW, FAST, "tokens") == math.inf
    assert cost_to_reach(FAST, 0.1, "tokens") == 0


def test_settings_are_chosen_on_the_tuning_seed_once_the_grid_is_whole(tmp_path):
    store, case = Store(tmp_path), CASES["epochs"]
    first, best, last = grid("stock")
    for settings, seed, curve in [(first, 0, FAST), (first, TUNING_SEED, SLOW), (best, TUNING_SEED, FAST)]:
        store.add(case, {"arm": "stock", "settings": settings, "seed": seed, "curve": curve})
    assert store.tuned_settings(case, "stock") is None
    store.add(case, {"arm": "stock", "settings": last, "seed": TUNING_SEED, "curve": SLOW})
    assert store.tuned_settings(case, "stock") == best
    assert store.measured(case, "stock") == []
