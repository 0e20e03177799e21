import tracemalloc

import numpy as np
import pytest

from trl_grpo_guard import hint_stages
from trl_grpo_guard.routing.groups import route_groups
from trl_grpo_guard.routing.ledger import NO_HINT, Ledger, Task, TaskStatus
from trl_grpo_guard.routing.lifecycle import Attempt, Lifecycle
from trl_grpo_guard.settings import RunSettings

pytestmark = pytest.mark.tiny(share_prefixes=False, max_completion_length=3, num_hidden_layers=1)


def test_routes_by_the_reference_values():
    total = np.array(
        [[0.92, 0.31, 0.68, 0.14], [0.96, 0.97, 0.95, 0.96], [0.10, 0.12, 0.08, 0.11], [1, np.nan, np.nan, np.nan],
         [np.float32(0.9), np.nan, 0.9, 0.9], [0.9, 0.9, 0.9, 0.89]]
    )  # fmt: skip
    routes = route_groups(total, total, np.zeros(6, bool), RunSettings())
    assert routes.tolist() == ["train", "mastered", "unsolved", "unscored", "mastered", "unsolved"]


def live(successes, stages=1, hints=0, reward=lambda step: 0.0, **settings):
    """The task after each group, which is always drawn at its current stage."""
    lifecycle, task, history = Lifecycle(RunSettings(**settings)), Task(1, "task", 0, 0, stages, stages - 1), []
    for step, success in enumerate(successes, 1):
        route = {0: "unsolved", 1: "mastered"}.get(success, "train")
        attempt = Attempt(
            route, success, success or reward(step), 0.0, task.stage, task.hint, hints, task.on_real_task, step
        )
        lifecycle.observe(task, attempt)
        history.append(Task(*(getattr(task, name) for name in Task.__slots__)))
    return history


def test_stages_unlock_in_order_and_end_with_the_real_task():
    history = live([0, 0.25, 0.5, 0.75, 0, 0, 1, 0.5], stages=3)
    assert [task.stage for task in history] == [0, 0, 0, 1, 1, 1, 2, 2]
    assert [task.succeeded for task in history] == [False] * 7 + [True]
    assert history[-1].status == TaskStatus.LEARNING
    assert (history[-1].solved_at, history[-1].groups_unsolved, history[-1].staged_steps) == (8, 7, 7)


def test_a_stalled_stage_gets_hints_before_it_is_blocked():
    history = live([0, 0, 0, 1, 1, 0, 0, 0, 0], stages=2, hints=2, blocked_after=4)
    assert [task.hint for task in history] == [NO_HINT, NO_HINT, 0, 1, *[NO_HINT] * 5]
    assert [task.status for task in history] == [TaskStatus.STAGED] * 8 + [TaskStatus.BLOCKED]
    ledger = Ledger(1)
    ledger.put(history[-1])
    assert ledger["task"].blocked_because == "no success at stage 1 of 2 in 4 steps, and its reward did not rise from 0"


def test_a_task_is_not_blocked_while_its_reward_rises_or_once_it_has_succeeded():
    assert live([0] * 4, blocked_after=4)[-1].status == TaskStatus.BLOCKED
    assert live([0] * 12, reward=lambda step: 0.05 * step, blocked_after=4)[-1].status == TaskStatus.RESTING
    assert live([0.25] + [0] * 12, blocked_after=4)[-1].status == TaskStatus.RESTING
    assert live([0] * 4 + [0.25], blocked_after=4)[-1].status == TaskStatus.LEARNING


@pytest.mark.parametrize(("stage", "tries"), [(0, 4), (1, 16)])
def test_a_stuck_stage_is_given_longer_once_an_earlier_one_was_passed(stage, tries):
    lifecycle, task = Lifecycle(RunSettings(blocked_after=4)), Task(1, "task", 0, 0, 3, stage, TaskStatus.STAGED)
    attempts = (Attempt("unsolved", 0.0, 0.0, 0.0, stage, NO_HINT, 0, False, step) for step in range(1, 30))
    assert [lifecycle.observe(task, attempt) for attempt in attempts].index("blocked") + 1 == tries


@pytest.mark.parametrize(("task_column", "stages", "groups"), [(None, 1, 1), ("kind", 1, 2), ("kind", 2, 4)])
def test_a_hint_comes_as_soon_as_the_task_or_its_stage_is_stuck(task_column, stages, groups):
    history = live([0] * 5, stages=stages, hints=3, task_column=task_column)
    assert [task.hint for task in history].index(0) + 1 == groups


