"""The variants of findings that no planted run reaches. Each must come out in its own words."""

import numpy as np
import pytest

from tests.support.records import MIXED, facts, from_logs, full, judge
from trl_grpo_guard.monitor.records import (
    Cause,
    Evidence,
    GapDiagnosis,
    KLEvidence,
    LossEvidence,
    RoutingEvidence,
    ShadowResult,
    SwapResult,
    Update,
)

ZEROS, ONES, MIXED = np.zeros((4, 4)), np.ones((4, 4)), np.array(MIXED)
STARVED = LossEvidence(160, correction=(np.r_[32, 32, np.zeros(62)], np.r_[32, 0.4, np.zeros(62)]), stops=(16, 16))
TWO_SLICES = {"slices": [("source=a",)] * 3 + [("source=b",)]}


def kl(bulk, excess=0.0, spikes=0):
    return {"loss": LossEvidence(160, kl=KLEvidence(bulk + excess, bulk, excess, spikes, 8e4, 0.1), stops=(16, 16))}


def gap(code, not_run="", **details):
    diagnosis = GapDiagnosis(0.5, 0.02, 0.01, [Cause(code, 0.5, details)], ["dropout"], not_run=not_run)
    return {"logged": {"sampler_gap": 0.5}, "diagnosis": diagnosis}


def swap_that_stops_mattering(step):
    """Too few completions are well paid at first for the transfer to have a level to rise from."""
    own = (MIXED + step / 4).reshape(-1, 1)
    other = own + (0.5 if step == 1 else 0.0)
    swap = SwapResult(own, other, np.zeros(16, bool), True, np.zeros(16, bool), "", lambda place: {})
    return {"rewards": own.reshape(4, 4), "swap": swap}


def shadow_that_falls(step):
    passed = 32 if step <= 2 or step > 8 else 250
    return {"shadow": ShadowResult(1.0 * (np.arange(256) < passed), [])}


