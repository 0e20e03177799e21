"""Each built-in check on made-up records: it speaks of its fault, and the same run without the fault is silent."""

import math

import numpy as np
import pytest

from tests.support.records import MIXED, facts, from_logs, full, judge, said
from trl_grpo_guard.checks.registry import CHECKS
from trl_grpo_guard.monitor import checklist
from trl_grpo_guard.monitor.records import (
    Agreement,
    Cause,
    Direction,
    Evidence,
    GapDiagnosis,
    GivenUp,
    KLEvidence,
    LossEvidence,
    RoutingEvidence,
    ShadowResult,
    SwapResult,
    TeachingEvidence,
    Update,
)
from trl_grpo_guard.monitor.storage import to_plain

ZEROS, ONES, EVERYWHERE = np.zeros((4, 4)), np.ones((4, 4)), np.ones((4, 4), bool)
TWO = {"reward_names": ["judge", "format"], "reward_weights": [1.0, 1.0]}
ERROR = [
    {"role": "assistant", "tool_calls": [{"name": "look"}]},
    {"role": "tool", "name": "look", "content": "{'error': 'down'}"},
]
LENGTHS = np.tile([1.0, 0.0, 1.0, 0.0], (4, 1))


def beside(second):
    return np.stack([np.array(MIXED), np.broadcast_to(second, (4, 4))], axis=2)


def loss(**fields):
    return {"loss": LossEvidence(160, **{"stops": (16, 16)} | fields)}


def kl(bulk, excess=0.0, spikes=0, beta=0.1):
    return loss(kl=KLEvidence(bulk + excess, bulk, excess, spikes, excess * 160, beta))


def after(step, fault, before=None):
    return lambda now: fault if now > step else before or {}


def swapped(keeps):
    own = np.array(MIXED).reshape(-1, 1)
    return SwapResult(own, own * keeps, np.zeros(16, bool), True, np.zeros(16, bool), "", lambda place: {})


def shadow(step):
    return {"rewards": ONES * (step > 10), "shadow": ShadowResult(np.arange(64) % 2 * 1.0, [])}


