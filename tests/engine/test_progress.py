"""The progress link and the headline, on made-up curves."""

import json

import numpy as np
import pytest

from tests.support.records import MIXED, facts, from_logs, full, judge, ramp, said, sampled
from trl_grpo_guard.monitor.monitor import Monitor
from trl_grpo_guard.monitor.records import Logged, RunFacts, StepRecord, Update
from trl_grpo_guard.monitor.storage import to_plain

GOOD = ramp(0.3, 0.67, 60) + [0.67] * 40
SCALES = [(1, 0), (1000, 0), (0.001, 0), (5, -20)]


def first(monitor, code):
    return next(found for found in monitor.log.findings if found.code == code)


def headline(monitor):
    return monitor.judge(has_ended=True).headline


@pytest.mark.parametrize(("seed", "scale"), list(enumerate(SCALES)))
def test_a_sudden_collapse_is_named_within_ten_steps_with_its_start(seed, scale):
    factor, offset = scale
    monitor = from_logs(sampled(GOOD + [0.0] * 30, seed=seed, factor=factor, offset=offset), groups_per_step=4)
    collapse = first(monitor, "progress.collapse")
    assert collapse.severity == "error" and 101 < collapse.step <= 110
    assert 96 <= collapse.evidence["since_step"] <= 101
    assert collapse.evidence["to"] == pytest.approx(offset)
    assert headline(monitor).startswith("fix progress.collapse first.")


def test_a_collapse_says_what_else_moved():
    rows = sampled(GOOD + [0.0] * 20)
    for step, row in enumerate(rows, 1):
        row |= {
            "learning_rate": 6e-2 if step in (98, 99, 100) else 1e-3,
            "truncated": 0.59 * (step > 100),
            "entropy": 1.0,
        }
    assert first(from_logs(rows), "progress.collapse").summary == (
        "the learning rate reached 0.06, 60 times its usual size; the share cut off went from 0% to 59%."
    )


@pytest.mark.parametrize("every", [1, 10, 50])
def test_a_slow_decline_is_a_collapse_however_seldom_it_is_logged(every):
    rows = sampled(([0.8] * 300 + ramp(0.8, 0.3, 700))[::every], groups=4 * min(every, 10))
    assert 300 < first(from_logs(rows, every), "progress.collapse").evidence["since_step"] < 750


def test_the_evaluation_reward_can_fall_while_training_rises():
    rows = sampled(ramp(0.3, 0.9, 200))
    for step, score in zip(range(19, 200, 20), [0.6] * 5 + [0.2] * 5, strict=True):
        rows[step] |= {"eval_reward": score, "eval_reward_std": 0.45}
    collapse = first(from_logs(rows), "progress.collapse")
    assert (collapse.subject, collapse.message) == (
        "evaluation",
        "The evaluation reward fell from 0.60 to 0.20, starting at step 101.",
    )


def test_a_rise_that_evaluation_does_not_share_is_no_proof():
    rows = sampled(ramp(0.1, 0.9, 200))
    for step in range(9, 200, 10):
        rows[step] |= {"eval_reward": 0.3, "eval_reward_std": 0.45}
    assert "but the evaluation reward has not followed" in headline(from_logs(rows))


@pytest.mark.parametrize("seed", range(5))
def test_a_dip_of_a_few_steps_raises_nothing(seed):
    monitor = from_logs(sampled(GOOD + [0.0] * 4 + [0.7] * 40, groups=8, seed=seed), groups_per_step=8)
    assert said(monitor) == []
    assert headline(monitor).startswith("Healthy: the reward rose from 0.")


def test_a_wipe_out_in_the_last_steps_is_a_collapse():
    assert said(from_logs(sampled(GOOD + [0.0] * 3, groups=8), groups_per_step=8)) == ["progress.collapse"]


