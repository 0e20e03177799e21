"""Runs that are really ruined: the verdict leads with the cause."""

import pytest

from benchmarks.verdict import blind_ruins
from tests.support.faults import KEEP_REFERENCE, constant
from tests.support.fixes import assert_fixes_are_accepted
from tests.support.outcomes import LEARNING, RUINS, from_step
from tests.support.tiny import finding, make_trainer, problems, run, train
from trl_grpo_guard.monitor.story import effects_of

SAVING = {"save_strategy": "steps", "save_steps": 4}


@pytest.mark.parametrize(("code", "route"), [(code, route) for code, routes in RUINS.items() for route in routes])
def test_a_ruin_is_named_and_all_else_is_its_effect(tmp_path, code, route):
    trainer = run(tmp_path, RUINS[code][route]())
    story = "\n".join(map(str, [*trainer.findings, trainer.verdict]))
    assert trainer.verdict.headline.startswith(f"fix {code} first."), story
    assert problems(trainer) == {code, *effects_of(code, problems(trainer))}, story
    assert finding(trainer, code).summary and finding(trainer, code).fix
    assert_fixes_are_accepted(trainer)


def test_a_run_that_learns_is_healthy_and_a_dip_does_not_change_that(tmp_path):
    trainer = train(tmp_path, reward_funcs=from_step(25, constant(0.0), until=28), **LEARNING)
    assert not problems(trainer)
    assert trainer.verdict.headline.startswith("Healthy: the reward rose from 0.")


def test_a_dead_run_is_named_after_sixteen_groups_with_what_the_reward_was_given(tmp_path):
    weak = finding(train(tmp_path, reward_funcs=constant(0.0), max_steps=6), "signal.weak")
    assert weak.step == 4
    assert f"completion={weak.evidence['samples'][0]['completion']!r}, reward=0" in str(weak)


def test_a_failing_tool_is_shown_with_its_error_which_stays_local(tmp_path):
    found = finding(run(tmp_path, RUINS["tool.failing"]["sync"]()), "tool.failing")
    assert found.subject == "look" and "the index is down" in str(found)
    assert "index" not in str(found.without_text())


def test_spoiled_weights_are_not_saved(tmp_path):
    trainer = run(tmp_path, RUINS["update.non_finite"]["one weight"]() | {"save_strategy": "steps", "save_steps": 1})
    assert [path.name for path in (tmp_path / "run").glob("checkpoint-*")] == ["checkpoint-1"]
    assert finding(trainer, "guard.stopped").evidence["last_good_checkpoint"] == str(tmp_path / "run/checkpoint-1")


@pytest.mark.parametrize("stock_first", [False, True])
@pytest.mark.parametrize("synced", [False, True])
def test_a_resume_that_loses_the_synced_reference_is_named(tmp_path, stock_first, synced):
    options = {"beta": 0.05, "sync_ref_model": synced, "ref_model_sync_steps": 2, "max_steps": 6} | SAVING
    train(tmp_path, stock=stock_first, **options)
    resumed = make_trainer(tmp_path, **options, **KEEP_REFERENCE)
    resumed.train(str(tmp_path / "run/checkpoint-4"))
    assert problems(resumed) == ({"reference.mismatch"} if synced else set())


def test_what_a_resume_ignores_is_said_before_any_step(tmp_path):
    train(tmp_path, max_steps=4, **SAVING)
    assert finding(train(tmp_path, resume_from_checkpoint=True, max_steps=1), "resume.ignored").step == 0
    assert not train(tmp_path / "first start", resume_from_checkpoint=True, max_steps=1).findings
    slower = make_trainer(tmp_path, learning_rate=1e-4, max_steps=5)
    slower.train(True)
    assert [(found.code, found.severity, found.summary) for found in slower.findings] == [
        ("resume.ignored", "info", "its peak is 0.001.")
    ]


def test_a_collapse_just_after_a_stock_checkpoint_is_judged_against_its_history(tmp_path):
    train(tmp_path, stock=True, **LEARNING | {"max_steps": 24} | SAVING)
    resumed = make_trainer(tmp_path, reward_funcs=constant(0.0), **LEARNING | {"max_steps": 34})
    resumed.train(True)
    assert finding(resumed, "progress.collapse").evidence["since_step"] == 25


@pytest.mark.parametrize(
    ("ruin", "steps", "code"),
    [
        (blind_ruins.sound, 120, None),
        (blind_ruins.lenient_verifier, 60, "reward.gameable"),
        (blind_ruins.cache_without_prompt, 80, "reward.gameable"),
        (blind_ruins.averaged_weights_left_in, 35, "update.interference"),
        (blind_ruins.gradients_never_cleared, 3, "update.interference"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_ruins_under_which_the_reward_rises(tmp_path, ruin, steps, code):
    assert problems(run(tmp_path, ruin() | {"max_steps": steps})) == ({code} if code else set())
