"""A run that learns, saves every five steps and then meets an accident."""

from pathlib import Path

from transformers import TrainerCallback

from .outcomes import LEARNING, favour

SAVING = LEARNING | {"max_steps": 40, "max_completion_length": 3}
SAVING |= {"save_strategy": "steps", "save_steps": 5, "save_total_limit": 1}
QUICK = SAVING | {"max_steps": 25, "learning_rate": 5e-3}  # It has learned enough to collapse by step 12.
RUIN = favour(*"fghij")


class Accidents(TrainerCallback):
    """Ruins the weights at each of the steps in turn, once. A step may be listed again."""

    def __init__(self, *steps, action=RUIN):
        self.steps, self.action = list(steps), action

    def on_pre_optimizer_step(self, args, state, control, model, optimizer, **kwargs):
        if self.steps[:1] == [state.global_step + 1]:
            del self.steps[0]
            self.action(model, optimizer)


def checkpoints(folder):
    return sorted(int(path.name.split("-")[1]) for path in Path(folder).glob("run/checkpoint-*"))


def rollbacks(trainer):
    return [found.evidence for found in trainer.findings if found.code == "guard.rolled_back"]