def test_a_steep_rise_shows_in_a_few_rows():
    rows = [{"reward": reward, "reward_std": 0.3} for reward in (0.28, 0.59, 0.85, 0.96, 0.98, 0.99, 0.995, 1.0)]
    assert headline(from_logs(rows, every=5)).startswith("Healthy")


def test_a_run_that_ends_in_a_dip_is_not_healthy():
    monitor = from_logs(sampled([*GOOD, 0.0], groups=8), groups_per_step=8)
    assert said(monitor) == []
    assert headline(monitor).startswith("no problem found, but no proof that it learns: the reward went from 0.6")


@pytest.mark.parametrize(("back_to", "start"), [(0.7, "Healthy"), (0.4, "fix progress.collapse")])
def test_a_collapse_clears_only_when_the_reward_is_back(back_to, start):
    monitor = from_logs(sampled(GOOD + [0.0] * 15 + [back_to] * 150, groups=8), groups_per_step=8)
    assert "progress.collapse" in said(monitor)
    assert headline(monitor).startswith(start)


@pytest.mark.parametrize(("factor", "offset"), SCALES[1:])
def test_a_flat_run_is_stalled_with_the_rise_that_is_ruled_out(factor, offset):
    stall = first(from_logs(sampled([0.4] * 400, factor=factor, offset=offset), groups_per_step=4), "progress.stalled")
    assert 200 <= stall.step < 250
    assert 0.02 * factor < stall.evidence["largest_rise"] < 0.12 * factor


@pytest.mark.parametrize(("steps", "groups"), [(20, 8), (60, 1)])
def test_a_run_too_short_or_too_noisy_to_judge_is_neither_healthy_nor_faulty(steps, groups):
    monitor = from_logs(sampled([0.4] * steps, groups), groups_per_step=groups)
    assert said(monitor) == []
    assert monitor.judge(True).status == "not checked"
    assert f"no proof that it learns: over {steps} steps, the reward changed by between -0." in headline(monitor)


@pytest.mark.parametrize(("chance", "groups"), [(0.05, 1), (0.5, 4), (0.9, 1)])
def test_noise_alone_is_neither_a_collapse_nor_progress(chance, groups):
    monitors = [from_logs(sampled([chance] * 400, groups, seed), groups_per_step=groups) for seed in range(3)]
    assert not any("progress.collapse" in said(monitor) or monitor.judge(True).status == "ok" for monitor in monitors)


def test_a_run_that_rose_and_levelled_is_told_so_once():
    monitor = from_logs(sampled(ramp(0.1, 0.7, 100) + [0.7] * 300, groups=8))
    assert said(monitor, problems_only=False) == ["progress.plateau"]
    assert 70 < first(monitor, "progress.plateau").evidence["since_step"] < 120
    assert "and has been level since step" in headline(monitor)


def test_one_wild_reward_hides_no_collapse_and_makes_none():
    def run(chances):
        rows = sampled(chances)
        rows[30] |= {"reward": 3000.0, "reward_std": 17000.0}
        return said(from_logs(rows, groups_per_step=4))

    assert run(GOOD) == []
    assert sorted(run(GOOD + [0.0] * 10)) == ["progress.collapse", "signal.weak"]


def test_only_an_ended_run_that_updated_is_healthy():
    rows = sampled(GOOD)
    assert from_logs(rows).judge(has_ended=False).headline.startswith("learning so far")
    assert "no update was made" in from_logs([row | {"grad_norm": 0.0} for row in rows]).judge(True).links[0].detail
    assert headline(from_logs([])) == "no step was run, so nothing was checked."
    run = facts()
    skipped = (
        full(run, n, [[n / 10 + x for x in group] for group in MIXED], update=Update(skipped=True))
        for n in range(1, 40)
    )
    assert "no update was made" in headline(judge(run, skipped))


