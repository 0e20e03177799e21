"""Watching changes nothing: weights and random streams equal stock TRL's, bit for bit."""

import json
import random

import numpy as np
import pytest
import torch
from peft import LoraConfig
from transformers import TrainerCallback

from tests.support.samplers import Rollout, vllm_trainer
from tests.support.tiny import (
    CHECKPOINTING,
    early_letters,
    give_up,
    logged,
    look,
    make_trainer,
    model_folder,
    problems,
    prompts,
    train,
    weights,
)

pytestmark = pytest.mark.tiny(max_completion_length=3, num_hidden_layers=1)


def noisy_reward(completion_ids, **kwargs):
    return [score + 0.1 * random.random() + 0.1 * np.random.rand() for score in early_letters(completion_ids)]


async def async_reward(completion_ids, **kwargs):
    return early_letters(completion_ids)


def lora():
    return LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


SHORT = {"max_steps": 2}
CASES = {
    "defaults": lambda: {CHECKPOINTING: True, "model": model_folder(), "max_steps": 3},
    "accumulation over a stream": lambda: {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 4,
        "train_dataset": prompts().to_iterable_dataset(),
    },
    "two generations a step": lambda: {"gradient_accumulation_steps": 2, "steps_per_generation": 1},
    "reuse": lambda: {"num_iterations": 2, "beta": 0.1, "max_steps": 3},
    "gspo": lambda: {
        "steps_per_generation": 2,
        "importance_sampling_level": "sequence",
        "loss_type": "grpo",
        "max_steps": 3,
    },
    "lora": lambda: {"peft_config": lora(), "beta": 0.1, "learning_rate": 1e-2},
    "absolute positions, no padding": lambda: {
        "model": model_folder("gpt2", num_hidden_layers=1),
        "train_dataset": prompts(9).select([0, 3, 6] * 3),
    },
    "tools": lambda: {"tools": [look, give_up], "train_dataset": prompts(chat=True), "max_completion_length": 24},
    "kl and evaluation": lambda: {"eval_dataset": prompts(4), "eval_strategy": "steps", "eval_steps": 1, "beta": 0.1},
    "off-policy mask": lambda: {"off_policy_mask_threshold": 0.05, "top_p": 0.7},
    "random rewards": lambda: {"reward_funcs": [noisy_reward, async_reward], "generation_kwargs": {"temperature": 0.5}},
    "rollout_func": lambda: {"rollout_func": Rollout(tool_turn=True, temperature=0.6)},
    "bf16": lambda: {"bf16": True, "beta": 0.1},
}


def outcome(trainer):
    trainer.train()
    return weights(trainer), torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()


def assert_same(stock, guarded):
    assert torch.equal(stock[0], guarded[0])
    assert torch.equal(stock[1], guarded[1])
    assert stock[2:] == guarded[2:]


@pytest.mark.parametrize("case", CASES)
def test_weights_and_random_streams_equal_stock(tmp_path, case):
    stock = make_trainer(tmp_path, stock=True, **SHORT | CASES[case]())
    start = weights(stock)
    expected = outcome(stock)
    guarded = make_trainer(tmp_path, plain_config=True, **SHORT | CASES[case]())
    assert_same(expected, outcome(guarded))
    assert not torch.equal(start, expected[0])
    assert logged(guarded, "guard/ratio/sampler_gap")
    for key in ("loss", "reward", "kl", "num_tokens", "tools/call_frequency"):
        assert logged(guarded, key) == logged(stock, key)
    if case == "tools":
        assert min(logged(guarded, "tools/call_frequency")) > 0
        assert max(logged(guarded, "guard/ratio/sampler_gap")) < 1e-5


def test_the_same_under_vllm(tmp_path, monkeypatch):
    expected = outcome(vllm_trainer(tmp_path, monkeypatch, noise=0.1, stock=True))
    guarded = vllm_trainer(tmp_path, monkeypatch, noise=0.1, plain_config=True)
    assert_same(expected, outcome(guarded))
    assert "ratio.unexplained" in problems(guarded)