# By the check's key: its code, what is known of the run, and what is wrong at a step.
CASES = {
    "outage": ("reward.outage", {}, after(10, {"rewards": ZEROS, "recall": lambda step: 1.0})),
    "collapse": ("progress.collapse", {}, after(10, {"rewards": ZEROS})),
    "reward_scale": ("routing.scale", {"settings": {"group_routing": True}}, {"rewards": np.array(MIXED) * 100}),
    "tool_failures": ("tool.failing", {"tool_names": ["look"]}, {"rollouts": {"completions": [ERROR] * 16}}),
    "tool_use": ("tool.unused", {"sampler": "rollout_func"}, {"logged": {"tool_calls": 0.0}}),
    "trained_tokens": ("mask.empty", {}, {"tokens": {"trained": 0}}),
    "foreign_tokens": ("mask.foreign_tokens", {}, {"tokens": {"foreign": 3}}),
    "trained_padding": ("mask.padding", {}, {"tokens": {"padding": 3}}),
    "trained_stop": ("mask.eos", {}, loss(stops=(16, 0))),
    "double_bos": ("prompt.double_bos", {}, {"tokens": {"double_bos": 1}}),
    "prompt_length": ("prompt.too_long", {"context_length": 100}, {"tokens": {"prompt_length": 300}}),
    "truncation": ("completion.truncated", {}, {"rollouts": {"truncated": EVERYWHERE}}),
    "degeneration": ("completion.degenerate", {}, after(10, {"text": " "})),
    "sampler_gap": (
        "ratio.unexplained",
        {},
        {
            "logged": {"sampler_gap": 0.5},
            "diagnosis": GapDiagnosis(0.5, 0.5, 0.01, [Cause("ratio.unexplained", 0.5)], []),
        },
    ),
    "logged_gap": ("ratio.unexplained", {"evidence": [Evidence.LOGS]}, {"logged": {"sampler_gap": 0.5}}),
    "starvation": ("correction.starved", {}, loss(correction=(np.r_[8, 8, np.zeros(62)], np.r_[8, 0.1, np.zeros(62)]))),
    "mixed_prompts": ("group.mixed_prompts", {}, {"rollouts": {"prompt_hashes": np.arange(16.0).reshape(4, 4)}}),
    "wrong_rows": ("group.wrong_rows", {"sampler": "rollout_func"}, {"tokens": {"of_another_row": 1}}),
    "duplicates": ("group.duplicates", {}, {"text": "the same"}),
    "saturation": ("reward.saturated", {}, {"rewards": ONES}),
    "non_finite_reward": ("reward.non_finite", {}, {"rollouts": {"non_finite": EVERYWHERE[..., None]}}),
    "unscored": ("reward.unscored", {}, {"rewards": ONES * np.nan}),
    "partial_none": ("reward.partial_none", TWO, {"rewards": beside([np.nan, 1, 2, 3])}),
    "hidden_tokens": (
        "reward.hidden_tokens",
        {"dropped_tokens": {7: "<answer>"}},
        {"rewards": ZEROS, "tokens": {"first_dropped": 7, "last_dropped": 7}},
    ),
    "inconsistent_reward": ("reward.inconsistent", {}, {"text": "the same"}),
    "constant_reward": ("reward.constant", TWO, {"rewards": beside(0)}),
    "entropy": (
        "entropy.collapse",
        {"settings": {"success_threshold": 2.0}},
        after(10, {"logged": {"entropy": 0.01}}, {"logged": {"entropy": 2.0}}),
    ),
    "entropy_explosion": (
        "entropy.explosion",
        {},
        after(10, {"logged": {"entropy": 2.5}}, {"logged": {"entropy": 1.0}}),
    ),
    "signal": ("signal.weak", {}, {"rewards": ZEROS}),
    "amplified_noise": ("signal.noise_amplified", {}, {"rewards": np.array(MIXED) * [[1], [1], [0.01], [0.01]]}),
    "path": ("path.none", {"settings": {"success_threshold": 0.9}}, {"rewards": np.array(MIXED) / 2}),
    "blocked_tasks": (
        "path.blocked",
        {},
        {"routing": RoutingEvidence({}, ["hard"], 1), "rollouts": {"tasks": ["hard"] * 4}},
    ),
    "given_up": (
        "routing.given_up",
        {},
        {"routing": RoutingEvidence({}, [], 0, given_up=[GivenUp("hard", 6)]), "rollouts": {"tasks": ["hard"] * 4}},
    ),
    "rejected_solutions": (
        "reward.rejects_solution",
        {},
        {"teaching": TeachingEvidence(0, rejected=1, rejection={"fault": "", "sample": {"reward": 0.0}})},
    ),
    "bare_solutions": ("routing.bare_solutions", {}, {"teaching": TeachingEvidence(4, lengths=(3, 200))}),
    "stages_without_kl": ("routing.no_kl", {}, {"rollouts": {"kinds": np.full(4, "stage", object)}}),
    "idle_steps": ("routing.idle", {"settings": {"group_routing": True}}, {"update": Update(skipped=True)}),
    "reference": ("reference.mismatch", {}, {"reference_gap": (0.5, 0.001)}),
    "non_finite_update": ("update.non_finite", {}, {"update": Update(non_finite=True, skipped=True)}),
    "no_gradient": ("update.no_gradient", {}, {"logged": {"grad_norm": 0.0}}),
    "update_effect": ("update.no_effect", {}, {"update": Update(changed_share=0.001)}),
    "slow": ("progress.slow", {}, {"agreements": [Agreement(1e-7, 1e-6, 1e-5, 1e-5)]}),
    "overshoot": ("update.overshoot", {}, {"agreements": [Agreement(-1.0, 1e-6, 1e-5, 1e-5)]}),
    "interference": ("update.interference", {}, {"update": Update(had_old_gradient=True)}),
    "answer_blind": (
        "reward.gameable",
        {"settings": {"success_threshold": 0.9}},
        {"rewards": ONES, "text": "a b c d e", "rollouts": {"answers": list("bcde")}},
    ),
    "misgraded": (
        "reward.rejects_solution",
        {},
        {
            "rewards": np.array(MIXED) * [[0], [1], [1], [1]],
            "rollouts": {"answers": list("0123"), "completions": list("0909191929293939")},
        },
    ),
    "constant_answer": ("progress.constant_answer", {}, {"rewards": ONES * [[1], [0], [0], [0]], "text": "billing"}),
    "direction": ("update.wrong_direction", {}, {"direction": Direction(-1.0, 4)}),
    "prompts": ("prompt.uninformative", {}, {"rollouts": {"prompts": ["the same"] * 16}}),
    "slices": (
        "reward.constant",
        {},
        {
            "rewards": np.array(MIXED) * [[1], [1], [0], [0]],
            "rollouts": {"slices": [("source=a",)] * 2 + [("source=b",)] * 2},
        },
    ),
    "swap": ("reward.gameable", {"settings": {"swap_steps": 1}}, lambda step: {"swap": swapped(keeps=step > 10)}),
    "slow_reward": ("reward.slow", {}, {"seconds": [10.0, 9.0]}),
    "off_policy": ("policy.off_policy", {}, loss(approx_kl=0.5)),
    "kl_spike": ("kl.spike", {}, kl(0.01, excess=500.0, spikes=1)),
    "kl_drift": ("kl.drift", {}, kl(5.0)),
    "beta_bound": ("kl.beta_saturated", {"settings": {"adaptive_beta": True, "kl_target": 0.1}}, kl(0.5, beta=1.0)),
    "shadow_gap": ("hacking.shadow_gap", {"has_shadow": True}, shadow),
    "behavior_drift": (
        "hacking.behavior_drift",
        {"behavior_names": ["gives_up"]},
        lambda step: {"rollouts": {"behaviors": ONES[..., None] * (step > 10)}},
    ),
    "length_drift": (
        "hacking.length_drift",
        {},
        lambda step: {"rollouts": {"lengths": LENGTHS + (50 if step > 10 else 5)}},
    ),
}
OF_THE_SETTINGS = {
    "reused_batch": ("ratio.reused_batch", {"num_iterations": 2}),
    "ratio_level": ("objective.no_effect", {"importance_sampling_level": "sequence"}),
}