def test_a_hint_that_never_succeeds_is_given_up_for_good():
    history = live([0] * 19, hints=3)
    assert [task.hint for task in history] == [0] * 6 + [NO_HINT] * 13
    assert [task.status for task in history[-2:]] == [TaskStatus.RESTING, TaskStatus.BLOCKED]


def test_a_hint_that_fails_after_the_last_stage_does_not_start_the_stages_again():
    history = live([0, 1] + [0] * 20, stages=2, hints=1, blocked_after=4)
    assert [task.stage for task in history] == [0] + [1] * 21
    assert history[-1].status == TaskStatus.BLOCKED


def test_a_task_that_has_succeeded_leaves_a_first_stage_that_never_does():
    history = live([0.25] + [0] * 12, stages=2, blocked_after=4)
    assert [task.stage for task in history] == [1] + [0] * 4 + [1] * 8


def blocked_at(rise, seed, steps=36):
    """A shared task beside one that succeeds: 4 groups of 4 a step, with a dense reward and no success."""
    lifecycle, task = Lifecycle(RunSettings(task_column="kind")), Task(1, "task", 0, 0)
    for step in range(1, steps + 1):
        for group in np.random.default_rng([seed, step]).normal(0.18 + rise * step, 0.12, (4, 4)):
            attempt = Attempt("train", 0.0, group.mean(), group.std(ddof=1) / 2, 0, NO_HINT, 0, True, step)
            if lifecycle.observe(task, attempt) == "blocked":
                return step
    return None


def test_all_of_a_steps_groups_tell_a_slow_rise_from_noise():
    assert sum(blocked_at(0.0075, seed) is not None for seed in range(100)) <= 5
    assert sum(blocked_at(0.0, seed) is not None for seed in range(100)) >= 90


def test_a_ledger_with_the_fields_of_the_first_release_opens():
    old = Ledger(1)
    old.put(Task(1, "task", 0, 0, dry_tries=5, early_reward=0.25))
    columns = {name: column for name, column in old.state_dict().items() if name not in ("early_groups", "tried_at")}
    ledger = Ledger(1)
    ledger.load_state_dict(columns | {"misses": np.ones(1, "u4"), "climbed": np.ones(1, bool)})
    assert ledger.get(1) == Task(1, "", 0, 0, dry_tries=5, early_reward=0.25, early_groups=5)


def test_reviews_and_rests_grow_longer():
    assert [task.interval for task in live([1, 1, 1, 0.75, 1, 1, 1, 1])] == [4, 8, 16, 0, 0, 0, 0, 4]
    assert [task.rest for task in live([0] * 5)] == [1, 2, 4, 8, 8]


def test_the_ledger_is_bounded():
    ledger = Ledger(100)
    for key in range(1000):
        ledger.put(Task(key, "", key, key, status=key % 2))
    assert len(ledger) == 100 and ledger.get(899) is None
    assert ledger.counts()["blocked"] == 50 and ledger["row 900"].status == "blocked"
    smaller = Ledger(3)
    smaller.load_state_dict(ledger.state_dict())
    assert [task.task for task in smaller] == ["row 997", "row 998", "row 999"]


def test_a_look_at_a_large_ledger_builds_and_prints_only_a_few_tasks():
    ledger = Ledger(2000)
    for key in range(2000):
        ledger.put(Task(key, "long " * 100, key, key))
    tracemalloc.start()
    next(iter(ledger))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000  # All of them take ten times that.
    lines = repr(ledger).splitlines()
    assert (len(lines), lines[-1]) == (52, "... and 1950 more") and max(map(len, lines)) <= 120


def test_a_task_name_cannot_drive_the_terminal():
    ledger = Ledger(1)
    ledger.put(Task(1, "a\x1b[2J\nb", 0, 0))
    assert "\x1b" not in str(ledger) and len(str(ledger).splitlines()) == 2


def test_hints_never_show_the_whole_solution():
    stages = hint_stages("answer")
    assert stages({"prompt": "12+30=", "answer": "0042"}) == [
        {"prompt": f"12+30={hint}"} for hint in ("004", "00", "0")
    ]
    assert stages({"prompt": "1+1=", "answer": "2"}) == stages({"prompt": "?", "answer": None}) == []
    with pytest.raises(ValueError, match="Did you mean 'answers'"):
        stages({"prompt": "?", "answers": "2"})
