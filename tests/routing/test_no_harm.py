"""Ways in which a routed run could end worse than a plain one."""

import pytest
import torch
from transformers import TrainerCallback

from tests.support import tiny
from tests.support.routing import Script, kinds, routed
from tests.support.tiny import early_letters, logged, make_trainer, problems, prompts, train, weights
from trl_grpo_guard import GuardedGRPOTrainer

pytestmark = pytest.mark.tiny(share_prefixes=False, max_completion_length=3, num_hidden_layers=1)


def test_a_dense_reward_that_rises_is_trained_on_as_stock_would(tmp_path):
    def half_marks(completion_ids, **kwargs):
        return [score / 2 for score in early_letters(completion_ids)]

    options = {"reward_funcs": half_marks, "train_dataset": prompts(topic=["letters"] * 32), "max_steps": 20}
    options |= {"learning_rate": 2e-3, "max_completion_length": 4}
    guarded = train(tmp_path, group_routing=True, task_column="topic", **options)
    stock = train(tmp_path, stock=True, **options)
    assert not any(logged(guarded, "guard/groups/blocked") + logged(guarded, "guard/update/skipped"))
    start, end = sum(logged(stock, "reward")[:5]), sum(logged(stock, "reward")[-5:])
    assert sum(logged(guarded, "reward")[-5:]) - start > 0.8 * (end - start) > 0.2


def test_an_underfilled_batch_is_not_sorted_by_length_across_optimizer_steps(tmp_path):
    seen = []

    def longer_is_better(completion_ids, kind, **kwargs):
        return [len(ids) / 24 * (name == "mixed") for ids, name in zip(completion_ids, kind, strict=True)]

    options = {"per_device_train_batch_size": 16, "steps_per_generation": 4, "max_completion_length": 24}
    options |= {"train_dataset": kinds("mixed", "wrong", "wrong", "wrong", count=64), "prompt_selection": "uniform"}
    options |= {"reward_funcs": longer_is_better, "refill_rounds": 0, "shuffle_dataset": False, "max_steps": 12}
    trainer = make_trainer(tmp_path, group_routing=True, learning_rate=0.0, **options)
    loss = trainer.compute_loss
    trainer.compute_loss = lambda model, inputs, **rest: (
        seen.append(inputs["completion_mask"].sum(1)) or loss(model, inputs)
    )
    trainer.train()
    assert max(map(len, seen)) <= 4 and trainer.args.per_device_train_batch_size == 16
    lengths = [torch.cat(seen[start : start + 4]) for start in range(0, 12, 4)]
    assert not any(torch.equal(each, each.sort().values) for each in lengths)


