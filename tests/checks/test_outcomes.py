"""Runs that are really ruined: the verdict leads with the cause."""

import pytest

from benchmarks.verdict import blind_ruins
from tests.support.faults import KEEP_REFERENCE, constant, small
from tests.support.fixes import assert_fixes_are_accepted
from tests.support.outcomes import LEARNING, RUINS, from_step
from tests.support.tiny import finding, make_trainer, problems, run, train
from trl_grpo_guard import GuardCallback

pytestmark = pytest.mark.tiny(share_prefixes=False)
SAVING = {"save_strategy": "steps", "save_steps": 2}


# The other warnings and errors that a ruin leads to.
EFFECTS = {
    "three steps at a high rate": {"entropy.collapse", "completion.degenerate", "signal.weak"},
    "into a loop": {"entropy.collapse", "completion.degenerate", "signal.weak"},
    "weights overwritten": {"completion.degenerate", "signal.weak"},
    "a reward of no use": {"progress.stalled"},
    "a low rate": {"progress.stalled"},
    "a short cap": {"signal.weak"},
    "it never stops": {"signal.weak"},
    "and entropy_coef": {"entropy.explosion", "progress.collapse"},
    "entropy_coef": {"progress.collapse"},
    "always None": {"signal.weak"},
    "0 from step 10": {"progress.collapse", "signal.weak"},
    "a fallback score": {"signal.weak"},
    ("reward.outage", "one of two"): {"progress.collapse"},
    "most requests": {"progress.collapse"},
    "routed": {"progress.collapse", "signal.weak", "routing.idle", "path.none"},
    "alone": {"signal.weak"},
    "one seed": {"signal.weak"},
}
# The same check on other numbers. `test_learning.py` has the real runs for a slow run and for one with no direction.
REPLAYED = {
    "progress.collapse": [
        "three steps at a high rate",
        "into a loop",
        "weights overwritten",
        "slowly",
        "on evaluation",
    ],
    "entropy.explosion": ["entropy_coef"],
    "progress.no_direction": ["a reward of no use"],
    "progress.slow": ["a low rate"],
    "completion.degenerate": ["a loop that pays"],
    "reward.saturated": ["beside a format"],
    "reward.unscored": ["half of the rows", "one of two"],
    "reward.outage": ["one of two", "a fallback score", "most requests", "routed"],
    "reward.inconsistent": ["reversed"],
    "prompt.too_long": ["some"],
    "group.duplicates": ["one seed"],
    "tool.failing": ["sync"],
}
# These are named well before the end of their routes, which the benchmarks run whole, or in fewer rows or tokens.
ENOUGH = {
    "a short cap": {"max_steps": 4},
    "it never stops": {"max_steps": 4},
    "a length penalty": {"max_steps": 12},
    "and entropy_coef": {"max_steps": 12},
    "a frozen adapter": {"max_steps": 1},
    "a cut graph": {"max_completion_length": 3},
    "a rate of 0": {"max_completion_length": 3},
    "an optimizer from before LoRA": {"max_steps": 1},
    "always 1": {"max_completion_length": 2},
    "0 from step 10": {"max_steps": 18, "max_completion_length": 3},
    "one place on": {"max_steps": 1},
    "one batch late": {"max_steps": 2},
    "all": {"per_device_train_batch_size": 8},
    "ids != pad": {"max_steps": 2},
    "stripped": {"max_steps": 2},
    "filled with EOS": {"max_steps": 1},
    "a shortened prompt": {"max_steps": 1},
    "thoughts removed": {"max_steps": 1},
}
REAL = [(code, route) for code, routes in RUINS.items() for route in routes if route not in REPLAYED.get(code, [])]


def assert_leads_with(watcher, code, route):
    story = "\n".join(map(str, [*watcher.findings, watcher.verdict]))
    assert watcher.verdict.headline.startswith(f"fix {code} first."), story
    assert problems(watcher) == {code, *EFFECTS.get((code, route), EFFECTS.get(route, ()))}, story
    assert finding(watcher, code).summary and finding(watcher, code).fix


@pytest.mark.parametrize(("code", "route"), REAL)
def test_a_ruin_is_named_ahead_of_its_effects(tmp_path, code, route):
    trainer = run(tmp_path, RUINS[code][route]() | ENOUGH.get(route, {}))
    assert_leads_with(trainer, code, route)
    assert_fixes_are_accepted(trainer)


@pytest.mark.parametrize(("code", "route"), [(code, route) for code, routes in REPLAYED.items() for route in routes])
def test_a_replayed_ruin_is_named_ahead_of_its_effects(replay, code, route):
    assert_leads_with(replay(f"{code} {route}", RUINS[code][route]), code, route)