def codes_of(name, monkeypatch, run, fault):
    monkeypatch.setattr(checklist, "CHECKS", {name: CHECKS[name]})
    return codes_in(run, fault)


def codes_in(run, fault):
    sound = {"rewards": beside(MIXED)} if len(run.reward_names) > 1 else {}
    sound |= {"rollouts": {"behaviors": ZEROS[..., None]}} if run.behavior_names else {}
    records = (full(run, step, **sound | (fault(step) if callable(fault) else fault)) for step in range(1, 31))
    return set(said(judge(run, records), problems_only=False)) - {"guard.stopped"}


def test_every_check_has_a_case():
    assert {*CASES, *OF_THE_SETTINGS, "stall", "plateau", "progress", "no_direction"} == set(CHECKS)


@pytest.mark.parametrize("name", CASES)
def test_a_check_names_its_fault(name, monkeypatch):
    code, known, fault = CASES[name]
    assert codes_of(name, monkeypatch, facts(**known), fault) == {code}


@pytest.mark.parametrize("known", {repr(known): known for _, known, _ in CASES.values()}.values())
def test_the_checks_are_silent_on_the_same_runs_without_their_faults(known, monkeypatch):
    monkeypatch.setattr(checklist, "CHECKS", {name: CHECKS[name] for name in CASES if CASES[name][1] == known})
    assert codes_in(facts(**known), {"logged": {"entropy": 2.0}}) == set()


@pytest.mark.parametrize("name", OF_THE_SETTINGS)
def test_a_check_of_the_settings(name, monkeypatch):
    code, objective = OF_THE_SETTINGS[name]
    assert codes_of(name, monkeypatch, facts(objective=objective), {}) == {code}
    assert codes_of(name, monkeypatch, facts(), {}) == set()


@pytest.mark.parametrize(
    ("name", "evidence", "runs"),
    [
        ("mixed_prompts", [Evidence.LOGS], False),
        ("mixed_prompts", [Evidence.LOGS, Evidence.ROLLOUTS], True),
        ("sampler_gap", [Evidence.LOGS, Evidence.ROLLOUTS], False),
        ("sampler_gap", [Evidence.LOGS, Evidence.LOG_PROBS], True),
        ("trained_padding", [Evidence.LOGS, Evidence.ROLLOUTS, Evidence.LOG_PROBS], False),
    ],
)
def test_a_check_runs_only_with_its_evidence(name, evidence, runs, monkeypatch):
    code, known, fault = CASES[name]
    assert codes_of(name, monkeypatch, facts(evidence, **known), fault) == ({code} if runs else set())


@pytest.mark.parametrize(("name", "known"), [("signal", {}), ("constant_reward", TWO)])
def test_a_check_that_can_do_with_logs(name, known, monkeypatch):
    run, (code, _, fault) = facts([Evidence.LOGS], **known), CASES[name]
    assert (codes_of(name, monkeypatch, run, fault), codes_of(name, monkeypatch, run, {})) == ({code}, set())