@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
def test_a_lone_group_weighs_no_more_than_it_would_in_half_a_batch(tmp_path, loss_type):
    def same_rollouts(texts, trainer):
        completions = [[9 + row % 4, 10, tiny.EOS] for row in range(len(texts))]
        return {"prompt_ids": [[9]] * len(texts), "completion_ids": completions, "logprobs": None}

    def gradient(live):
        rows = kinds(*["mixed"] * live, *["wrong"] * (8 - live), count=8)
        options = {"per_device_train_batch_size": 32, "rollout_func": same_rollouts, "loss_type": loss_type}
        options["max_completion_length"] = 3
        return logged(routed(tmp_path, rows, max_steps=1, refill_rounds=0, **options)[0], "grad_norm")[0]

    full = gradient(8)
    assert [gradient(4) / full, gradient(1) / full] == pytest.approx([1, 0.25], rel=1e-3)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_an_empty_step_leaves_the_adaptive_entropy_bonus_alone(tmp_path, accumulation):
    options = {"use_adaptive_entropy": True, "entropy_coef": 0.05, "entropy_target": 0.1, "entropy_coef_delta": 0.01}
    options |= {"gradient_accumulation_steps": accumulation, "per_device_train_batch_size": 16 // accumulation}
    rows = kinds(*["mixed"] * 4, *["wrong"] * 8, *["mixed"] * 4, count=16)
    trainer, _ = routed(tmp_path, rows, max_steps=4, refill_rounds=0, **options)
    assert logged(trainer, "guard/update/skipped") == [0, 1, 1, 0]
    assert logged(trainer, "entropy_coef") == pytest.approx([0.04, 0.04, 0.04, 0.03])


@pytest.mark.parametrize(("streaming", "task_column"), [(True, None), (True, "kind"), (False, "kind"), (False, None)])
def test_a_step_reads_few_rows_when_most_are_mastered(tmp_path, streaming, task_column):
    reads = []

    class Steps(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            reads.append(0)

    def read(row):
        reads[-1:] = [reads[-1] + 1] if reads else []
        return row

    rows = kinds(*["right"] * 19, "noisy", count=4000 if task_column else 20)
    source = rows.to_iterable_dataset().map(read) if streaming else rows.with_transform(read)
    options = {"group_routing": True, "task_column": task_column, "shuffle_dataset": False, "max_steps": 7}
    options["max_completion_length"] = 1
    trainer = train(tmp_path, train_dataset=source, reward_funcs=Script(), callbacks=[Steps()], **options)
    assert trainer.ledger.counts()["mastered"]
    assert 0 < max(reads[4:]) <= 16


def test_a_subclasss_collator_gets_the_routed_rows_and_a_change_to_the_loaders_is_reported(tmp_path, monkeypatch):
    class Collating(GuardedGRPOTrainer):
        def __init__(self, **options):
            super().__init__(**options)
            self.data_collator = lambda rows: [row | {"level": row["id"] + 10} for row in rows]

    class Prefixing(GuardedGRPOTrainer):
        def _prepare_inputs(self, rows):
            return super()._prepare_inputs([row | {"prompt": f"a {row['prompt']}"} for row in rows])

    monkeypatch.setattr(tiny, "GuardedGRPOTrainer", Collating)
    _, script = routed(tmp_path, kinds("mixed"), max_steps=1)
    assert [row["level"] for row in script.batches[0]] == [10, 11, 12, 13]
    monkeypatch.setattr(tiny, "GuardedGRPOTrainer", Prefixing)
    with pytest.warns(UserWarning, match="what Prefixing does to the loader's rows has no effect"):
        routed(tmp_path, kinds("mixed"), max_steps=1)


@pytest.mark.parametrize("method", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_prompt_tuning_shows_no_gap_when_rounds_are_padded_to_one_width(tmp_path, method):
    peft = pytest.importorskip("peft")
    config = getattr(peft, method)(task_type="CAUSAL_LM", num_virtual_tokens=4)
    trainer, _ = routed(tmp_path, kinds("mixed", "wrong", count=32), peft_config=config, max_completion_length=3)
    assert min(logged(trainer, "guard/routing/refill_rounds")) > 0
    assert max(logged(trainer, "guard/ratio/sampler_gap")) < 1e-5 and not problems(trainer)


@pytest.mark.parametrize("beta", [0.0, 0.1])
def test_a_stage_that_never_succeeds_costs_no_update_and_no_pass_of_the_reference(tmp_path, beta):
    options = {"group_routing": True, "beta": beta, "max_steps": 3, "stage_func": lambda row: [{"level": 1}]}
    trainer = make_trainer(tmp_path, train_dataset=kinds("wrong"), reward_funcs=Script(), **options)
    passes, before = [], weights(trainer)
    if beta:
        trainer.ref_model.register_forward_pre_hook(lambda *_: passes.append(trainer.state.global_step))
    trainer.train()
    assert ("routing.no_kl" in [found.code for found in trainer.findings]) == (not beta)
    assert torch.equal(before, weights(trainer)) and not any(passes)
    assert logged(trainer, "guard/routing/stage_share") == [0, 1, 1]