def test_shadow_behaviours_checks_and_diagnose_leave_no_trace(tmp_path):
    stock = make_trainer(tmp_path, stock=True, reward_funcs=noisy_reward, beta=0.1)
    expected = outcome(stock)

    def restless_check(record):
        torch.rand(3), random.random()

    guarded = make_trainer(
        tmp_path,
        reward_funcs=noisy_reward,
        beta=0.1,
        shadow_dataset=prompts(60).select(range(40, 60)),
        shadow_reward_funcs=noisy_reward,
        shadow_steps=1,
        behavior_funcs=[noisy_reward, async_reward],
        checks=restless_check,
    )
    guarded.diagnose()
    assert_same(expected, outcome(guarded))
    assert len(logged(guarded, "guard/shadow/score")) == 3
    assert logged(guarded, "num_tokens") == logged(stock, "num_tokens")
    assert logged(guarded, "guard/behavior/async_reward") == pytest.approx(logged(guarded, "reward"), abs=0.2)


def test_a_healthy_step_makes_no_extra_forward_pass_or_reward_call(tmp_path):
    def counts(**options):
        calls = []

        def reward(completion_ids, **kwargs):
            calls.append("reward")
            return early_letters(completion_ids)

        trainer = make_trainer(tmp_path, reward_funcs=reward, beta=0.1, **options)
        for model in (trainer.model, trainer.ref_model):
            model.model.register_forward_hook(lambda *_: calls.append("forward"))
        trainer.train()
        return calls

    stock, guarded = counts(stock=True), counts()
    assert guarded.count("reward") == stock.count("reward")
    assert len(guarded) == len(stock) + 15  # the trials of shared prefixes
    assert counts(max_steps=1) + stock[len(counts(stock=True, max_steps=1)) :] == guarded
    assert counts(share_prefixes=False) == stock


def test_findings_reach_console_file_and_callback(tmp_path, capsys):
    class Listener(TrainerCallback):
        def on_finding(self, args, state, control, finding, **kwargs):
            heard.append(finding)

    heard = []
    trainer = train(tmp_path, generation_kwargs={"temperature": 0.5}, callbacks=[Listener()], max_completion_length=8)
    lines = [json.loads(line) for line in (tmp_path / "run/guard/findings.jsonl").read_text().splitlines()]
    assert heard == trainer.findings
    assert [(line["format_version"], line["code"], line["step"]) for line in lines] == [(1, "ratio.temperature", 1)]
    console = capsys.readouterr().err
    assert (
        "[warning] ratio.temperature at step 1\nRollouts were sampled at temperature 0.5 but are scored at 1."
        in console
    )
    assert "Fix: set temperature=0.5 and remove it from generation_kwargs." in console
    assert console.count("Guard verdict") == 1 and "Guard verdict at step 3: fix ratio.temperature first." in console


def test_the_verdict_says_what_was_not_checked(tmp_path):
    verdict = train(tmp_path, ratio_audit=False, max_steps=1, max_completion_length=8).verdict
    assert {link.name: link.status for link in verdict.links} == {
        "path": "not checked",
        "signal": "ok",
        "tokens": "not checked",  # Most are cut off.
        "sampler": "not checked",
        "reference": "not checked",
        "updates": "ok",
        "hacking": "not checked",
        "progress": "not checked",
    }
    assert len(verdict.notes) == 1 and "A step's time" in verdict.notes[0]


@pytest.mark.parametrize(
    "options", [{"generation_kwargs": {"do_sample": False}}, {"generation_kwargs": {"num_beams": 2}}]
)
def test_samplers_with_no_distribution_are_not_checked(tmp_path, options):
    trainer = train(tmp_path, max_steps=1, **options)
    assert {link.name: link.status for link in trainer.verdict.links}["sampler"] == "not checked"
    assert not logged(trainer, "guard/ratio/sampler_gap")
