"""The verdict says what is known, and no more, whatever the units."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.support.noise import autocorrelated
from tests.support.records import facts, from_logs, full, judge, ramp, said, sampled
from tests.support.tiny import train
from trl_grpo_guard import Watch, read_run
from trl_grpo_guard.checks.measurements import rollout_metrics

RISE = ramp(0.2, 0.7, 60)
SHAPES = {
    "learning": RISE + [0.7] * 60,
    "collapse": RISE + [0.0] * 30,
    "solved": ramp(0.5, 1, 30) + [1.0] * 90,
    "flat": [0.4] * 120,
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
    for seed in range(3):
        watch = from_logs([{"reward": 0.5 + 0.1 * e, "reward_std": 0.4} for e in autocorrelated(seed, 200, rho)])
        assert "progress.collapse" not in said(watch) and not watch.judge(True).is_healthy


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("end", "notes"), [(0.8, []), (0.6, ["progress.plateau"])])
def test_a_slow_rise_after_a_fast_one_is_no_plateau(end, notes, seed):
    watch = from_logs(sampled(ramp(0.2, 0.6, 15) + ramp(0.6, end, 105), 32, seed))
    assert said(watch, problems_only=False) == notes
    assert ("level since" in watch.judge(True).headline) == bool(notes)


@pytest.mark.parametrize(("up", "down"), [(5, 18), (8, 15), (16, 7), (30, 30)])
@pytest.mark.parametrize(("end", "codes"), [(0.06, ["progress.collapse"]), (0.6, [])])
def test_a_rise_and_then_a_slide_in_a_short_run_of_large_batches(up, down, end, codes):
    chances = np.array(ramp(0.2, 0.6, up) + ramp(0.6, end, down))
    means = np.random.default_rng(0).binomial(512, chances) / 512
    assert said(from_logs([{"reward": mean, "reward_std": (mean * (1 - mean)) ** 0.5} for mean in means])) == codes


@pytest.mark.parametrize(
    ("last", "prompts", "words"),
    [
        (0.88, 200, "Healthy: the evaluation reward rose from 0.62 to 0.88"),
        (0.88, None, "no proof that it learns: the evaluation reward went from 0.62 to 0.88"),
        (0.62, 200, "no rise in 80 steps"),
    ],
)
def test_a_held_out_score_outranks_a_noisy_training_reward(tmp_path, last, prompts, words):
    rows = [row | {"step": step} for step, row in enumerate(sampled([0.55] * 80, 1, seed=1), 1)]
    size = {"eval_runtime": 4.0, "eval_samples_per_second": prompts / 4} if prompts else {}
    for place, score in ((80, last), (40, (0.62 + last) / 2), (1, 0.62)):
        rows.insert(place, {"step": place, "eval_reward": score, "eval_reward_std": 0.4} | size)
    run = stored(tmp_path, rows)
    assert words in " ".join([run.verdict.headline, *map(str, run.findings)])
    assert bool(run.findings) == (last == 0.62)


@pytest.mark.parametrize(
    ("rewards", "kls", "lead"),
    [
        ([0.5] * 60 + ramp(0.5, 0.8, 60), ramp(0, 2.5, 20) + [2.5] * 100, "kl.drift"),
        ([0.5] * 60 + ramp(0.5, 0.8, 60), ramp(0, 2.5, 20) + [2.5] * 90 + [0.1] * 10, ""),
        (ramp(0.3, 0.8, 30) + [0.8] * 90, [0.05] * 60 + ramp(0.05, 2.5, 60), "kl.drift"),
        (ramp(0.3, 0.8, 30) + [0.8] * 90, ramp(0, 2.5, 30) + [2.5] * 90, ""),
    ],
    ids=["it stays", "it comes back", "it climbs after the reward", "it climbs with the reward"],
)
def test_a_kl_that_ran_away_clears_only_when_it_is_back(rewards, kls, lead):
    rows = [row | {"kl": kl} for row, kl in zip(sampled(rewards, 32), kls, strict=True)]
    assert from_logs(rows, every=10).judge(True).lead == lead


@pytest.mark.parametrize(
    ("tools", "success_rises", "findings"),
    [(["look"], False, 0), (["look", "quit"], True, 0), (["look", "quit"], False, 1)],
)
def test_a_tool_that_does_not_exist_or_does_not_help_may_be_given_up(tools, success_rises, findings):
    run = facts(settings={"success_threshold": 0.9}, tool_names=tools)

    def record(step):
        names = ["look", "quit" if step < 30 else "look"] * 32
        calls = [[{"role": "assistant", "tool_calls": [{"name": name}]}] for name in names]
        # With no rise, the share of successes wavers around a half.
        wins = step // 3 if success_rises else 36 if step % 16 >= 8 else 24
        made = full(run, step, (np.arange(64) < wins).reshape(4, 16).T, rollouts={"completions": calls})
        return replace(made, metrics=rollout_metrics(made.rollouts, run))

    assert said(judge(run, map(record, range(1, 81)))).count("entropy.collapse") == findings


def test_logs_are_not_quoted_for_a_count_that_they_lack():
    watch = from_logs([{"reward": 0.5, "tied": 0.25, "tool_calls": 0.0}] * 40)
    assert watch.judge(True).links[2].detail.startswith("rewards vary in about 75% of the latest groups")
    assert finding(watch, "tool.unused").summary == "there was none in 16 or more groups."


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
    train(tmp_path, stock=True, max_steps=20, max_completion_length=4, **options)
    assert [found.code for found in read_run(tmp_path / "run").findings if found.is_problem] == ["signal.weak"]
