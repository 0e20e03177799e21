"""Which checkpoints outlive rotation, and resuming by hand."""

import shutil

import pytest

from tests.support.collapse import QUICK, Accidents, checkpoints
from tests.support.faults import constant, nan_gradient
from tests.support.outcomes import from_step
from tests.support.tiny import finding, logged, make_trainer, problems, train
from trl_grpo_guard import Finding

pytestmark = pytest.mark.tiny(share_prefixes=False, num_hidden_layers=1)
COLLAPSING = QUICK | {"max_steps": 18}


@pytest.fixture(scope="module")
def collapsed(tmp_path_factory):
    """Its folder and its trainer. The folder also holds a copy of the run as it was after step 10."""
    folder = tmp_path_factory.mktemp("collapsed")

    def copy_it(record):
        if record.step == 11:
            shutil.copytree(folder / "run", folder / "after ten steps")

    return folder, train(folder, callbacks=[Accidents(13)], checks=copy_it, **COLLAPSING)


@pytest.fixture
def train_from_step_10(collapsed):
    def resume(folder, **options):
        shutil.copytree(collapsed[0] / "after ten steps", folder / "run")
        return train(folder, resume_from_checkpoint=str(folder / "run/checkpoint-10"), **options)

    return resume


def test_the_checkpoint_from_before_a_collapse_is_spared_and_named(collapsed):
    folder, trainer = collapsed
    assert checkpoints(folder) == [10, 18]
    assert str(folder / "run/checkpoint-10") in finding(trainer, "progress.collapse").fix


def test_none_is_spared_when_that_is_off_or_the_disk_is_full(tmp_path, monkeypatch, train_from_step_10):
    off = train_from_step_10(tmp_path / "off", callbacks=[Accidents(13)], keep_last_good=False, **COLLAPSING)
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    full = train_from_step_10(tmp_path / "full", callbacks=[Accidents(13)], **COLLAPSING)
    assert "progress.collapse" in problems(off) & problems(full)
    assert checkpoints(tmp_path / "off") == checkpoints(tmp_path / "full") == [18]


@pytest.mark.parametrize(("limit", "kept"), [(1, [25]), (2, [20, 25])])
def test_a_run_that_recovers_ends_with_its_newest_checkpoints_alone(tmp_path, train_from_step_10, limit, kept):
    held = {}
    options = QUICK | {"reward_funcs": from_step(12, constant(0.0), until=16), "save_total_limit": limit}
    train_from_step_10(tmp_path, checks=lambda record: held.update({record.step: checkpoints(tmp_path)}), **options)
    assert (held[16], checkpoints(tmp_path)) == ([10, 15], kept)


def test_a_dead_verifier_names_a_checkpoint_from_before_it_died_and_a_repaired_run_goes_on(tmp_path):
    options = QUICK | {"stop_on": "warning", "learning_rate": 1e-3, "max_steps": 30}
    stopped = train(tmp_path, reward_funcs=from_step(13, constant(0.0)), **options)
    assert finding(stopped, "guard.stopped").evidence["last_good_checkpoint"] == str(tmp_path / "run/checkpoint-10")
    assert {10, stopped.state.global_step} <= set(checkpoints(tmp_path))
    repaired = make_trainer(tmp_path, **options)
    repaired.train(True)
    assert (repaired.state.global_step, repaired.stopped_by, checkpoints(tmp_path)) == (30, None, [30])


def test_a_trouble_that_has_passed_is_forgotten(tmp_path):
    def alarm(record):
        return Finding("mine.alarm", "error", record.step, "Alarm.") if record.step == 9 else None

    trainer = make_trainer(tmp_path, checks=alarm, stop_on="mine.alarm", **QUICK | {"save_steps": 2})
    nan_gradient(3)(trainer)
    trainer.train()
    assert "update.non_finite" in problems(trainer)
    assert finding(trainer, "guard.stopped").evidence["last_good_checkpoint"] == str(tmp_path / "run/checkpoint-8")
    assert checkpoints(tmp_path) == [8, 9]


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_a_resume_at_a_lower_rate_keeps_the_shape_of_the_schedule_and_outlives_a_restart(tmp_path, schedule):
    options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "lr_scheduler_type": schedule}
    rates = logged(train(tmp_path, **options), "learning_rate")
    expected = pytest.approx(rates[:1] + [rate / 4 for rate in rates[1:]])
    for step in (1, 2):
        resumed = make_trainer(tmp_path, resume_learning_rate=2.5e-4, **options)
        resumed.train(str(tmp_path / f"run/checkpoint-{step}"))
        assert logged(resumed, "learning_rate") == expected
        assert not resumed.findings