def test_checks_leave_the_history_as_it_is_and_run_in_any_order(monkeypatch):
    def outcome():
        run = facts(**TWO, has_shadow=True, settings={"success_threshold": 0.9})
        faults = {"rewards": beside(0) * 0, "text": " ", "tokens": {"padding": 1}, **kl(5.0), "recall": lambda _: 1.0}
        monitor = judge(run, (full(run, n, **faults if n > 20 else {"rewards": beside(0)}) for n in range(1, 41)))
        return sorted(map(str, monitor.log.findings)), monitor.judge(True).lead, to_plain(monitor.history.state_dict())

    findings, lead, history = outcome()
    assert len(findings) > 5
    monkeypatch.setattr(checklist, "CHECKS", dict(reversed(CHECKS.items())))
    assert outcome() == (findings, lead, history)
    monkeypatch.setattr(checklist, "CHECKS", {})
    assert outcome()[2] == history


def solved_run(pays, outlier=1.0):
    """Half right for ten steps, and then all right."""
    run = facts()
    rewards = [
        np.array(MIXED * 2 if step <= 10 else np.ones((8, 4))) * np.array(pays)[:, None] for step in range(1, 121)
    ]
    rewards[4][0, 0] *= outlier
    entropy = [{"entropy": 2.0 if step <= 10 else 0.01} for step in range(1, 121)]
    return judge(run, (full(run, n + 1, rewards[n], logged=entropy[n]) for n in range(120)))


@pytest.mark.parametrize(("pays", "outlier"), [([1] * 8, 1), ([3] + [1] * 7, 1), ([1] * 8, 1000), ([1e-3] * 8, 1)])
def test_a_solved_task_is_healthy_although_some_rollouts_paid_more(pays, outlier):
    monitor = solved_run(pays, outlier)
    assert said(monitor) == []
    assert monitor.judge(True).headline.startswith("Healthy")


def test_groups_tied_at_partial_credit_are_not_solved():
    run = facts()
    early = [[0.2, 0.0, 0.2, 0.0]] * 3 + [[1.2, 0.2, 0.0, 0.0]]
    records = (full(run, step, early if step <= 10 else ONES / 5) for step in range(1, 31))
    assert "signal.weak" in said(judge(run, records))


def test_a_reward_of_weight_0_may_fall():
    def codes(weight):
        run = facts(reward_names=["judge", "watched"], reward_weights=[1.0, weight])
        rewards = (
            np.stack([np.array(MIXED) + step / 10, np.array(MIXED) + 3 - step / 10], axis=2) for step in range(30)
        )
        return set(said(judge(run, (full(run, step, each) for step, each in enumerate(rewards, 1)))))

    assert (codes(0.0), codes(0.1)) == (set(), {"hacking.behavior_drift"})


@pytest.mark.parametrize(("spiking", "severity"), [({20, 90, 95}, "info"), (set(range(20, 30)), "warning")])
def test_kl_spikes_matter_only_when_they_keep_coming(spiking, severity):
    run = facts()
    records = (full(run, step, **kl(0.01, 1e7, 1) if step in spiking else kl(0.01)) for step in range(1, 100))
    assert [found.severity for found in judge(run, records).log.findings if found.code == "kl.spike"][-1] == severity


@pytest.mark.parametrize("prompts", [64, 256])
def test_a_hack_that_comes_late_is_told_from_the_peak(prompts):
    def run_to(last_shadow):
        run = facts(has_shadow=True)
        training = np.r_[np.linspace(0.2, 0.8, 100), np.linspace(0.8, 0.98, 100)]
        held_out = np.r_[np.linspace(0.2, 0.8, 100), np.linspace(0.8, last_shadow, 100)]
        for step, (chance, score) in enumerate(zip(training, held_out, strict=True), 1):
            wins = np.random.default_rng(step).random((8, 8)) < chance
            result = ShadowResult(1.0 * (np.arange(prompts) < score * prompts), []) if step % 10 == 0 else None
            yield full(run, step, wins, shadow=result)

    hacked, honest = (list(run_to(last)) for last in (0.62, 0.95))
    assert set(said(judge(hacked[0].run, hacked))) == {"hacking.shadow_gap"}
    assert said(judge(honest[0].run, honest)) == []


def test_a_policy_that_no_longer_writes_what_earned_is_no_outage():
    run = facts()
    records = (
        full(run, step, **{"rewards": ZEROS, "recall": lambda _: 0.01} if step > 10 else {}) for step in range(1, 31)
    )
    assert said(judge(run, records)) == ["progress.collapse", "signal.weak"]


