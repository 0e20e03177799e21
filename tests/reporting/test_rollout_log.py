import random
from dataclasses import replace

import numpy as np
import pyarrow.parquet
import pytest

from tests.reporting.stored_runs import make_finding, make_metrics, make_rollouts, store_rollouts, store_run
from trl_grpo_guard import read_run
from trl_grpo_guard.monitor.feed import rollouts_from_groups
from trl_grpo_guard.monitor.storage import NewerFormatError
from trl_grpo_guard.report.rollout_log import RolloutLog, stored_steps
from trl_grpo_guard.settings import RunSettings


@pytest.fixture
def run(tmp_path):
    return store_run(tmp_path, metrics=make_metrics())


def steps(run, rollback=0):
    return [key.step for key in stored_steps(run / "guard" / "rollouts") if key.rollback == rollback]


def used(run):
    return sum(path.stat().st_size for path in (run / "guard" / "rollouts").iterdir())


def test_each_present_rollout_is_a_row(run):
    chat = [{"role": "user", "content": "hi"}]
    made = rollouts_from_groups(
        [[1, 0], [None]], [chat, "p"], [["a\ud83d", "b"], ["c"]], [[1, 2], [3]], [[0, 1], [0]], RunSettings()
    )
    rewards, advantages = np.dstack([made.total, made.total * 2]), np.array([[1, -1], [0, np.nan]])
    RolloutLog(run, 1).add(7, replace(made, rewards=rewards, advantages=advantages, tasks=["t", "u"]), ["f", "f"], [])
    assert read_run(run).rollouts.fillna(-9).to_dict("list") == {
        "step": [7, 7, 7],
        "group": [0, 0, 1],
        "task": ["t", "t", "u"],
        "route": ["train", "train", "unscored"],
        "kind": ["fresh", "fresh", "fresh"],
        "prompt": ["user: hi", "user: hi", "p"],
        "completion": [r"a\ud83d", "b", "c"],
        "reward": [1, 0, -9],
        "rewards/f": [1, 0, -9],
        "rewards/f (2)": [2, 0, -9],
        "advantage": [1, -1, 0],
        "length": [1, 2, 3],
        "truncated": [False, True, False],
    }


def test_what_is_not_known_is_missing_and_reward_functions_may_change(run):
    log = store_rollouts(run, [1])
    log.add(2, rollouts_from_groups([[1]], None, None, None, None, RunSettings()), ["other"], [])
    last = read_run(run).rollouts.iloc[-1]
    assert set(last.index[last.isna()]) == {"advantage", "length", "truncated", "rewards/exact"}


def test_no_room_creates_nothing(tmp_path):
    log = RolloutLog(tmp_path, 0)
    log.begin(0)
    store_rollouts(tmp_path, [1], log=log)
    assert list(tmp_path.iterdir()) == []


def test_a_resume_drops_later_steps_and_what_a_kill_left(run):
    store_rollouts(run, range(1, 6))
    (run / "guard/rollouts/.step-0000006.parquet.0a1b2c3d.partial").write_bytes(b"PAR1")
    for _ in range(2):
        RolloutLog(run, 1).begin(2)
        names = sorted(path.name for path in (run / "guard/rollouts").iterdir())
        assert names == ["step-0000001.parquet", "step-0000002.parquet"]


def test_a_rollback_keeps_the_latest_steps_and_the_start_of_the_fall_apart(run):
    log = store_rollouts(run, range(1, 41), [make_finding(step=40, evidence={"since_step": 15})])
    for _ in range(2):
        log.begin(5, rollback=1)
        assert steps(run, 1) == [*range(12, 19), *range(29, 41)]
    assert read_run(run).rollouts["step"].unique().tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("every", [1, 4])
def test_thinning_keeps_to_the_room_and_spares_what_tells_most(run, every):
    findings = [make_finding(step=1 + 110 * every, evidence={"since_step": 1 + 100 * every})]
    log = RolloutLog(run, 0.5)
    for step in range(1, 500 * every + 1, every):
        store_rollouts(run, [step], findings, log=log)
    kept = (np.array(steps(run)) - 1) // every
    assert 250_000 < used(run) <= 500_000
    assert {0, *range(97, 104), *range(107, 114), *range(492, 500)} <= set(kept)
    old, middle, new = np.histogram(kept, [125, 250, 375, 500])[0]
    assert 0 < old < middle < new


def test_the_room_holds_against_findings_rollbacks_and_restarts(run):
    findings = [make_finding(step=step) for step in range(1, 61)]
    for rollback in (1, 2, 3):
        log = RolloutLog(run, 0.1)
        log.begin(20 * rollback - 25, rollback)
        for step in range(20 * rollback - 19, 20 * rollback + 1):
            store_rollouts(run, [step], findings, log=log)
            assert used(run) <= 100_000
            assert steps(run)[-1] == step


def test_a_step_too_large_for_the_room_keeps_whole_groups(run):
    noise = [random.Random(row).randbytes(10_000).hex() for row in range(20)]
    large = replace(make_rollouts(groups=10), completions=noise)
    RolloutLog(run, 0.001).add(1, large, ["exact"], [])
    assert steps(run) == []
    RolloutLog(run, 0.08).add(1, large, ["exact"], [])
    assert read_run(run).rollouts["group"].tolist() == [0, 0, 1, 1, 2, 2]


def test_a_failed_write_raises_and_leaves_no_part_behind(run):
    log = store_rollouts(run, [1])
    (run / "guard/rollouts/step-0000002.parquet").mkdir()
    with pytest.raises(OSError):
        store_rollouts(run, [2], log=log)
    assert not (run / "guard/rollouts/.partial").exists()


def test_a_torn_file_is_passed_over(run):
    store_rollouts(run, [1, 2])
    (run / "guard/rollouts/step-0000002.parquet").write_bytes(b"")
    RolloutLog(run, 1).begin(2)
    rollouts = read_run(run).rollouts
    assert rollouts["step"].tolist() == [1, 1, 1, 1]
    assert rollouts.attrs["damaged"] == ["guard/rollouts/step-0000002.parquet"]


def test_a_newer_format_is_refused_and_left_alone(run):
    store_rollouts(run, [1])
    path = run / "guard/rollouts/step-0000001.parquet"
    table = pyarrow.parquet.read_table(path)
    pyarrow.parquet.write_table(table.replace_schema_metadata({"format_version": "99"}), path)
    for use in (lambda: read_run(run).rollouts, read_run(run).report, lambda: RolloutLog(run, 1).begin(0)):
        with pytest.raises(NewerFormatError, match="format version 99"):
            use()
    assert path.exists()
