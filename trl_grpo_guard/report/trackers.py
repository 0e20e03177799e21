"""The guard's callbacks for the trackers that `report_to` names."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from transformers import TrainerCallback, TrainingArguments

Contain = Callable[[str, Callable[[], Any]], Any]
_EVENTS = ("on_train_begin", "on_step_begin", "on_log", "on_finding", "on_snapshot", "on_train_end")


def trackers_for(
    args: TrainingArguments, contain: Contain, beside: Sequence[TrainerCallback] = ()
) -> list[TrainerCallback]:
    """`beside` are the trainer's callbacks, where they are known. Each library is imported only when it is named."""
    named, trackers = list(args.report_to or ()), list[TrainerCallback]()
    if "wandb" in named:
        from .wandb_callback import GuardWandbCallback

        trackers.append(GuardWandbCallback(beside))
    if {"tensorboard", "mlflow"} & set(named):
        from .text_callback import GuardTextCallback

        trackers.append(GuardTextCallback(named, beside))
    if "trackio" in named:
        from .trackio_callback import GuardTrackioCallback

        trackers.append(GuardTrackioCallback())
    for tracker in trackers:
        vars(tracker).update({event: partial(_handle, contain, getattr(tracker, event)) for event in _EVENTS})
    return trackers


def _handle(contain: Contain, handler: Callable[..., Any], *event: Any, **details: Any) -> None:
    contain("reporting to a tracker", partial(handler, *event, **details))
