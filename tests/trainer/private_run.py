"""A run that has reason to quote each kind of private text, for `test_privacy.py`."""

import math
import sys

import wandb

from tests.support.tiny import early_letters, make_tokenizer, make_trainer, model_folder, prompts
from trl_grpo_guard.rewards import resilient

MARKS = ("MARKEDPROMPT", "MARKEDCOMPLETION", "MARKEDTASK", "MARKEDCUSTOMER", "MARKEDANSWER", "MARKEDSTAGE")


def grade(completion_ids, customer, trainer_state, **_):
    """One customer's rows never earn anything, and now and then a rollout gets no score at all."""
    scores = [
        0.0 if name.endswith("0") else score
        for name, score in zip(customer, early_letters(completion_ids), strict=True)
    ]
    if trainer_state.global_step in (0, 1, 2):
        scores[0] = (None, None, math.nan)[trainer_state.global_step]
    return scores


def judge(prompts, trainer_state, **_):
    if trainer_state.global_step == 4:
        raise ValueError(f"cannot judge {prompts[0]}")
    return [None] * len(prompts)


def private_options():
    tokenizer = make_tokenizer()
    vocabulary = tokenizer.backend_tokenizer.to_str().replace('"j":', '"MARKEDCOMPLETION":')
    tokenizer.backend_tokenizer.model = type(tokenizer.backend_tokenizer).from_str(vocabulary).model
    rows = prompts(
        48,
        customer=lambda row: f"MARKEDCUSTOMER{row % 3}",
        task=lambda row: f"MARKEDTASK {row % 15}",
        answer=lambda row: f"MARKEDANSWER {row}",
    )
    return {
        "model": model_folder(num_hidden_layers=1),
        "processing_class": tokenizer,
        "train_dataset": rows.map(lambda row: {"prompt": f"MARKEDPROMPT {row['prompt']}"}),
        "reward_funcs": [grade, resilient(judge, retries=0)],
        "success_reward": "grade",
        "success_threshold": 0.5,
        "per_device_train_batch_size": 64,
        "group_routing": True,
        "task_column": "task",
        "stage_func": lambda row: [{"prompt": f"MARKEDSTAGE {row['prompt']}"}],
        "blocked_after": 2,
        "generation_kwargs": {"temperature": 0.9},
        "max_steps": 12,
        "save_strategy": "steps",
        "save_steps": 6,
    }


if __name__ == "__main__":
    options = private_options()
    routed = make_trainer(sys.argv[1], report_to="wandb", **options)
    wandb.init()
    routed.evaluate(options["train_dataset"].select(range(2)))
    routed.train()
    routed.save_model()
    for name in ("group_routing", "task_column", "stage_func"):
        del options[name]
    make_trainer(f"{sys.argv[1]}/run/plain", report_to="wandb", **options | {"max_steps": 24}).train()
    wandb.teardown()  # A forked process does not run W&B's exit hook, which ends the run.
