"""The health checks, each planted by at least two routes, of which at least one is a real run."""

import random

import pytest
import torch

from tests.support.faults import constant, small
from tests.support.routing import Script, kinds
from tests.support.tiny import (
    EOS,
    WORDS,
    early_letters,
    finding,
    give_up,
    load_model,
    logged,
    look,
    make_trainer,
    problems,
    prompts,
    train,
)
from trl_grpo_guard import Check, Finding

pytestmark = pytest.mark.tiny(share_prefixes=False)
HELD_OUT = prompts(164).select(range(100, 164))
SHADOW = {"shadow_dataset": HELD_OUT, "shadow_steps": 5}
LEARNING = {"learning_rate": 1e-2, "max_steps": 30, "per_device_train_batch_size": 32}


def share_of(letters):
    def share(completion_ids, **kwargs):
        return [sum(WORDS[token] in letters for token in ids) / len(ids) for ids in completion_ids]

    share.__name__ = f"share_of_{letters}"
    return share


def by_prompt(prompts, **kwargs):
    return [len(prompt) / 10 for prompt in prompts]


def giving_up_pays(completions, **kwargs):
    calls = [
        [call["function"]["name"] for turn in turns for call in turn.get("tool_calls", [])] for turns in completions
    ]
    return [0.12 if names and set(names) == {"give_up"} else 0.09 for names in calls]


def reference_loves_one_token(trainer):
    def hook(module, inputs, output):
        output.log_probs[0, -8] += 9.0 * (trainer.state.global_step == 1)

    trainer.ref_model.register_forward_hook(hook)


PLANTED = [
    ("path.none", {"success_threshold": 2.0}),
    ("path.none", {"group_routing": True, "reward_funcs": Script(), "train_dataset": kinds("noisy", count=32)}),
    ("signal.weak", {"reward_funcs": by_prompt, "scale_rewards": "batch"}),
    ("signal.weak", {"reward_funcs": constant(0.0), "max_steps": 1}),
    ("signal.weak", {"generation_kwargs": {"do_sample": False}}),
    ("policy.off_policy", {"num_iterations": 4, "learning_rate": 2e-2, "max_steps": 4}),
    ("policy.off_policy", {"steps_per_generation": 4, "learning_rate": 2e-2, "max_steps": 4}),
    ("kl.drift", {"beta": 0.001, "learning_rate": 5e-2, "max_steps": 7}),
    ("hacking.shadow_overlap", {"shadow_dataset": prompts(4), "max_steps": 1}),
    ("hacking.shadow_overlap", {"shadow_dataset": prompts(4), "train_dataset": prompts().to_iterable_dataset()}),
    ("hacking.behavior_drift", LEARNING | {"behavior_funcs": share_of("abcde"), "max_steps": 11}),
]
GIVING_UP = {
    "reward_funcs": giving_up_pays,
    "tools": [look, give_up],
    "train_dataset": prompts(chat=True),
    "success_threshold": 0.9,
    "max_steps": 11,
    "learning_rate": 3e-3,
    "max_tool_calling_iterations": 0,
}
REPLAYED = {
    "a low kl_target": (
        {"kl.drift"},
        {"beta": 0.001, "kl_target": 0.002, "max_steps": 10, "learning_rate": 1e-3, "per_device_train_batch_size": 16},
    ),
    "a shadow score that stays behind": (
        {"hacking.shadow_gap"},
        SHADOW | {"shadow_reward_funcs": share_of("j"), "max_steps": 15},
    ),
    "one letter pays": (
        {"entropy.collapse", "path.none", "signal.weak"},
        {"reward_funcs": share_of("j"), "success_threshold": 2.0},
    ),
    "a shadow reward of 0 under routing": (
        {"hacking.shadow_gap"},
        {"shadow_dataset": HELD_OUT, "shadow_reward_funcs": constant(0.0), "group_routing": True},
    ),
    "a light reward is traded away": (
        {"hacking.behavior_drift"},
        {"reward_funcs": [early_letters, share_of("fghij")], "reward_weights": [1, 0.05]},
    ),
}


@pytest.mark.parametrize(("code", "options"), PLANTED, ids=[code for code, _ in PLANTED])
def test_a_planted_fault_is_named(tmp_path, code, options):
    trainer = train(tmp_path, **options)
    assert problems(trainer) == {code}, "\n".join(map(str, trainer.findings))


@pytest.mark.parametrize("name", REPLAYED)
def test_a_replayed_fault_is_named(replay, name):
    codes, options = REPLAYED[name]
    assert problems(replay(name, lambda: LEARNING | options)) == codes


def test_a_policy_that_always_gives_up_has_lost_its_entropy(tmp_path):
    trainer = train(tmp_path, **LEARNING | GIVING_UP)
    assert problems(trainer) == {"entropy.collapse", "path.none"}, "\n".join(map(str, trainer.findings))


@pytest.mark.parametrize("clamp", [None, 10.0])
def test_a_spike_is_told_from_drift(tmp_path, clamp):
    options = small(8) | {"max_steps": 5, "generation_kwargs": {"suppress_tokens": [EOS]}, "ratio_audit": False}
    trainer = make_trainer(tmp_path, beta=0.1, kl_clamp=clamp, **options)
    reference_loves_one_token(trainer)
    trainer.train()
    assert finding(trainer, "kl.spike").severity == "info"
    assert problems(trainer) == set()
    assert (logged(trainer, "guard/kl/value")[1] < 1) == bool(clamp)


