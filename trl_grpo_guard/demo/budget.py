"""Train for a number of generated tokens, so that a trainer that refills its batches gains nothing by it."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback
from trl import GRPOConfig

# Steps and the learning rate's schedule are both left open, as the budget ends the run.
NO_STEP_LIMIT = 1_000_000


def cpu_settings() -> dict[str, Any]:
    """Settings of `GRPOConfig` for a tiny model on a CPU: 8 prompts of 8 rollouts a step, and no output."""
    renamed = hasattr(GRPOConfig, "activation_checkpointing")
    return {
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing" if renamed else "gradient_checkpointing": False,
        "per_device_train_batch_size": 64,
        "num_generations": 8,
        "lr_scheduler_type": "constant",
        "max_steps": NO_STEP_LIMIT,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


class TokenBudget(TrainerCallback):
    """Stops a run once the model has generated `budget` tokens of its own. Tool replies do not count.

    It reads the logs, so it needs `logging_steps=1`. `on_progress` gets the tokens and the steps so far.
    """

    def __init__(self, budget: float, on_progress: Callable[[int, int], None]) -> None:
        self.tokens = 0
        self._budget, self._on_progress = budget, on_progress

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if "guard/tokens/generated" in logs:
            self.tokens = round(logs["guard/tokens/generated"])
        elif "completions/mean_length" in logs:
            self.tokens += round(logs["completions/mean_length"] * args.generation_batch_size)
        else:
            return
        self._on_progress(self.tokens, state.global_step)
        control.should_training_stop |= self.tokens >= self._budget
