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
from trl_grpo_guard import GuardedGRPOTrainer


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


def test_the_config_can_be_dumped_and_pickled(tmp_path):
    args = make_trainer(tmp_path).args
    assert yaml.safe_load(yaml.safe_dump(args.to_dict()))["success_threshold"] == 0.9
    assert not pickle.loads(pickle.dumps(args)).success_is_defined


def test_the_signature_shows_trls_arguments_and_then_the_added_ones():
    stock, guarded = (list(inspect.signature(cls).parameters.values()) for cls in (GRPOTrainer, GuardedGRPOTrainer))
    assert guarded[: len(stock)] == stock
    assert {item.kind for item in guarded[len(stock) :]} == {inspect.Parameter.KEYWORD_ONLY}
    assert guarded[len(stock)].name == "stage_func"


def test_a_misspelt_stop_code_gets_a_warning_even_beside_checks_of_ones_own(tmp_path):
    with pytest.warns(UserWarning, match=r"Did you mean 'kl\.spike'") as caught:
        make_trainer(tmp_path, checks=lambda record: None, stop_on=["mine.spike", "kl.spyke"])
    assert not any("mine.spike" in str(warning.message) for warning in caught)
