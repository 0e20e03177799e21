"""Which prompts are chosen. Rewards follow each row's `kind`, so no model is needed."""

from collections import Counter
from itertools import count
from types import SimpleNamespace

import numpy as np

from tests.support.routing import Script
from trl_grpo_guard.routing.feeds import IndexedFeed, StreamFeed
from trl_grpo_guard.routing.groups import route_groups
from trl_grpo_guard.routing.scheduler import LedgerScheduler
from trl_grpo_guard.routing.stages import Curriculum
from trl_grpo_guard.settings import RunSettings


def rows(*kinds, count=4):
    cycled = [{"id": row, "kind": kinds[row % len(kinds)], "topic": "sums"} for row in range(count)]
    return IndexedFeed(cycled, shuffle=False, seed=0)


def schedule(feed, steps, **settings):
    """The ledger after so many batches of four groups, and for each batch its draws and their routes."""
    settings = RunSettings(group_routing=True, **settings)
    scheduler, batches, routes = LedgerScheduler(feed, Curriculum(), settings, 4), [], []
    for step in range(steps):
        scheduler.begin_batch(step + 1, [])
        draws = scheduler.draw(4, 1, refill=False)
        kinds = [draw.row["kind"] for draw in draws for _ in range(4)]
        total = np.reshape(Script()(kinds, SimpleNamespace(global_step=step)), (-1, 4))
        own_routes = route_groups(total, total, np.zeros(len(draws), bool), settings)
        routes.append(scheduler.observe(draws, SimpleNamespace(total=total, score=total, routes=own_routes)).tolist())
        batches.append(draws)
    return SimpleNamespace(ledger=scheduler.ledger, batches=batches, routes=routes)


def reviews(run):
    """The step and the row of each."""
    numbered = enumerate(run.batches, 1)
    return [(step, draw.row["id"]) for step, draws in numbered for draw in draws if draw.kind == "review"]


def test_reviews_go_to_the_longest_overdue_and_a_full_queue_drops_its_oldest():
    run = schedule(rows("right", count=100), 8, replay_fraction=0.375)
    assert reviews(run) == [(5, 0), (6, 1), (6, 2), (7, 3), (8, 4), (8, 5)]
    assert reviews(schedule(rows("right", count=100), 5, replay_fraction=0.25, replay_capacity=14)) == [(5, 2)]


def test_of_an_endless_stream_it_holds_few_rows_besides_those_that_wait():
    feed = StreamFeed({"id": row, "kind": "right"} for row in count())
    run = schedule(feed, 200, replay_fraction=0.25, replay_capacity=20)
    assert [step for step, _ in reviews(run)] == list(range(5, 201))
    assert sum(map(feed.has, range(800))) <= 2 * 20 + 256 + 4


def test_one_easy_group_does_not_retire_a_shared_task():
    task = schedule(rows("mixed", "mixed", "mixed", "right", count=32), 6, task_column="topic").ledger["sums"]
    assert (task.status, task.skipped) == ("learning", 0)


def test_once_a_review_has_failed_the_last_rows_to_learn_do_not_fill_every_batch():
    run = schedule(rows("mixed", "forgotten", *["right"] * 30, count=32), 24)
    late = Counter(draw.row["kind"] for draws in run.batches[-12:] for draw in draws)
    assert late.total() == 12 * 4
    assert 12 * 4 / 32 < late["mixed"] <= 4 * 12 * 4 / 32


def test_reviews_pass_their_share_only_while_they_fail():
    def review_share(settled):
        run = schedule(rows("mixed", *[settled] * 11, count=12), 16)
        return sum(step > 4 for step, _ in reviews(run)) / (12 * 4)

    assert 0 < review_share("right") <= 0.11
    assert review_share("forgotten") > 0.11


def test_late_batches_stay_full():
    assert [len(draws) for draws in schedule(rows("right", count=16), 8).batches[-4:]] == [4] * 4


def test_the_last_work_with_signal_is_never_blocked_and_comes_back_when_the_rest_is_done():
    alone = schedule(rows("noisy"), 8, task_column="kind", blocked_after=2)
    assert alone.routes == [["train"] * 4] * 8
    beside = schedule(rows("learned", "noisy"), 9, task_column="kind", blocked_after=2)
    assert any("blocked" in routes for routes in beside.routes)
    assert all("train" in routes and "blocked" not in routes for routes in beside.routes[-2:])
    assert beside.ledger["noisy"].status == "learning"
