"""The rollouts by which a broken reward is told from a broken policy must stand for all of the batch's tasks."""

import numpy as np

from trl_grpo_guard.adapters.grpo.scoring import best_rows

GROUPS, PLACES = np.divmod(np.arange(64), 8)


def test_where_all_succeed_each_group_is_asked():
    assert GROUPS[best_rows(np.ones(64), PLACES)].tolist() == list(range(8))


def test_the_best_rewarded_come_first_and_the_unscored_last():
    rewards = np.full(64, np.nan)
    rewards[[4, 5, 19, 50, 51]] = [1.0, 1.0, 1.0, 0.2, 0.5]
    assert best_rows(rewards, PLACES) == [19, 4, 5, 51]
