"""The opt-in repairs that findings point to, applied once when the trainer is built."""

from typing import Any

import torch

from ...core.settings import RunSettings
from .tapped import TappedTrainer


def apply_repairs(trainer: TappedTrainer, settings: RunSettings) -> None:
    if settings.score_with_positions and trainer._is_vlm:
        raise ValueError(
            "score_with_positions cannot work with a vision-language model, which places positions itself."
        )
    if settings.disable_all_dropout:
        _disable_dropout(trainer.model)
    if settings.reference_from_policy and trainer.ref_model is None:
        adapters: Any = trainer.model.peft_config
        if "ref" not in adapters and getattr(adapters["default"], "init_lora_weights", True) not in (True, "gaussian"):
            raise ValueError(
                "reference_from_policy cannot work with a peft_config whose adapter changes the model from the start. "
                "Call peft.get_peft_model yourself and pass the result: TRL then copies the adapter as the reference."
            )
    if settings.reference_from_policy and trainer.ref_model is not None:
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            raise ValueError(
                "reference_from_policy cannot work with FSDP or DeepSpeed, which have already sharded the reference. "
                "Save the policy and pass its folder instead."
            )
        trainer.accelerator.unwrap_model(trainer.ref_model).load_state_dict(trainer.model.state_dict())


def _disable_dropout(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        # Attention layers keep their rate as a plain number, and pass it to a function.
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("dropout" in name or name == "layerdrop"):
                setattr(module, name, 0.0)