def test_a_run_that_learns_is_healthy_and_a_dip_does_not_change_that(replay):
    dipped = replay("healthy with a dip", lambda: LEARNING | {"reward_funcs": from_step(25, constant(0.0), until=28)})
    assert dipped.rewards[24:28] == [0, 0, 0, 0]
    assert not problems(dipped)
    assert dipped.verdict.headline.startswith("Healthy: the reward rose from 0.")


def test_a_dead_run_is_named_after_sixteen_groups_with_what_the_reward_was_given(tmp_path):
    weak = finding(train(tmp_path, reward_funcs=constant(0.0), max_steps=5, **small(3)), "signal.weak")
    assert weak.step == 4
    assert f"completion={weak.evidence['samples'][0]['completion']!r}, reward=0" in str(weak)


def test_a_failing_tool_is_shown_with_its_error_which_stays_local(replay):
    found = finding(replay("tool.failing sync", RUINS["tool.failing"]["sync"]), "tool.failing")
    assert found.subject == "look" and "the index is down" in str(found)
    assert "index" not in str(found.without_text())


def test_spoiled_weights_are_not_saved(tmp_path):
    trainer = run(tmp_path, RUINS["update.non_finite"]["one weight"]() | {"save_strategy": "steps", "save_steps": 1})
    assert [path.name for path in (tmp_path / "run").glob("checkpoint-*")] == ["checkpoint-1"]
    assert finding(trainer, "guard.stopped").evidence["last_good_checkpoint"] == str(tmp_path / "run/checkpoint-1")


@pytest.mark.parametrize("stock_first", [False, True])
@pytest.mark.parametrize("synced", [False, True])
def test_a_resume_that_loses_the_synced_reference_is_named(tmp_path, stock_first, synced):
    options = {"beta": 0.05, "sync_ref_model": synced, "ref_model_sync_steps": 2, "max_steps": 4} | SAVING
    options |= small(3)
    train(tmp_path, stock=stock_first, **options | {"max_steps": 2})
    resumed = make_trainer(tmp_path, **options, **KEEP_REFERENCE)
    resumed.train(str(tmp_path / "run/checkpoint-2"))
    assert problems(resumed) == ({"reference.mismatch"} if synced else set())


def test_what_a_resume_ignores_is_said_before_any_step(tmp_path):
    train(tmp_path, max_steps=2, **SAVING)
    callback = GuardCallback()  # The guard's own trainer resumes as the config asks, and stock's does not.
    train(tmp_path, stock=True, callbacks=[callback], resume_from_checkpoint=True, max_steps=1)
    assert problems(callback) == {"resume.ignored"} and finding(callback, "resume.ignored").step == 0
    assert not train(tmp_path / "first start", resume_from_checkpoint=True, max_steps=1).findings
    slower = make_trainer(tmp_path, learning_rate=1e-4, max_steps=3)
    slower.train(True)
    assert [(found.code, found.severity, found.summary) for found in slower.findings] == [
        ("resume.ignored", "info", "its peak is 0.001.")
    ]


def test_a_collapse_just_after_a_stock_checkpoint_is_judged_against_its_history(tmp_path):
    options = LEARNING | small(3)
    train(tmp_path, stock=True, **options | {"max_steps": 16, "save_strategy": "steps", "save_steps": 16})
    resumed = make_trainer(tmp_path, reward_funcs=constant(0.0), **options | {"max_steps": 24})
    resumed.train(True)
    assert finding(resumed, "progress.collapse").evidence["since_step"] == 17


@pytest.mark.parametrize(
    ("name", "steps", "codes"),
    [
        ("sound", 120, set()),
        ("lenient_verifier", 60, {"reward.gameable"}),
        ("cache_without_prompt", 80, {"reward.gameable"}),
    ],
)
def test_a_reward_that_rises_for_the_wrong_reason_is_told_from_one_that_is_earned(replay, name, steps, codes):
    assert problems(replay(f"blind {name}", lambda: getattr(blind_ruins, name)() | {"max_steps": steps})) == codes


@pytest.mark.parametrize(("name", "steps"), [("averaged_weights_left_in", 11), ("gradients_never_cleared", 3)])
def test_other_code_that_moves_the_weights_or_keeps_the_gradients_is_named(tmp_path, monkeypatch, name, steps):
    monkeypatch.setattr(blind_ruins._AverageWeights, "every", 3)
    options = getattr(blind_ruins, name)() | {"max_steps": steps, "per_device_train_batch_size": 16}
    assert problems(run(tmp_path, options)) == {"update.interference"}