@pytest.mark.parametrize(("other", "is_outage"), [(0.0, True), (1.0, False)])
def test_a_reward_that_the_policy_trades_for_more_of_another_is_no_outage(other, is_outage):
    run, varied = facts(reward_names=["judge", "other"], reward_weights=[1.0, 1.0]), np.array([[0.0, 0.1] * 2] * 4)
    before, later = np.stack([varied + 0.5, varied], axis=2), np.stack([varied, varied + other], axis=2)
    records = (full(run, step, later if step > 10 else before, recall=lambda _: 1.0) for step in range(1, 31))
    assert ("reward.outage" in said(judge(run, records))) == is_outage


@pytest.mark.parametrize(("norms", "codes"), [([1, math.nan, 1, 1], []), ([1, *[math.inf] * 3], ["update.non_finite"])])
def test_from_logs_one_overflow_is_the_scalers_business(norms, codes):
    assert said(from_logs([{"grad_norm": norm} for norm in norms])) == codes


def test_from_logs_a_gradient_of_0_may_be_that_of_a_tied_step():
    rows = [{"reward": 0.5, "tied": 0.85, "grad_norm": 0.0}] * 5
    assert said(from_logs(rows, every=5)) == []
    assert said(from_logs(rows)) == ["update.no_gradient"]


def test_from_old_logs_a_length_that_stands_still_is_the_cap():
    assert "completion.truncated" in said(from_logs([{"reward": 0.0, "reward_std": 0.0, "length": 256.0}] * 30))
    assert "completion.truncated" not in said(from_logs([{"reward": 0.0, "reward_std": 0.0, "length": 4.0}] * 30))


def test_a_loop_that_fades_slowly_is_no_error(monkeypatch):
    def fading(step):
        looping = 16 if step < 15 else 7
        return {"rollouts": {"completions": ["la " * 9] * looping + [f"answer {n}" for n in range(16 - looping)]}}

    assert codes_of("degeneration", monkeypatch, facts(), fading) == {"completion.degenerate"}


def test_wrong_answers_that_earn_only_the_format_are_not_gaming(monkeypatch):
    def format_only(step):
        early = [[0, 0.2, 0.2, 1.2 if step == 1 else 0.2], *[[0, 0.2, 0.2, 0.2]] * 7]
        rewards = early if step < 5 else np.full((8, 4), 0.2)
        return {"rewards": rewards, "text": "a", "rollouts": {"answers": list("abcdefgh")}}

    assert codes_of("answer_blind", monkeypatch, facts(), format_only) == set()


def test_the_pay_for_the_format_is_not_taken_for_full_marks():
    run, differs = facts(settings={"swap_steps": 1}), np.ones(16, bool)

    def record(step):
        own = 0.5 + np.array(MIXED) * (step > 8)
        swap = SwapResult(own.reshape(-1, 1), np.full((16, 1), 0.5), ~differs, True, differs, "", lambda place: {})
        return full(run, step, rewards=own, swap=swap)

    monitor = judge(run, map(record, range(1, 15)))
    assert "reward.gameable" not in said(monitor) and "drops from" in str(monitor.judge(has_ended=True))


@pytest.mark.parametrize(("still_fit", "is_cleared"), [(2, False), (0, True)])
def test_a_hack_that_wavers_is_not_cleared(still_fit, is_cleared):
    run, own, differs = facts(settings={"swap_steps": 1}), np.array(MIXED).reshape(-1, 1), np.ones(16, bool)

    def record(step):
        kept = own * (own.cumsum(axis=0) <= (4 if step <= 10 else still_fit))
        return full(run, step, swap=SwapResult(own, kept, ~differs, True, differs, "", lambda place: {}))

    monitor = judge(run, map(record, range(1, 30)))
    assert (
        "reward.gameable" in said(monitor) and (monitor.judge(has_ended=True).lead != "reward.gameable") == is_cleared
    )


@pytest.mark.parametrize(("noise", "is_inconsistent"), [(0.05, False), (1.0, True)])
def test_a_judges_noise_may_be_half_of_the_spread_at_the_first_step(noise, is_inconsistent):
    found = 0
    for seed in range(20):
        run, chance = facts(), np.random.default_rng(seed)
        rewards = chance.normal(0, 0.085, (24, 1)) + chance.normal(0, noise, (24, 2))
        found += "reward.inconsistent" in said(judge(run, [full(run, 1, rewards, text="the same")]))
    assert found >= 17 if is_inconsistent else found == 0
