"""What a resume silently ignores."""

import math
from pathlib import Path

import torch
from transformers import TrainerState, TrainingArguments

from ..core.findings import Finding
from .checkpoints import checkpoints_in


def check_resume(
    args: TrainingArguments, state: TrainerState, optimizer: torch.optim.Optimizer | None, lowered: float = 1.0
) -> list[Finding]:
    """For the start of training, before anything is saved. `lowered` is what rollbacks have done to the rate."""
    if not state.global_step:
        return _not_resumed(args)
    rates = [
        float(group["initial_lr"]) for group in (optimizer.param_groups if optimizer else ()) if "initial_lr" in group
    ]
    if not rates or any(math.isclose(rate, args.learning_rate * share) for share in (1, lowered) for rate in rates):
        return []
    finding = Finding(
        "resume.ignored",
        "info",
        state.global_step,
        f"learning_rate={args.learning_rate:g} has no effect, as the resume restored the schedule of the checkpoint.",
        {"summary": f"its peak is {max(rates):g}."},
        "to change the rate of a resumed run, set resume_learning_rate.",
        subject="learning_rate",
    )
    return [finding]


def _not_resumed(args: TrainingArguments) -> list[Finding]:
    asked: object = args.resume_from_checkpoint
    existing = checkpoints_in(Path(str(args.output_dir)))
    # `True` in a script that is also used for the first start asks for nothing until there is a checkpoint.
    if not asked or str(asked).lower() == "false" or (str(asked).lower() == "true" and not existing):
        return []
    at_risk = (
        f", and will write over or rotate out the {len(existing)} checkpoints in {args.output_dir}" if existing else ""
    )
    finding = Finding(
        "resume.ignored",
        "warning",
        0,
        f"resume_from_checkpoint is set on the config, but the run starts from step 0{at_risk}.",
        {"summary": "train() does not read that field of the config."},
        "stop the run now, and call trainer.train(resume_from_checkpoint=args.resume_from_checkpoint).",
    )
    return [finding]