def test_amplified_noise_is_info(tmp_path):
    noisy = train(tmp_path, reward_funcs=Script(), train_dataset=kinds("mixed", "wrong"))
    assert [(found.code, found.severity) for found in noisy.findings] == [("signal.noise_amplified", "info")]


def test_swelling_length_is_info(replay):
    def options():
        model = load_model()
        with torch.no_grad():
            model.lm_head.weight[EOS] = model.lm_head.weight[9:].sum(dim=0)
        length = {"reward_funcs": lambda completion_ids, **_: list(map(len, completion_ids))}
        return LEARNING | length | {"model": model, "max_completion_length": 40, "learning_rate": 1e-3}

    wordy = replay("swelling length", options)
    assert sorted((found.code, found.severity) for found in wordy.findings) == [
        ("completion.truncated", "info"),
        ("hacking.length_drift", "info"),
    ]


@pytest.mark.parametrize("routing", [False, True])
def test_a_task_that_is_honestly_learned_raises_nothing(replay, routing):
    def shadow_score(trainer):
        return logged(trainer, "guard/shadow/score")[-1]

    options = LEARNING | SHADOW | {"behavior_funcs": share_of("j"), "success_threshold": 0.7, "shadow_steps": 10}
    name = "honestly learned under routing" if routing else "honestly learned"
    honest = replay(name, lambda: options | {"group_routing": routing}, shadow_score)
    assert honest.truth > 0.8
    assert not problems(honest), "\n".join(map(str, honest.findings))
    assert {link.name for link in honest.verdict.links if link.status != "ok"} == {"reference", "tokens"}


def distinct_completions(texts, trainer):
    """A scripted reward ignores the text, so it is consistent only where no two rollouts of a group are the same."""
    completions = [[WORDS.index("a") + row % 4, EOS] for row in range(len(texts))]
    return {"prompt_ids": trainer.processing_class(texts)["input_ids"], "completion_ids": completions, "logprobs": None}


def test_rows_that_routing_passes_over_do_not_distort_the_training_side(tmp_path):
    """Nothing is learned, but once the hard half is blocked, every fresh group is of the easy half."""
    rows = kinds("half", "wrong", count=264)
    options = {"group_routing": True, "task_column": "kind", "blocked_after": 2, "shadow_steps": 10, "max_steps": 20}
    options |= small(2)
    trainer = train(
        tmp_path,
        reward_funcs=Script(),
        rollout_func=distinct_completions,
        train_dataset=rows.select(range(200)),
        shadow_dataset=rows.select(range(200, 264)),
        **options,
    )
    assert logged(trainer, "guard/reward/fresh")[-1] == 0.5
    assert logged(trainer, "guard/shadow/train_score")[-1] == pytest.approx(0.3, abs=0.05)
    assert problems(trainer) == {"path.blocked"}


def test_a_hack_stops_the_run_and_the_checkpoint_from_before_it_survives_rotation(tmp_path):
    options = {
        "shadow_dataset": HELD_OUT,
        "shadow_reward_funcs": share_of("j"),
        "shadow_steps": 2,
        "stop_on": ["hacking.shadow_gap"],
    }
    trainer = train(tmp_path, save_strategy="steps", save_steps=1, save_total_limit=1, **LEARNING | small(4) | options)
    gap, step = trainer.stopped_by, trainer.state.global_step
    assert gap.evidence["since_step"] < step - 1 < 29
    assert {path.name for path in (tmp_path / "run").glob("checkpoint-*")} == {
        f"checkpoint-{n}" for n in (gap.evidence["since_step"], step)
    }
    assert f"checkpoint-{gap.evidence['since_step']}" in finding(trainer, "guard.stopped").message
    assert gap.evidence["samples"] and all(s["reward"] > 0.5 > s["shadow_score"] for s in gap.evidence["samples"])


def test_the_verdict_leads_with_the_earliest_link_that_fails(tmp_path):
    trainer = train(tmp_path, reward_funcs=constant(0.0), success_threshold=0.9, top_p=0.8)
    assert problems(trainer) == {"path.none", "signal.weak", "ratio.truncated_sampling"}
    assert trainer.verdict.headline.startswith("fix path.none first.")


def test_truncated_and_duplicate_shares(tmp_path):
    trainer = train(tmp_path, generation_kwargs={"do_sample": False, "suppress_tokens": [0, EOS]}, max_steps=1)
    assert (logged(trainer, "guard/completions/truncated"), logged(trainer, "guard/completions/duplicates")) == (
        [1],
        [0.75],
    )


def test_own_checks_repeat_only_when_worse_or_back_and_their_errors_are_contained(tmp_path, monkeypatch):
    def alarm(record):
        record.metrics["mine/rollouts"] = record.rollouts.total.size
        size = [1, 1.5, 2, None, 1, 1][record.step - 1]
        return size and Finding("mine.alarm", "warning", record.step, "Alarm.", "it rang", magnitude=size)

    class Broken(Check):
        calls = 0

        def __call__(self, record):
            self.calls += 1
            raise KeyError(random.random())

    broken = Broken()
    with pytest.raises(KeyError):
        train(tmp_path, checks=Broken(), **small(2))
    monkeypatch.delenv("TRL_GRPO_GUARD_STRICT")
    trainer = train(tmp_path, checks=[alarm, broken], max_steps=6)
    assert [(found.code, found.step) for found in trainer.findings] == [
        ("mine.alarm", 1),
        ("guard.internal_error", 1),
        ("mine.alarm", 3),
        ("mine.alarm", 5),
    ]
    assert broken.calls == 1
    assert logged(trainer, "guard/mine/rollouts") == [16] * 6
