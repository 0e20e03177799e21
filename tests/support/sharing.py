"""Runs in which tiny models share prefixes, though at their size that saves no time, and stock's runs beside them."""

from unittest.mock import patch

import torch
from datasets import Dataset
from transformers import TrainerCallback

from tests.support.tiny import CHECKPOINTING, LETTERS, early_letters, logged, make_trainer, problems
from trl_grpo_guard.trainer import shared_model


def always_sharing():
    return patch.multiple(shared_model, BRANCH_COST=0, PASS_COST=0, LEAST_SAVING=1.01, TILE_ON_A_CPU=10)


def long_prompts(chat=False):
    """A common start, and then ends of unequal length. Every other row's group ties."""
    texts = [" ".join([*"abcabc", *LETTERS[row % 10 :], *LETTERS[: row // 3]]) for row in range(16)]
    prompts = [[{"role": "user", "content": text}] for text in texts] if chat else texts
    return Dataset.from_dict({"prompt": prompts, "ties": [row % 2 == 1 for row in range(16)]})


def half_tied(completion_ids, ties, **kwargs):
    return [0.0 if tied else reward for reward, tied in zip(early_letters(completion_ids), ties, strict=True)]


class Gradients(TrainerCallback):
    """Keeps each step's gradient, and counts the positions that the model embeds with and without one."""

    def __init__(self):
        self.by_step, self.positions, self.positions_with_gradient = [], 0, 0

    def on_step_begin(self, args, state, control, model, **kwargs):
        if not state.global_step:
            model.get_input_embeddings().register_forward_hook(self._count)

    def _count(self, module, args, output):
        self.positions += args[0].numel()
        self.positions_with_gradient += args[0].numel() * torch.is_grad_enabled()

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in gradients]
        self.by_step.append(torch.cat([each.flatten().float().cpu() for each in whole] or [torch.zeros(0)]))


def traced(tmp_path, then=lambda trainer: None, **options):
    """Two steps of SGD, which unlike Adam does not magnify rounding. The trainer gets the attribute `seen`."""
    usual = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0.0, CHECKPOINTING: True}
    usual |= {"train_dataset": long_prompts(), "reward_funcs": half_tied, "shuffle_dataset": False}
    trainer = make_trainer(tmp_path, **usual | options)
    trainer.seen = Gradients()
    trainer.add_callback(trainer.seen)
    then(trainer)
    with always_sharing():
        trainer.train()
    return trainer


def worst_error(ours, stock):
    """The largest distance between two runs' gradients, as a share of the gradient's norm."""
    assert len(ours.seen.by_step) == len(stock.seen.by_step) > 0
    pairs = zip(ours.seen.by_step, stock.seen.by_step, strict=True)
    return max(float((mine - theirs).norm() / theirs.norm()) for mine, theirs in pairs)


def what_was_saved(trainer):
    return next(remark for remark in trainer.verdict.remarks if "A step's time" in remark)


def on_several_ranks(root, **options):
    """The gradient's error and the share of positions computed. Only the first rank has a group that does not tie."""

    def ties_on_the_second_rank(completion_ids, ties, **kwargs):
        return half_tied(completion_ids, [tied or torch.distributed.get_rank() == 1 for tied in ties])

    options |= {"reward_funcs": ties_on_the_second_rank, "ddp_backend": "gloo", "max_steps": 3}
    options |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
    stock, ours = traced(root / "stock", stock=True, **options), traced(root / "ours", **options)
    return worst_error(ours, stock), ours.seen.positions / stock.seen.positions, what_was_saved(ours)


def taught_while_sharing():
    """Options under which no rollout succeeds, so the first step teaches beside its groups, and the next four alone."""

    def nearly_never(completions, completion_ids, solution, **kwargs):
        rows = zip(completions, solution, early_letters(completion_ids), strict=True)
        return [1.0 if text == right else share / 2 for text, right, share in rows]

    rows = long_prompts().add_column("solution", ["j i h g f", "e f g h i j"] * 8)
    options = {"group_routing": True, "solution_column": "solution", "refill_rounds": 0, "max_steps": 6}
    return options | {"train_dataset": rows, "reward_funcs": nearly_never, "shuffle_dataset": False}


def assert_was_taught(trainer):
    losses = logged(trainer, "guard/teaching/loss")
    assert len(losses) == 6 and losses[-1] < 0.8 * losses[0] and len(logged(trainer, "reward")) == 2
    assert what_was_saved(trainer).startswith("Shared prefixes")
    assert not {code for code in problems(trainer) if code.startswith(("ratio.", "guard.", "update."))}
