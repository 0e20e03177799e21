"""Which run leads a comparison, and what its first screen says."""

import re
from dataclasses import replace

import pytest

from tests.logs.test_many_runs import RISE, killed_run, rows, stock_run
from tests.reporting.browser import open_without_charts, texts
from tests.reporting.stored_runs import make_finding, make_snapshot, store_run
from tests.reporting.test_page_answers import PHONE, answers, on_each_screen
from tests.support.records import ramp
from trl_grpo_guard import read_run, read_runs

pytestmark = pytest.mark.xdist_group("browser")
HIGHER = ramp(0.2, 2.0, 200)


def guarded_run(folder, code, severity, link, reward="accuracy", **changes):
    snapshot = make_snapshot(failing={link: (severity, code)}, **changes)
    snapshot = replace(snapshot, step=200, verdict=replace(snapshot.verdict, step=200, lead=code))
    return store_run(folder, snapshot, [make_finding(code, severity, 150)], rows(HIGHER, reward=reward))


# Each ends with a far higher reward than a healthy run.
UNFIT = {
    "games its reward (reward.gameable)": lambda at: guarded_run(at, "reward.gameable", "warning", "hacking"),
    "games its reward (hacking.shadow_gap)": lambda at: guarded_run(at, "hacking.shadow_gap", "warning", "hacking"),
    "has completion.degenerate": lambda at: guarded_run(at, "completion.degenerate", "warning", "tokens"),
    "has mask.empty": lambda at: guarded_run(at, "mask.empty", "error", "tokens"),
    "crashed at step 150": lambda at: guarded_run(at, "guard.crashed", "error", "guard", state="crashed"),
    "was stopped at step 200": lambda at: guarded_run(at, "kl.drift", "warning", "updates", state="stopped"),
    "collapsed": lambda at: stock_run(at, rows(HIGHER[:185] + [0.9] * 15)),
    "has not finished, at step 200 of 500": lambda at: killed_run(at, rows(HIGHER)),
    "is too short to judge, at 5 steps": lambda at: stock_run(at, rows([0.5, 3, 0.5, 3, 1])),
    "is too short to judge, at 35 steps": lambda at: stock_run(at, rows([2.0] * 35)),
}


@pytest.mark.parametrize("why", UNFIT)
def test_a_run_that_cannot_be_shipped_never_leads(tmp_path, why):
    UNFIT[why](tmp_path / "a")
    stock_run(tmp_path / "b", rows(RISE), [200])
    runs = read_runs(tmp_path)
    assert list(runs.table.run) == ["b", "a"] and runs.table.score[1] > runs.table.score[0]
    assert (
        runs.ranking.summary[0] == "Ship b, checkpoint-200." and f"a is not ranked: it {why}." in runs.ranking.summary
    )
    assert "better" not in str(runs) and "told apart" not in str(runs)


def test_the_same_run_less_the_fault_leads(tmp_path):
    stock_run(tmp_path / "a", rows(HIGHER), [200])
    stock_run(tmp_path / "b", rows(RISE), [200])
    answer, scores = read_runs(tmp_path).ranking.summary[:2]
    assert answer == "Ship a, checkpoint-200." and scores.startswith("a is better than b")


def test_a_leader_with_a_warning_is_not_called_ready(tmp_path):
    guarded_run(tmp_path / "a", "kl.drift", "warning", "updates")
    stock_run(tmp_path / "b", rows(RISE), [200])
    notes = read_runs(tmp_path).ranking.summary
    assert (
        notes[0] == "a leads, but has an open problem, kl.drift."
        and "The best healthy run is b (checkpoint-200)." in notes
    )


def test_a_late_jump_is_not_taken_for_noise(tmp_path):
    """The mean of 20 steps with a std of 0.03 has an error of 0.007."""
    stock_run(tmp_path / "a", rows([0.2] * 88 + [0.8] * 12))
    stock_run(tmp_path / "b", rows([0.2] * 40 + [0.5] * 60))
    scores = read_runs(tmp_path).ranking.summary[1]
    errors = [float(error) for error in re.findall(r"± (0\.\d+)", scores)]
    assert scores.startswith("a is better than b") and errors == pytest.approx([0.007, 0.007], abs=0.004)


