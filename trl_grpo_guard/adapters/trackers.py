"""The guard's callbacks for the trackers that `report_to` names."""

from collections.abc import Sequence

from transformers import TrainerCallback, TrainingArguments


def trackers_for(args: TrainingArguments, beside: Sequence[TrainerCallback] = ()) -> list[TrainerCallback]:
    """`beside` are the trainer's callbacks, where they are known. Each library is imported only when it is named."""
    named, trackers = list(args.report_to or ()), list[TrainerCallback]()
    if "wandb" in named:
        from ..reporting.wandb_callback import GuardWandbCallback

        trackers.append(GuardWandbCallback(beside))
    if {"tensorboard", "mlflow"} & set(named):
        from ..reporting.text_callback import GuardTextCallback

        trackers.append(GuardTextCallback(named, beside))
    return trackers
