"""Two gloo ranks, and runs that are killed. Each needs real processes, so one launch serves many scenarios."""

import json
import math

import pytest
import torch

from tests.support.everything import everything
from tests.support.processes import launch
from tests.trainer.two_ranks import PARTS, SAME_ROLLOUTS
from trl_grpo_guard.monitor import storage

pytestmark = [pytest.mark.xdist_group("processes"), pytest.mark.tiny(num_hidden_layers=1)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    everything(root / "single", max_steps=4).train()
    launch("tests.trainer.two_ranks", root, ranks=2)
    launch("tests.trainer.two_ranks", root)
    return root


@pytest.fixture(scope="module")
def two(root):
    first, second = (json.loads((root / f"{rank}-of-2.json").read_text()) for rank in (0, 1))
    assert first | {"shared": None} == second | {"shared": None}  # That has each rank's own savings and times.
    return first


@pytest.fixture(scope="module")
def one(root):
    return json.loads((root / "0-of-1.json").read_text())


@pytest.mark.parametrize("scenario", SAME_ROLLOUTS)
def test_two_ranks_reach_the_routes_beta_and_update_of_one(one, two, scenario):
    assert two[scenario]["ledger"] == one[scenario]["ledger"]
    for key in two[scenario].keys() - {"ledger"}:
        assert two[scenario][key] == pytest.approx(one[scenario][key], abs=2e-5), key
    assert len(set(two[scenario]["guard/kl/beta"])) > 1
    assert scenario != "refill" or two[scenario]["guard/routing/refill_rounds"][0] == 2
    assert scenario != "successes are rehearsed" or 3 in two[scenario]["guard/routing/rehearsed"]


def test_nan_on_one_rank_skips_the_update_on_both(two):
    assert (two["nan"]["problems"], two["nan"]["update/skipped"]) == (["update.non_finite"], [0, 1, 0])


def test_the_meter_and_the_steering_are_alike_on_all_ranks(two):
    rates, estimate = two["meter"]
    assert rates[-1] > 30 * rates[0] and 0.6 < estimate < 1.6


def test_a_fault_on_one_rank_is_diagnosed(two):
    assert two["diagnose"] == two["fault on one rank"]["problems"] == ["ratio.temperature"]


def test_an_audit_of_rows_on_two_ranks(two):
    assert two["audit"] == [30, 30, ["too easy", "too hard", "useful"], ["reward.unscored"]]


def test_shadow_evaluation_counts_each_prompt_once_and_changes_nothing(two):
    assert two["shadow"]["shadow/score"] == pytest.approx([two["shadow"]["expected"]] * 3)
    assert two["shadow"]["weights"] == two["stock"]


def test_a_finding_on_one_rank_stops_both(two, root):
    assert two["stop"]["steps"] == 2
    assert (root / "stop/run/checkpoint-2/rng_state_1.pth").exists()
    assert [line["code"] for line in storage.read_lines(root / "stop/run/guard/findings.jsonl")] == [
        "mine.alarm",
        "guard.stopped",
    ]


@pytest.mark.parametrize("scenario", ["errors", "grader error", "memory"])
def test_an_exception_on_one_rank_hangs_neither(two, scenario):
    assert (two[scenario]["problems"], two[scenario]["weights"]) == (["guard.internal_error"], two["stock"])


@pytest.mark.parametrize("part", PARTS)
def test_an_error_in_the_guard_on_one_rank_is_a_finding_on_both(two, part):
    assert two["broken parts"][part] == [["guard.internal_error"], two["stock"]]


def test_the_callback_stops_both_ranks_for_a_finding_on_one(two):
    assert two["callback"] == [2, ["mine.alarm", "guard.stopped"]]


def test_both_ranks_roll_back(two):
    assert (two["rollback"]["to"], two["rollback"]["steps"], two["rollback"]["rate"]) == ([10], 25, 2.5e-3)
    assert two["rollback"]["reward"] > 0.5


def test_prefixes_are_shared_where_one_rank_has_only_ties(root):
    for rank in (0, 1):
        error, positions, said = json.loads((root / f"{rank}-of-2.json").read_text())["shared"]
        assert error < 2e-5 and positions < 0.6 and "needed no backward pass" in said


def test_restarts_with_the_same_and_another_number_of_ranks(one, two, root):
    assert two["resumed"] == two["two"]
    assert (one["from two"]["steps"], one["from two"]["kl/beta"][:5]) == (6, two["two"]["kl/beta"][:5])
    saved_beta = storage.read_json(root / "single/run/checkpoint-4/guard_state.json")["beta"]
    assert (two["from one"]["steps"], two["from one"]["kl/beta"][4]) == (6, saved_beta)


def test_a_checkpoint_must_be_whole_on_each_node_and_the_guard_s_state_on_the_first(two):
    assert two["two nodes"] == {
        "same": True,
        "damage": ["its save did not finish on node 1.", "optimizer.pt is cut short on node 1."],
        "callback": [["checkpoint.damaged"] * 2, "NewerFormatError"],
    }


def test_what_one_rank_proves_is_mended_on_both(two):
    assert two["repairs"] == [[], ["reference_from_policy", "disable_all_dropout", "score_with_positions"], True]


def test_ten_killed_runs_resume_from_their_newest_whole_checkpoint(tmp_path):
    trials = json.loads(launch("tests.trainer.kill_trials", tmp_path).splitlines()[-1])
    assert [trial["same"] for trial in trials] == [True] * 10
    assert any(trial["torn"] for trial in trials)


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch cannot run FSDP2 on a CPU")
def test_fsdp2(tmp_path):
    launch("tests.trainer.fsdp2_ranks", tmp_path, ranks=2)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["watched"]["weights"] == results["stock"]["weights"]
    assert (results["watched"]["problems"], len(results["watched"]["shadow/score"])) == (["ratio.temperature"], 3)
    assert results["resumed"] == results["routed"] and min(results["routed"]["groups/train"]) < 1
    assert results["nan"]["update/skipped"] == [0, 1, 0, 0] and all(map(math.isfinite, results["nan"]["weights"]))
    assert results["all short"]["weights"] == results["stock"]["weights"]
    assert "guard.internal_error" in results["all short"]["problems"]
    ended = (tmp_path / "ended-1.txt").read_text()
    assert ended.startswith("Rank 1 failed") and "OutOfMemoryError: planted" in ended
    assert (tmp_path / "ended-0.txt").exists()
    assert results["slow"][0] == ["progress.slow"] and 0.6 < results["slow"][1] < 1.6
    assert (
        "save the policy, and pass its folder" in results["wrong reference"][0] and results["wrong reference"][1] == 0
    )
    error, positions, _ = results["shared"]
    assert error < 2e-5 and positions < 0.5
    assert results["dropout"] == []
    fix, rollbacks, rate = results["rollback"]
    assert f"resume_from_checkpoint='{tmp_path}/rollback/run/checkpoint-10'" in fix and (rollbacks, rate) == (1, 2.5e-3)
