"""What users build on top of the trainer keeps its effect, or is refused."""

import inspect
import math
import pickle
from dataclasses import replace

import pytest
import torch
import yaml
from trl import GRPOTrainer

from tests.support import tiny
from tests.support.faults import lora, spoiled
from tests.support.routing import Script, kinds
from tests.support.tiny import early_letters, logged, make_trainer, model_folder, problems, train, weights
from trl_grpo_guard import GuardedGRPOConfig, GuardedGRPOTrainer
from trl_grpo_guard.settings import RunSettings

pytestmark = pytest.mark.tiny(max_completion_length=3, num_hidden_layers=1)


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
    with pytest.raises(ValueError, match="group_routing cannot work here, as OwnLoss has a loss of its own"):
        make_trainer(tmp_path, group_routing=True)
    monkeypatch.setattr(tiny, "GuardedGRPOTrainer", OwnSampler)
    with pytest.raises(ValueError, match="_get_train_sampler"):
        make_trainer(tmp_path, group_routing=True)


def test_a_trainer_that_generates_in_its_own_way_is_watched_by_its_logs(tmp_path, monkeypatch):
    class OwnRollouts(GuardedGRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            ids = torch.tensor([[9, 10 + row % 4] for row in range(len(inputs))])
            batch = {"prompt_ids": ids[:, :1], "completion_ids": ids, "advantages": ids[:, 1] - 11.5}
            batch |= {f"{part}_mask": torch.ones_like(batch[f"{part}_ids"]) for part in ("prompt", "completion")}
            return batch | {"num_items_in_batch": torch.tensor(ids.numel())}

    monkeypatch.setattr(tiny, "GuardedGRPOTrainer", OwnRollouts)
    trainer = train(tmp_path, max_steps=2)
    assert [(found.code, found.subject) for found in trainer.findings] == [("guard.reduced", "rollouts")]
    assert trainer.verdict.step == 2 and min(logged(trainer, "grad_norm")) > 0
    with pytest.raises(ValueError, match="group_routing cannot work here, as OwnRollouts generates without"):
        train(tmp_path, group_routing=True)
    with pytest.raises(ValueError, match="adaptive_learning_rate cannot work here, as OwnRollouts generates without"):
        train(tmp_path, adaptive_learning_rate=True)


def test_a_non_finite_reward_unscores_its_rollout_or_if_it_fills_the_group_only_itself(tmp_path):
    def run(*reward_funcs):
        return weights(train(tmp_path, reward_funcs=list(reward_funcs), max_steps=1, share_prefixes=False))

    with_rollouts_unscored, without_that_reward = run(spoiled(None), spoiled(None)), run(early_letters)
    for value in (math.nan, math.inf, -math.inf):
        assert torch.equal(run(early_letters, spoiled(value)), with_rollouts_unscored), value
        assert torch.equal(run(early_letters, spoiled(value, every=1)), without_that_reward), value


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


def test_what_was_not_given_stays_so_through_replace(tmp_path):
    def in_force(args):
        rows = kinds("wrong")
        trainer = GuardedGRPOTrainer(model_folder(), Script(), args, rows, stage_func=lambda row: [{"kind": "half"}])
        return trainer.beta, trainer._settings.refill_rounds, trainer._settings.kl_target_is_meant

    args = make_trainer(tmp_path, group_routing=True).args
    copy = replace(args, learning_rate=1e-4, generation_batch_size=None)
    assert in_force(args) == in_force(copy) == in_force(pickle.loads(pickle.dumps(copy))) == (0.05, 0, False)
    given = replace(args, beta=0.0, refill_rounds=2, kl_target=0.1, generation_batch_size=None)
    assert in_force(given) == (0.0, 2, True)


@pytest.mark.parametrize(("temperature", "found"), [(1.0, set()), (0.5, {"ratio"})], ids=["right", "wrong"])
def test_a_scorer_of_your_own_that_calls_no_super(tmp_path, monkeypatch, temperature, found):
    class OwnScorer:
        def _get_per_token_logps_and_entropies(self, model, input_ids, attention_mask, logits_to_keep, *_, **__):
            logits = model(input_ids=input_ids, attention_mask=attention_mask).logits[:, -logits_to_keep - 1 : -1]
            logps = (logits / temperature).log_softmax(dim=2)
            entropies = -(logps.exp() * logps).sum(dim=2).detach()
            return logps.gather(2, input_ids[:, -logits_to_keep:, None])[..., 0], entropies, None

    monkeypatch.setattr(tiny, "GuardedGRPOTrainer", type("Guarded", (OwnScorer, GuardedGRPOTrainer), {}))
    monkeypatch.setattr(tiny, "GRPOTrainer", type("Stock", (OwnScorer, GRPOTrainer), {}))
    trainer = train(tmp_path, beta=0.1)
    assert torch.equal(weights(trainer), weights(train(tmp_path, stock=True, beta=0.1)))
    assert len(logged(trainer, "guard/ratio/sampler_gap")) == 3
    assert {code.partition(".")[0] for code in problems(trainer)} == found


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
