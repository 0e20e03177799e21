"""A fix must lead somewhere: the ordinary mistakes of a first run, and what the guard says to do about them."""

import pytest

from tests.support.faults import small
from tests.support.records import facts, from_logs, full, judge, ramp, sampled
from tests.support.tiny import make_trainer, train
from trl_grpo_guard import read_run

SOLVED, FAILED = [1.0] * 4, [0.0] * 4


def fix_of(monitor, code):
    return next(found.fix for found in monitor.log.findings if found.code == code)


@pytest.mark.parametrize(("tied", "advice"), [(0.7, "do not show whether the learning rate"), (0.88, "groups tie")])
def test_a_stall_is_put_down_to_the_prompts_only_when_few_groups_have_signal(tied, advice):
    rows = [row | {"tied": tied} for row in sampled([0.3] * 200, groups=8)]
    assert advice in fix_of(from_logs(rows), "progress.stalled")


def test_a_policy_that_rose_and_then_stopped_exploring_is_told_so():
    run = facts()
    rising = [[[1.0] * wins + [0.0] * (4 - wins)] * 4 for wins in map(round, ramp(0.5, 2.4, 30))]
    steps = [(rewards, 2.0) for rewards in rising] + [([SOLVED, FAILED] * 2, 0.1)] * 170
    records = (
        full(run, step, rewards, logged={"entropy": entropy}) for step, (rewards, entropy) in enumerate(steps, 1)
    )
    assert "stopped exploring" in fix_of(judge(run, records), "signal.weak")


def test_a_collapse_quotes_a_rollout_that_failed():
    run = facts()
    good, bad = [[1.0, 1.0, 1.0, 0.0]] * 4, [[1.0, 0.0, 0.0, 0.0], *[FAILED] * 3]
    monitor = judge(run, (full(run, step, good if step < 30 else bad, recall=lambda _: 0.0) for step in range(1, 51)))
    collapse = next(found for found in monitor.log.findings if found.code == "progress.collapse")
    assert [sample["reward"] for sample in collapse.samples] == [0]


def test_updates_are_checked_during_a_warm_up(tmp_path):
    trainer = train(tmp_path, max_steps=3, warmup_steps=100, share_prefixes=False, **small(2))
    assert next(link.status for link in trainer.verdict.links if link.name == "updates") == "ok"
    assert read_run(tmp_path).verdict == trainer.verdict  # A folder that holds one run stands for it.


def test_a_setting_given_to_the_trainer_is_told_where_it_belongs(tmp_path):
    with pytest.raises(TypeError, match="Set max_rollbacks in args=GuardedGRPOConfig"):
        type(make_trainer(tmp_path))("any model", max_rollbacks=2)
