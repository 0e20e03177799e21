import pytest
import torch

from tests.support.faults import constant, edited, lora, noise
from tests.support.routing import Script, kinds
from tests.support.samplers import Rollout, vllm_trainer
from tests.support.tiny import finding, logged, make_trainer, model_folder, problems, prompts, train, weights
from trl_grpo_guard import steps_by_turn

pytestmark = pytest.mark.tiny(share_prefixes=False, num_hidden_layers=1, max_completion_length=3)


@pytest.mark.parametrize(("kl_mode", "adapter"), [("loss", True), ("reward", False)])
def test_beta_follows_the_kl_of_each_step(tmp_path, kl_mode, adapter):
    options = {"eval_dataset": prompts(2), "eval_strategy": "steps", "eval_steps": 2, "learning_rate": 3e-3}
    options |= {
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 2,
        "peft_config": lora() if adapter else None,
    }
    trainer = train(tmp_path, adaptive_beta=True, kl_target=1e-5, beta_max=0.1, kl_mode=kl_mode, max_steps=8, **options)
    assert logged(trainer, "guard/kl/beta") == pytest.approx([0.05, 0.05 / 1.5, 0.05, 0.075, 0.1, 0.1, 0.1, 0.1])
    assert finding(trainer, "kl.beta_saturated").step == 7


def test_kl_in_the_reward_holds_the_policy_near_the_reference(tmp_path):
    def late_kl(**options):
        trainer = train(tmp_path, kl_mode="reward", kl_target=0.05, model=model_folder(), **options)
        return sum(logged(trainer, "guard/kl/value")[-15:]) / 15

    held, free = late_kl(adaptive_beta=True, max_steps=50), late_kl(beta=1e-9, max_steps=25)
    assert held < 0.15 and free > 0.3, (held, free)


def test_with_no_target_given_beta_leaves_room_for_learning(tmp_path, capsys):
    options = {"adaptive_beta": True, "max_steps": 50, "max_completion_length": 8}
    alone = train(tmp_path, **options)
    assert "kl_target was not given" in "".join(capsys.readouterr())
    held = train(tmp_path, kl_target=0.1, **options)
    assert "kl_target was not given" not in "".join(capsys.readouterr())
    assert problems(alone) == set()
    assert logged(alone, "guard/kl/value")[-1] > 2 * logged(held, "guard/kl/value")[-1]
    assert sum(logged(alone, "reward")[-10:]) > sum(logged(held, "reward")[-10:])


@pytest.mark.parametrize(("accumulation", "per_generation", "iterations"), [(1, 1, 2), (4, 2, 3)])
def test_gspo_says_at_the_start_what_makes_it_differ_from_grpo(tmp_path, accumulation, per_generation, iterations):
    options = {"gradient_accumulation_steps": accumulation, "steps_per_generation": per_generation}
    options |= {"importance_sampling_level": "sequence", "max_steps": 3}
    with pytest.warns(UserWarning, match=f"changes nothing.*num_iterations={iterations} or more.*epsilon=3e-4"):
        make_trainer(tmp_path, **options)
    advised = train(tmp_path, num_iterations=iterations, loss_type="grpo", epsilon=3e-4, epsilon_high=4e-4, **options)
    assert max(logged(advised, "clip_ratio/region_mean")) > 0
    assert not [found.code for found in advised.findings if found.code.startswith("objective.")]


def test_the_kl_of_a_step_is_weighted_by_tokens_whatever_the_accumulation(tmp_path):
    options = {"beta": 0.1, "max_steps": 2, "max_completion_length": 8}  # so that the lengths differ
    whole = train(tmp_path, **options)
    split = train(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=8, **options)
    assert logged(split, "guard/kl/value")[1] == pytest.approx(logged(whole, "kl")[1], rel=1e-3)
    assert logged(split, "kl")[1] != pytest.approx(logged(whole, "kl")[1], rel=1e-3)


def test_kl_in_the_reward_is_hidden_from_logs_and_routing(tmp_path):
    options = {
        "kl_mode": "reward",
        "beta": 50.0,
        "group_routing": True,
        "prompt_selection": "uniform",
        "refill_rounds": 0,
    }
    trainer = train(tmp_path, train_dataset=kinds("half", "right"), reward_funcs=Script(), **options)
    assert logged(trainer, "guard/kl/value")[-1] > 0
    assert logged(trainer, "reward") == pytest.approx([0.73] * 3)
    assert logged(trainer, "guard/groups/mastered") == [0.5] * 3