def test_progress_is_first_among_the_links():
    verdict = from_logs(sampled(GOOD)).judge(True)
    assert [link.name for link in verdict.links] == [
        "progress",
        "path",
        "signal",
        "tokens",
        "sampler",
        "reference",
        "updates",
        "hacking",
    ]
    assert str(verdict).splitlines()[1].startswith("  progress  ok")


def test_the_verdict_leads_with_the_cause_and_lists_its_effects():
    monitor = from_logs([{"reward": 0.0, "reward_std": 0.0, "tied": 1.0, "truncated": 0.97, "length": 60.0}] * 60)
    verdict = monitor.judge(True)
    assert verdict.headline.startswith("fix completion.truncated first.")
    assert verdict.notes == ["Likely effects of completion.truncated: signal.weak, progress.stalled."]
    assert first(monitor, "signal.weak").fix == "this likely follows from completion.truncated, so mend that first."
    assert first(monitor, "signal.weak").step == 16


def test_memory_is_flat_and_a_restart_changes_nothing():
    def observe(monitor, rows, start):
        for step, row in enumerate(rows, start):
            monitor.observe(StepRecord(step, False, {}, None, monitor.facts, Logged(1, **row)))
        return json.dumps(to_plain(monitor.state_dict()))

    rows = sampled(ramp(0.2, 0.8, 1400) + [0.0] * 100, groups=1)
    whole, resumed = Monitor(RunFacts()), Monitor(RunFacts())
    early = observe(whole, rows[:300], 1)
    resumed.load_state_dict(json.loads(observe(whole, rows[300:1200], 301)))
    late = observe(whole, rows[1200:], 1201)
    assert json.loads(observe(resumed, rows[1200:], 1201))["history"] == json.loads(late)["history"]
    assert resumed.log.findings == whole.log.findings != []
    assert len(late) < 1.6 * len(early)


def test_a_rise_that_slides_into_failure_is_a_collapse_within_ten_steps_of_its_end():
    chances = [*np.linspace(0.25, 0.65, 30), *np.linspace(0.65, 0.02, 18), *[0.02] * 20]
    for seed in range(5):
        chance, rows = np.random.default_rng(seed), []
        for mean in chances:
            # Most prompts are nearly always or nearly never solved.
            groups = chance.random((8, 8)) < chance.beta(2 * mean, 2 * (1 - mean), (8, 1))
            tied = float((groups.std(axis=1) == 0).mean())
            rows.append({"reward": groups.mean(), "reward_std": groups.std(), "tied": tied})
        found = [each.step for each in from_logs(rows, groups_per_step=8).findings if each.code == "progress.collapse"]
        assert found and found[0] <= 58, seed


@pytest.mark.parametrize(("easy_groups", "is_a_fall"), [(4, False), (24, True)])
def test_a_few_easy_prompts_at_the_start_are_no_level_to_fall_from(easy_groups, is_a_fall):
    run, chance = facts(groups_per_step=1), np.random.default_rng(0)
    records = [
        full(run, step, rewards=rewards, logged={"entropy": 0.01 if is_easy else 0.3}, recall=lambda step: 1.0)
        for step in range(1, easy_groups + 20)
        for is_easy in [step <= easy_groups]
        for rewards in [(chance.random((1, 4)) < (0.95 if is_easy else 0.25)).astype(float)]
    ]
    assert bool({"progress.collapse", "reward.outage"} & set(said(judge(run, records)))) == is_a_fall


@pytest.mark.parametrize(("misses", "is_an_outage"), [(7, False), (26, True)])
def test_a_few_groups_that_miss_a_rare_reward_are_no_outage(misses, is_an_outage):
    run, hits = facts(groups_per_step=1), [*map(int, "0130100020200011111"), *[0] * misses, 1, 0, 2]
    rewards = ([np.arange(8) < hit] for hit in hits)
    records = [full(run, step, each, recall=lambda step: 1.0) for step, each in enumerate(rewards, 1)]
    assert ("reward.outage" in said(judge(run, records))) == is_an_outage
