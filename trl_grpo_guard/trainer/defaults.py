"""What a run with stages gets for the settings that the user left alone, and what is said of them at the start."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from accelerate.utils import is_peft_model
from transformers import AutoConfig

from ..config import GuardedGRPOConfig
from ..settings import RunSettings, is_given
from .compat import TRLTrainer

STAGE_BETA = 0.05


def for_stages(given: Mapping[str, Any], settings: RunSettings) -> tuple[GuardedGRPOConfig, RunSettings]:
    """`given` are the trainer's arguments. The user's config may serve another trainer too, so it stays as it is."""
    args = given["args"]
    if not is_given(args, "refill_rounds"):  # Stages keep most groups alive, so refills add little.
        settings = replace(settings, refill_rounds=0)
    if not is_given(args, "beta") and _can_have_a_reference(given.get("model"), given.get("peft_config")):
        args, settings = copy.copy(args), replace(settings, beta_is_chosen=True)
        args.beta = STAGE_BETA
    return args, settings


def _can_have_a_reference(model: Any, peft_config: Any) -> bool:
    """One that equals the policy at the start. A term that the user did not ask for must not cost the run."""
    if peft_config is not None:
        return not peft_config.is_prompt_learning and starts_as_identity(peft_config)
    if isinstance(model, str):
        return True
    if is_peft_model(model):
        return not model.active_peft_config.is_prompt_learning and list(model.peft_config) == ["default"]
    try:  # TRL loads the reference from where the policy came from.
        stored = AutoConfig.from_pretrained(model.config.name_or_path, trust_remote_code=False).get_text_config()
    except (OSError, ValueError):
        return False
    own = model.config.get_text_config()
    return all(getattr(stored, size, None) == getattr(own, size, None) for size in ("vocab_size", "num_hidden_layers"))


def starts_as_identity(peft_config: Any) -> bool:
    return getattr(peft_config, "init_lora_weights", True) in (True, "gaussian")


def announcements(trainer: TRLTrainer, settings: RunSettings) -> list[str]:
    said = []
    if settings.beta_is_chosen:
        if trainer.ref_model is None:
            cost = "no second model, as the adapter's base serves as the reference"
        else:
            size = sum(getattr(p, "ds_numel", p.numel()) * p.element_size() for p in trainer.ref_model.parameters())
            cost = f"a frozen copy of the model ({size / 1e6:,.1f} MB)"
        said.append(
            f"Stages can get stuck with no KL term, and beta was not given, so it is {STAGE_BETA}. That takes one more "
            f"forward pass a batch, and {cost}. Set beta=0 to go without."
        )
    if settings.adaptive_beta and not settings.kl_target_is_meant:
        said.append(
            "kl_target was not given, so the adaptive beta resists only a KL that jumps, or that grows while the "
            "reward stalls or falls. Set kl_target to hold the KL at a fixed level, which also limits what is learned."
        )
    return said