@pytest.mark.parametrize("routing", [False, True])
def test_a_group_whose_outcomes_tie_but_whose_steps_differ_is_trained_on(tmp_path, routing):
    def changed(step_reward_funcs):
        options = {"reward_funcs": constant(0.0), "group_routing": routing, "rollout_func": Rollout(tool_turn=True)}
        trainer = make_trainer(tmp_path, step_reward_funcs=step_reward_funcs, max_steps=1, **options)
        before = weights(trainer)
        trainer.train()
        return not torch.equal(before, weights(trainer))

    assert changed(steps_by_turn(lambda step, earlier, **row: float(len(step))))
    assert not changed(steps_by_turn(lambda step, earlier, **row: None))


def test_masked_tokens_and_padding_do_not_change_the_update(tmp_path):
    def update(filler, **options):
        rollout = edited("logprobs", lambda row: [logp or filler for logp in row], tool_turn=True)
        options |= {"importance_sampling_level": "turn", "sampler_correction": "sequence_truncate", "optim": "sgd"}
        return weights(train(tmp_path, rollout_func=rollout, num_iterations=2, beta=0.1, learning_rate=0.05, **options))

    torch.testing.assert_close(update(-50.0, pad_to_multiple_of=32), update(0.0), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "codes"),
    [
        ({"importance_sampling_level": "turn"}, ["objective.no_effect"]),
        (
            {"importance_sampling_level": "sequence", "num_iterations": 2},
            ["ratio.reused_batch", "objective.clip_range"],
        ),
        ({"epsilon": 3e-4, "num_iterations": 2}, ["ratio.reused_batch", "objective.clip_range"]),
    ],
)
def test_a_level_that_cannot_help_is_mentioned_once(tmp_path, options, codes):
    trainer = train(tmp_path, max_steps=4, learning_rate=1e-4, max_completion_length=8, **options)
    assert [found.code for found in trainer.findings] == codes


def test_sequence_weights_that_starve_long_completions_are_reported(tmp_path, monkeypatch):
    options = {"max_completion_length": 40, "max_steps": 1, "per_device_train_batch_size": 64}
    under_vllm = vllm_trainer(tmp_path, monkeypatch, sampling={"temperature": 0.5}, **options)
    under_vllm.train()
    assert "vllm_importance_sampling_mode='token_truncate'" in finding(under_vllm, "correction.starved").fix
    assert sum(logged(under_vllm, "guard/correction/kept_long")) < sum(
        logged(under_vllm, "guard/correction/kept_short")
    )
    assert "correction.starved" in problems(train(tmp_path, top_k=5, sampler_correction="sequence_mask", **options))
    assert problems(train(tmp_path, top_k=5, sampler_correction="token_mask", **options)) == {
        "ratio.truncated_sampling"
    }
    slight = train(tmp_path, rollout_func=Rollout(noise(0.01)), sampler_correction="sequence_mask", **options)
    assert not problems(slight)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kl_mode": "reward"}, "needs a reference model"),
        ({"kl_clamp": 5.0}, "needs a reference model"),
        ({"kl_mode": "rewards", "beta": 0.1}, "Did you mean 'reward'"),
        ({"importance_sampling_level": "turns"}, "Did you mean 'turn'"),
        ({"importance_sampling_level": "turn", "loss_type": "vespo", "plain_config": True}, "its own sequence weight"),
        ({"sampler_correction": "token_mask", "use_vllm": True}, "on top of TRL's own correction"),
        ({"sampler_correction": "token_mask", "use_transformers_continuous_batching": True}, "returns none"),
        ({"sampler_correction": "token_mask", "loss_type": "vespo"}, "cannot work with loss_type='vespo'"),
        ({"step_reward_funcs": print, "importance_sampling_level": "sequence"}, "Use 'sequence_token'"),
        ({"beta_min": 2.0}, "must not be above beta_max"),
        ({"replay_fraction": 1.5}, "between 0 and 1"),
        ({"refill_rounds": 1.5}, "whole number"),
        ({"stop_on": "ratio.temprature"}, "Did you mean 'ratio.temperature'"),
        ({"shadow_reward_funcs": print}, "needs a shadow_dataset"),
        ({"behavior_funcs": "hand_off"}, "takes a function"),
    ],
)
def test_what_cannot_work_is_refused_before_any_model_loads(tmp_path, options, reason):
    with pytest.raises(ValueError, match=reason):
        make_trainer(tmp_path, model="no/such-model", **options)
