from pathlib import Path

import pytest

from benchmarks.routing.figures import area
from benchmarks.routing.plan import CASES, TUNING_SEED
from benchmarks.routing.store import Store
from trl_grpo_guard.demo import run

EARLY = {"tokens": [0, 100, 200], "pass_at_1": [0.2, 0.7, 0.7]}
LATE = {"tokens": [0, 100, 200], "pass_at_1": [0.2, 0.2, 0.9]}


def test_settings_are_chosen_by_area_on_the_tuning_seed_and_no_run_is_made_twice(tmp_path):
    made = []

    def train(case, arm, settings, seed):
        made.append((arm, settings, seed))
        return {"curve": EARLY if (arm, settings["learning_rate"]) == ("none", 3e-4) else LATE}

    store, case = Store(tmp_path, train), CASES["long-desk"]
    assert area(EARLY) == pytest.approx(0.575)
    assert store.measured(case, "group") == []
    runs = store.measured(case, "none")
    assert [each["settings"]["learning_rate"] for each in runs] == [3e-4] * 5
    assert TUNING_SEED not in [each["seed"] for each in runs]
    assert len(made) == len(set(map(str, made)))


def test_the_stored_results_are_whole_and_the_demo_gives_each_arm_its_tuned_settings():
    store = Store(
        Path(__file__).parents[2] / "benchmarks/routing/results", train=lambda *missing: pytest.fail(str(missing))
    )
    assert all(
        store.measured(case, arm) or arm != store.best_stock(case) for case in CASES.values() for arm in case.arms
    )
    case = CASES["long-desk"]
    best = store.best_stock(case)
    assert store.tuning(case, best)[0]["settings"] | {"scale_rewards": best} == run.STOCK
    assert store.tuning(case, "mixed")[0]["settings"] == run.MIXED
    assert store.tuning(case, "defaults")[0]["settings"].items() <= run.GUARD.items()