def test_a_bend_among_few_rows_is_not_taken_for_noise(tmp_path):
    """The last row is of 10 steps with 90 prompts each, and its rewards have a std of 0.3."""
    history = [
        {"step": 10 * row, "reward": reward, "reward_std": 0.3}
        for row, reward in enumerate([0.2, 0.2, 0.4, 0.7, 0.8], 1)
    ]
    batches = {"generation_batch_size": 720, "num_generations": 8, "steps_per_generation": 2, "num_iterations": 1}
    stock_run(tmp_path / "a", history, **batches, gradient_accumulation_steps=2)
    assert "averages 0.800 ± 0.010." in str(read_runs(tmp_path))


@pytest.mark.parametrize(("prompts", "is_better"), [(16, False), (1600, True)])
def test_two_evaluations_are_as_sure_as_their_prompts_are_many(tmp_path, prompts, is_better):
    for name, score in (("a", 0.7), ("b", 0.6)):
        history, timing = (
            rows(RISE),
            {"eval_reward_std": 0.4, "eval_runtime": 2, "eval_samples_per_second": prompts / 2},
        )
        history[9] |= {"eval_reward": 0.2, **timing}
        history[-1] |= {"eval_reward": score, **timing}
        stock_run(tmp_path / name, history)
    assert ("a is better than b" in str(read_runs(tmp_path))) == is_better


def test_the_first_screen_names_the_run_and_its_checkpoint_or_says_that_there_is_none(browser, tmp_path):
    for name in "abc":  # They share another reward, and so a leaderboard of their own.
        guarded_run(tmp_path / name, "reward.gameable", "warning", "hacking", reward="lenient")
    open_without_charts(browser, read_runs(tmp_path).report(), PHONE)
    assert texts(browser, "h1") == ["No run to ship"]
    stock_run(tmp_path / "sound", rows(RISE), [200])
    for name, why in (("fell", "collapsed"), ("killed", "has not finished"), ("trial", "is too short")):
        next(make for reason, make in UNFIT.items() if reason.startswith(why))(tmp_path / name)
    open_without_charts(browser, read_runs(tmp_path).report(), PHONE)
    assert texts(browser, "h1") == ["Ship sound, checkpoint-200"]
    first, *others = texts(browser, ".ranking a")
    assert (first, sorted(others)) == ("sound", ["a", "b", "c", "fell", "killed", "trial"])
    reasons = texts(browser, ".ranking td.hint")
    assert {"collapsed", "games its reward (reward.gameable)", "has not finished, at step 200 of 500"} <= set(reasons)
    for _ in on_each_screen(browser):
        assert browser.find_element("link text", "sound").rect["y"] < 700
    assert texts(browser, ".ranking td")[4] in browser.find_element("id", "verdict").text


def test_of_two_runs_the_gamed_one_is_not_better_on_its_own_page(browser, tmp_path):
    gamed = guarded_run(tmp_path / "gamed", "reward.gameable", "warning", "hacking")
    open_without_charts(browser, read_run(gamed).report(stock_run(tmp_path / "sound", rows(RISE), [200])), PHONE)
    answer = answers(browser)[3]
    assert answer.startswith("Ship sound, checkpoint-200") and "better" not in answer
    assert answer.endswith("gamed is not ranked: it games its reward (reward.gameable).")


def test_two_runs_are_compared_by_their_scores_and_settings(browser, tmp_path):
    ours = stock_run(tmp_path / "ours", rows(ramp(0, 1, 50)), [50], reward_model_path="a")
    theirs = stock_run(tmp_path / "theirs", rows(ramp(0, 0.5, 50), seed=1), reward_model_path="b")
    open_without_charts(browser, read_run(theirs).report(ours), PHONE)
    assert re.fullmatch(
        r"Ship ours, checkpoint-50 ours is better than theirs: over the last fifth, its reward averages "
        r"0\.9\d+ ± 0\.\d+, against 0\.4\d+ ± 0\.\d+\.",
        answers(browser)[3],
    )
    assert texts(browser, "#settings td") == ["reward_model_path", "b", "a"]
