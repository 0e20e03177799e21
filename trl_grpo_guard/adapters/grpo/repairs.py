"""The opt-in repairs that findings point to, applied once when the trainer is built."""

import re
from typing import Any

import torch
from transformers import PreTrainedModel

from ...core.settings import RunSettings
from .tapped import TappedTrainer

_RATE = re.compile("dropout|layerdrop|jitter")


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
        # Other layers keep a rate as a plain number, or read it from their config at each pass.
        for name in _rates_in(module):
            setattr(module, name, 0.0)
        if not isinstance(module, PreTrainedModel) and _rates_in(config := vars(module).get("config")):
            vars(module)["config"] = _WithoutRates(config)


def _rates_in(owner: object) -> list[str]:
    numbers = {name: value for name, value in getattr(owner, "__dict__", {}).items() if isinstance(value, float)}
    return [name for name, value in numbers.items() if value and _RATE.search(name)]


class _WithoutRates:
    """A layer's view of the config. The config itself is saved with the model, so it stays as it was."""

    def __init__(self, config: Any) -> None:
        vars(self).update(dict.fromkeys(_rates_in(config), 0.0), _config=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_config"), name)
