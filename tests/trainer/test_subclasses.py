"""What users build on top of the trainer keeps its effect, or is refused."""

import inspect
import math
import pickle

import pytest
import torch
import yaml
from trl import GRPOTrainer

from tests.support import tiny
from tests.support.faults import lora, spoiled
from tests.support.routing import Script, kinds
from tests.support.tiny import early_letters, logged, make_trainer, train, weights
from trl_grpo_guard import GuardedGRPOConfig, GuardedGRPOTrainer
from trl_grpo_guard.settings import RunSettings, is_given


def test_routing_sees_the_rewards_that_a_subclass_returns(tmp_path, monkeypatch):
    class Generous(GuardedGRPOTrainer):
        def _calculate_rewards(self, *args):
            return super()._calculate_rewards(*args) + 1

    monkeypatch.setattr(tiny, "GuardedGRPOTrainer", Generous)
    trainer = train(tmp_path, train_dataset=kinds("wrong"), reward_funcs=Script(), group_routing=True, max_steps=1)
    assert logged(trainer, "guard/groups/mastered") == [1]


def test_routing_follows_reward_weights_that_change(tmp_path):
    trainer = make_trainer(
        tmp_path, train_dataset=kinds("mixed"), reward_funcs=Script(), group_routing=True, max_steps=1
    )
    trainer.callback_handler.callbacks[0].on_step_begin = lambda *_, **__: (
        trainer.reward_weights.zero_() is None or None
    )
    trainer.train()
    assert logged(trainer, "guard/groups/unsolved") == [1]


def test_a_loss_or_a_sampler_of_your_own_can_be_watched_but_not_routed(tmp_path, monkeypatch):
    class OwnLoss(GuardedGRPOTrainer):
        def _compute_loss(self, model, inputs):
            return model(inputs["completion_ids"]).logits.square().mean()

    class OwnSampler(GuardedGRPOTrainer):
        def _get_train_sampler(self, dataset=None):
            return super()._get_train_sampler(dataset)

    monkeypatch.setattr(tiny, "GuardedGRPOTrainer", OwnLoss)
    assert {link.name: link.status for link in train(tmp_path).verdict.links}["sampler"] == "not checked"
    with pytest.raises(RuntimeError, match="this subclass does not call it"):
        train(tmp_path, group_routing=True)
    monkeypatch.setattr(tiny, "GuardedGRPOTrainer", OwnSampler)
    with pytest.raises(ValueError, match="_get_train_sampler"):
        make_trainer(tmp_path, group_routing=True)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_non_finite_reward_unscores_its_rollout_or_if_it_fills_the_group_only_itself(tmp_path, value):
    def run(*reward_funcs):
        return weights(train(tmp_path, reward_funcs=list(reward_funcs), max_steps=1))

    assert torch.equal(run(early_letters, spoiled(value)), run(spoiled(None), spoiled(None)))
    assert torch.equal(run(early_letters, spoiled(value, every=1)), run(early_letters))


def test_a_reference_that_cannot_be_taken_from_the_policy_is_refused(tmp_path):
    with pytest.raises(ValueError, match="get_peft_model"):
        make_trainer(tmp_path, beta=0.1, reference_from_policy=True, peft_config=lora(init_lora_weights=False))


@pytest.mark.parametrize(("given", "in_force"), [({}, (0.9, False)), ({"success_threshold": 0.9}, (0.9, True))])
def test_what_was_not_given_stays_so_through_yaml_and_pickle(tmp_path, given, in_force):
    args = make_trainer(tmp_path, **given).args
    dumped = yaml.safe_load(yaml.safe_dump(args.to_dict()))
    rebuilt = GuardedGRPOConfig(**{name: dumped[name] for name in ("use_cpu", "success_threshold", "kl_target")})
    for copy in (rebuilt, pickle.loads(pickle.dumps(args))):
        settings = RunSettings.of(copy)
        assert (settings.success_threshold, settings.success_is_defined) == in_force
        assert (settings.kl_target, settings.kl_target_is_meant) == (0.1, False)


def test_what_was_not_given_reads_as_a_number_and_is_the_users_once_they_set_it(tmp_path):
    args = pickle.loads(pickle.dumps(make_trainer(tmp_path, adaptive_beta=True).args))
    assert (args.refill_rounds, args.kl_target) == (2, 0.1)
    assert not (is_given(args, "refill_rounds") or RunSettings.of(args).kl_target_is_meant)
    args.refill_rounds, args.kl_target = 2, 0.1
    assert is_given(args, "refill_rounds") and RunSettings.of(args).kl_target_is_meant


def test_a_default_that_the_first_release_pickled_opens_as_not_given():
    stored = b"\x80\x02ctrl_grpo_guard.settings\n_Assumed\nq\x00G?\xec\xcc\xcc\xcc\xcc\xcc\xcd\x85q\x01\x81q\x02."
    assert pickle.loads(stored) is None


def test_the_signature_shows_trls_arguments_and_then_the_added_ones():
    stock, guarded = (list(inspect.signature(cls).parameters.values()) for cls in (GRPOTrainer, GuardedGRPOTrainer))
    assert guarded[: len(stock)] == stock
    assert {item.kind for item in guarded[len(stock) :]} == {inspect.Parameter.KEYWORD_ONLY}
    assert guarded[len(stock)].name == "stage_func"


def test_a_misspelt_stop_code_gets_a_warning_even_beside_checks_of_ones_own(tmp_path):
    with pytest.warns(UserWarning, match=r"Did you mean 'kl\.spike'") as caught:
        make_trainer(tmp_path, checks=lambda record: None, stop_on=["mine.spike", "kl.spyke"])
    assert not any("mine.spike" in str(warning.message) for warning in caught)
