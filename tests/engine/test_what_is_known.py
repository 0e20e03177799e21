"""The verdict says what is known, and no more, whatever the units."""

import json

import numpy as np
import pytest

from tests.support.noise import autocorrelated
from tests.support.records import from_logs, ramp, said, sampled
from tests.support.tiny import train
from trl_grpo_guard import Watch, read_run

RISE = ramp(0.2, 0.7, 60)
SHAPES = {
    "learning": RISE + [0.7] * 60,
    "collapse": RISE + [0.0] * 30,
    "solved": ramp(0.5, 1, 30) + [1.0] * 90,
    "flat": [0.4] * 200,
    "dead": [0.0] * 60,
}


def finding(watch, code):
    return next(found for found in watch.log.findings if found.code == code)


def stored(tmp_path, rows):
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return read_run(tmp_path / "log.jsonl")


@pytest.mark.parametrize(
    ("shape", "lead", "is_healthy"),
    [
        ("learning", "", True),
        ("collapse", "progress.collapse", False),
        ("solved", "", True),
        ("flat", "progress.stalled", False),
        ("dead", "signal.weak", False),
    ],
)
def test_no_verdict_from_logs_depends_on_scale_or_offset(shape, lead, is_healthy):
    outcomes = set()
    for factor, offset in [(1, 0), (1, -5), (10, 0), (0.07, 1)]:
        watch = from_logs(sampled(SHAPES[shape], 8, factor=factor, offset=offset))
        verdict = watch.judge(True)
        assert (verdict.lead, verdict.is_healthy) == (lead, is_healthy)
        outcomes.add(tuple((found.code, found.severity, found.step) for found in watch.log.findings))
    assert len(outcomes) == 1


@pytest.mark.parametrize("shape", ["solved", "dead"])
def test_where_only_units_could_tell_solved_from_stuck_it_says_so(shape):
    assert (
        "cannot tell whether that is full marks" in finding(from_logs(sampled(SHAPES[shape], 8)), "signal.weak").summary
    )


@pytest.mark.parametrize("rho", [0.5, 0.9])
def test_rows_that_come_in_order_are_no_collapse_and_no_progress(rho):
    for seed in range(5):
        watch = from_logs([{"reward": 0.5 + 0.1 * e, "reward_std": 0.4} for e in autocorrelated(seed, 200, rho)])
        assert "progress.collapse" not in said(watch) and not watch.judge(True).is_healthy


@pytest.mark.parametrize("seed", range(3))
def test_a_slow_rise_after_a_fast_one_is_no_plateau(seed):
    watch = from_logs(sampled(ramp(0.3, 0.63, 50) + ramp(0.63, 0.82, 350), 8, seed))
    assert said(watch, problems_only=False) == []


def test_a_plateau_that_is_disproved_is_withdrawn():
    watch = Watch()
    for row in sampled(ramp(0.1, 0.5, 30) + [0.5] * 170 + ramp(0.5, 0.9, 200), 32):
        watch.step(logs=row)
    assert watch.finish().notes == ["Withdrawn, as the reward has risen since: progress.plateau."]


@pytest.mark.parametrize(("kl", "advice"), [(0.2, "the policy moves already"), (0.001, "Raise learning_rate")])
def test_a_stall_is_put_down_to_the_rate_only_if_the_policy_has_not_moved(kl, advice):
    assert advice in finding(from_logs([row | {"kl": kl} for row in sampled([0.4] * 100, 1)]), "progress.stalled").fix


def test_a_mean_that_cannot_move_is_no_stall():
    watch = from_logs([{"reward": 0.5, "reward_std": 0.3, "tied": 0.1}] * 300)
    assert said(watch, problems_only=False) == [] and "cannot show progress" in watch.judge(True).headline


def test_one_noisy_last_step_takes_nothing_from_a_run():
    rows = sampled(ramp(0.1, 0.8, 200) + [0.8] * 299 + [0.0], groups=1)
    assert from_logs(rows).judge(True).is_healthy


def test_a_warm_up_is_not_cited_for_a_collapse():
    rows = [row | {"learning_rate": 1e-6 * n} for n, row in enumerate(sampled([0.8] * 8 + [0.0] * 20, 8), 1)]
    assert finding(from_logs(rows), "progress.collapse").summary == "nothing else that is logged moved with it."


def test_a_collapse_in_a_log_of_evaluations_alone(tmp_path):
    scores = [0.61, 0.63, 0.6, 0.64, 0.2, 0.18, 0.21]
    run = stored(tmp_path, [{"step": 50 * n, "eval_reward": score} for n, score in enumerate(scores, 1)])
    assert (run.verdict.lead, run.findings[0].subject) == ("progress.collapse", "evaluation")


@pytest.mark.parametrize(("kl", "codes"), [(3.0, ["progress.collapse"]), (0.01, [])])
def test_in_a_few_rows_a_fall_counts_if_the_policy_ran_away_with_it(kl, codes):
    rows = [{"reward": 0.6, "kl": 0.01}, *({"reward": reward, "kl": kl} for reward in (0.2, 0.3, 0.15, 0.25))]
    assert said(from_logs([row | {"reward_std": 0.4} for row in rows], every=5)) == codes


@pytest.mark.parametrize(("spikes", "severity"), [(1, "info"), (9, "warning")])
def test_spikes_of_the_kl_show_in_logs(spikes, severity):
    kls = np.where((np.arange(120) % 10 == 5) & (np.arange(120) > 120 - 10 * spikes), 1e6, 0.02)
    findings = from_logs([{"kl": kl} for kl in kls]).log.findings
    assert (findings[-1].code, findings[-1].severity) == ("kl.spike", severity)


def test_groups_that_tie_are_not_said_to_vary():
    watch = Watch()
    for rewards in ([[1, 0], [0, 1]], [[0, 0], [0, 0]], [[0, 0], [0, 0]]):
        watch.step(rewards)
    assert watch.verdict.links[2].detail.startswith("rewards vary in 33% of the latest 6 groups")


def test_ties_under_batch_scaling_are_read_from_a_stock_run(tmp_path):
    def by_prompt(prompts, **_):
        return [len(prompt) for prompt in prompts]

    options = {"reward_funcs": by_prompt, "scale_rewards": "batch", "save_strategy": "steps", "save_steps": 20}
    train(tmp_path, stock=True, max_steps=20, **options)
    assert [found.code for found in read_run(tmp_path / "run").findings if found.is_problem] == ["signal.weak"]
