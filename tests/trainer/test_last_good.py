"""Which checkpoints outlive rotation, and resuming by hand."""

import shutil

import pytest

from tests.support.collapse import SAVING, Accidents, checkpoints
from tests.support.faults import constant, nan_gradient
from tests.support.outcomes import from_step
from tests.support.tiny import finding, logged, make_trainer, problems, train
from trl_grpo_guard import Finding

pytestmark = pytest.mark.tiny(share_prefixes=False)


def test_the_checkpoint_from_before_a_collapse_is_spared_and_named(tmp_path):
    trainer = train(tmp_path, callbacks=[Accidents(23)], **SAVING)
    assert checkpoints(tmp_path) == [20, 40]
    assert str(tmp_path / "run/checkpoint-20") in finding(trainer, "progress.collapse").fix


def test_none_is_spared_when_that_is_off_or_the_disk_is_full(tmp_path, monkeypatch):
    train(tmp_path / "off", callbacks=[Accidents(23)], keep_last_good=False, **SAVING)
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    train(tmp_path / "full", callbacks=[Accidents(23)], **SAVING)
    assert checkpoints(tmp_path / "off") == checkpoints(tmp_path / "full") == [40]


@pytest.mark.parametrize(("limit", "kept"), [(1, [40]), (2, [35, 40])])
def test_a_run_that_recovers_ends_with_its_newest_checkpoints_alone(tmp_path, limit, kept):
    options = SAVING | {"reward_funcs": from_step(22, constant(0.0), until=26), "save_total_limit": limit}
    train(tmp_path, **options)
    assert checkpoints(tmp_path) == kept


def test_a_dead_verifier_names_a_checkpoint_from_before_it_died_and_a_repaired_run_goes_on(tmp_path):
    options = SAVING | {"stop_on": "warning", "learning_rate": 1e-3}
    stopped = train(tmp_path, reward_funcs=from_step(18, constant(0.0)), **options)
    assert finding(stopped, "guard.stopped").evidence["last_good_checkpoint"] == str(tmp_path / "run/checkpoint-15")
    assert {15, stopped.state.global_step} <= set(checkpoints(tmp_path))
    repaired = make_trainer(tmp_path, **options)
    repaired.train(True)
    assert (repaired.state.global_step, repaired.stopped_by, checkpoints(tmp_path)) == (40, None, [40])


def test_a_trouble_that_has_passed_is_forgotten(tmp_path):
    def alarm(record):
        return Finding("mine.alarm", "error", record.step, "Alarm.") if record.step == 9 else None

    trainer = make_trainer(tmp_path, checks=alarm, stop_on="mine.alarm", **SAVING | {"save_steps": 2})
    nan_gradient(3)(trainer)
    trainer.train()
    assert "update.non_finite" in problems(trainer)
    assert finding(trainer, "guard.stopped").evidence["last_good_checkpoint"] == str(tmp_path / "run/checkpoint-8")
    assert checkpoints(tmp_path) == [8, 9]


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_a_resume_at_a_lower_rate_keeps_the_shape_of_the_schedule_and_outlives_a_restart(tmp_path, schedule):
    options = {"max_steps": 9, "save_strategy": "steps", "save_steps": 3, "lr_scheduler_type": schedule}
    rates = logged(train(tmp_path, **options), "learning_rate")
    expected = pytest.approx(rates[:3] + [rate / 4 for rate in rates[3:]])
    for step in (3, 6):
        resumed = make_trainer(tmp_path, resume_learning_rate=2.5e-4, **options)
        resumed.train(str(tmp_path / f"run/checkpoint-{step}"))
        assert logged(resumed, "learning_rate") == expected
        assert not resumed.findings