# By name: what is known of the run, its steps, what is given at each, and words of the finding.
VARIANTS = {
    "collapse, with rollbacks": (
        {"settings": {"max_rollbacks": 1}},
        18,
        lambda step: {"rewards": MIXED * (step <= 10)},
        "Fix: go back to the weights of step 9 or earlier, with resume_learning_rate=3e-6. For resume_learning_rate,"
        " use GuardedGRPOConfig, in place of GRPOConfig.",
    ),
    "many blocked tasks": (
        {},
        1,
        {"routing": RoutingEvidence({}, ["hard"], 9), "rollouts": {"tasks": ["hard"] * 4}},
        "Task «hard» has never succeeded, and is left out of training, as are 8 others.",
    ),
    "all tools fail": (
        {"evidence": [Evidence.LOGS]},
        3,
        {"logged": {"tool_calls": 1.0, "tool_failures": 1.0}},
        "Tool calls fail, and the model reads only errors.\nEvidence: 100% of the latest 16 or more calls raised.",
    ),
    "tools given up": (
        {"sampler": "rollout_func"},
        14,
        lambda step: {"logged": {"tool_calls": float(step <= 5)}},
        "The model has given up its tools, since step 6.\nEvidence: a rollout made 1.00 calls, and now makes 0.00.",
    ),
    "all mastered": (
        {"settings": {"group_routing": True}},
        10,
        {"rewards": ONES, "update": Update(skipped=True), "rollouts": {"routes": np.full(4, "mastered", object)}},
        "the groups of those 10 steps were 40 mastered.\nFix: the tasks are mastered",
    ),
    "empty prompts": (
        {},
        4,
        {"rollouts": {"prompts": [""] * 16}},
        "The prompts are empty, so the model cannot see what each row asks.\nEvidence: of the latest 16, 100% are.",
    ),
    "one text": (
        {},
        22,
        lambda step: {"text": "billing"} if step > 5 else {},
        "Every prompt gets the same text, since step 6.\nEvidence: that holds for 100% of the latest completions.",
    ),
    "empty, of no known length": (
        {},
        4,
        {"text": " ", "logged": {"length": None}},
        "Completions are empty, since step 1.\nEvidence: that holds for 100% of the latest completions.\n",
    ),
    "starved by the guard's correction": (
        {"settings": {"sampler_correction": "sequence_mask"}},
        1,
        {"loss": STARVED},
        "a mean weight of 0.01, the shorter half 1.00.\nFix: set sampler_correction='token_truncate', or",
    ),
    "a server with raw log-probs": (
        {"sampler": "vLLM"},
        1,
        gap("ratio.truncated_sampling", settings={"top_k=5": "the config"}, logprobs_mode="raw_logprobs"),
        "processed_logprobs. Then, if this bias is not one that you chose, remove that setting. Or have TRL",
    ),
    "a setting that no experiment confirmed": (
        {},
        1,
        gap("ratio.truncated_sampling", "the model is sharded", settings={"top_k=5": "the config"}),
        "on average; the settings show it, and no experiment confirmed it, as the model is sharded.\n",
    ),
    "a stale vLLM that TRL corrects": (
        {"sampler": "vLLM", "objective": {"use_vllm": True}},
        1,
        gap("ratio.stale_sampler", earlier=None),
        "samples. If it lags by design, set sampler_correction='token_truncate' with vllm_importance_sampling_corr",
    ),
    "a sharded reference": (
        {"reference": "sharded model"},
        1,
        {"reference_gap": (0.5, 0.001)},
        "Fix: TRL loads the reference from disk, so save the policy, and pass its folder as the model.",
    ),
    "a reference lost in a resume": (
        {},
        2,
        lambda step: kl(0.01) if step == 1 else kl(0.3) | {"reference_changed": True},
        "so one that was synced is lost.",
    ),
    "a non-finite gradient that was applied": (
        {},
        1,
        {"update": Update(non_finite=True)},
        "[error] update.non_finite at step 1\nThe gradient was not finite, and with skip_non_finite=False",
    ),
    "too many non-finite gradients": (
        {"settings": {"max_skipped_updates": 2}},
        2,
        {"update": Update(non_finite=True, skipped=True)},
        "[error] update.non_finite at step 2\nThe gradient was not finite 2 times in a row",
    ),
    "rounding under continuous batching": (
        {"sampler": "continuous batching"},
        1,
        {"update": Update(changed_share=0.1)},
        "Most of each update is rounded away.\nEvidence: 10.0% of the sampled weights with a gradient changed.\n"
        "Fix: keep the weights in float32, or raise learning_rate. Under continuous batching",
    ),
    "a narrow clip range": (
        {"objective": {"num_iterations": 2, "epsilon": 3e-4}},
        1,
        {},
        "epsilon=0.0003 clips almost every token with importance_sampling_level='token'.",
    ),
    "a wide clip range": (
        {"objective": {"num_iterations": 2, "importance_sampling_level": "sequence"}},
        1,
        {},
        "epsilon=0.2 will hardly ever clip with importance_sampling_level='sequence'.",
    ),
    "a capped spike": (
        {"settings": {"kl_clamp": 10.0}},
        1,
        kl(0.01, 500.0, 1),
        "to as much as 5e+02, from a usual 0.01.\nFix: none needed, as kl_clamp caps them.",
    ),
    "drift under an adaptive beta": (
        {"settings": {"adaptive_beta": True, "kl_target": 0.1}},
        3,
        kl(5.0),
        "against kl_target=0.1.\nFix: try learning_rate=3e-6, or five times the beta_max. If",
    ),
    "a reward that stops reading the row": (
        {"settings": {"swap_steps": 1}},
        20,
        swap_that_stops_mattering,
        "The reward 'judge' no longer depends on the row, and nor does any other.",
    ),
    "a shadow score that falls from its peak": (
        {"has_shadow": True},
        14,
        shadow_that_falls,
        "The shadow score has fallen from its peak, and the training reward has not.\nEvidence: since step",
    ),
    "a slice that falls": (
        {},
        20,
        lambda step: {"rewards": MIXED + np.array([[1], [1], [1], [-1]]) * step / 10, "rollouts": TWO_SLICES},
        "The mean reward rises, while that of the rows with «source=b» falls.",
    ),
    "a policy that stopped exploring": (
        {"settings": {"success_threshold": 5.0}},
        32,
        lambda step: {"rewards": ONES * 3 if step > 15 else MIXED + step / 10, "logged": {"entropy": 0.1}},
        "Fix: the reward rose, and then the policy stopped exploring (entropy is 0.1).",
    ),
}


def findings_of(name):
    known, steps, given, _ = VARIANTS[name]
    run = facts(**known)
    records = (full(run, step, **given(step) if callable(given) else given) for step in range(1, steps + 1))
    return judge(run, records).findings


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_comes_out_in_its_words(name):
    assert VARIANTS[name][3] in "\n".join(map(str, findings_of(name)))


def test_ties_in_logs_that_hold_no_reward():
    findings = from_logs([{"tied": 1.0}] * 16).findings
    assert [(found.code, found.summary) for found in findings] == [("signal.weak", "100% of the latest groups tie.")]


def test_a_held_out_slice_that_falls_stays_private():
    run = facts()
    monitor = judge(run, [])
    for step in range(1, 21):
        record = full(run, step, MIXED + step / 10, rollouts=TWO_SLICES)
        monitor.observe(record)
        monitor.evaluated(step, record.logged, slices={"source=b": (2 - step / 10, 64)})
    (drift,) = (found for found in monitor.findings if found.code == "hacking.behavior_drift")
    assert drift.message == "The mean reward rises, while that of the rows with «source=b» falls in evaluation."
    assert drift.subject == "source=b in evaluation"
    assert "source=b" not in str(drift.without_text().to_dict())


@pytest.mark.parametrize(
    ("evidence", "place"),
    [
        (tuple(Evidence), "GuardedGRPOConfig, in place of GRPOConfig"),
        ([Evidence.LOGS], "GuardedGRPOTrainer and GuardedGRPOConfig"),
    ],
)
def test_a_fix_says_where_the_guards_settings_are(evidence, place):
    run = facts(evidence)
    (weak,) = judge(run, (full(run, step, ZEROS) for step in range(1, 5))).findings
    assert weak.fix.endswith(f"with a solution_column or stages. For group_routing and solution_column, use {place}.")
