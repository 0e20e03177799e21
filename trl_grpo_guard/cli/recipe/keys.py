"""Every key of a recipe: those of `trl grpo`, the guard's settings, and the arguments of the trainer."""

import dataclasses
import re
from dataclasses import dataclass
from functools import cache
from typing import Any, get_type_hints

from peft import TaskType
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments

from ...config import GuardedGRPOConfig
from ...settings import CORRECTION_MODES, setting
from .values import Reference


@dataclass
class RecipeArguments(ScriptArguments):
    """What a recipe says beyond the configs of the trainer, the model and the dataset mixture."""

    model_factory: Reference | None = setting(
        None, "Function that saves a model and its tokenizer in the folder that it is given, and returns that folder."
    )
    dataset_factory: Reference | None = setting(None, "Function that returns a DatasetDict, or the training Dataset.")
    eval_dataset: Reference | None = setting(
        None, "Split, file, Hub dataset or function to evaluate on. By default, the split dataset_test_split."
    )
    shadow_dataset: Reference | None = setting(None, "Split, file, Hub dataset or function with held-out prompts.")
    prompt_column: str = setting("prompt", "Column that holds the prompt.")
    prompt_as_chat: bool = setting(False, "Send a text prompt as the user's message in a chat.")
    system_prompt: str | None = setting(None, "System message for each prompt that has none. Implies prompt_as_chat.")
    reward_model_name_or_path: str | None = setting(None, "Reward model, on the Hub or in a folder.")
    reward_funcs: list[Reference] | None = setting(None, "Reward functions, or TRL's short names for its own.")
    step_reward_funcs: list[Reference] | None = setting(None, "Functions that score the steps of a completion.")
    shadow_reward_funcs: list[Reference] | None = setting(None, "Graders of the shadow set. Default: reward_funcs.")
    behavior_funcs: list[Reference] | None = setting(None, "Reward-shaped functions that are only watched.")
    stage_func: Reference | None = setting(None, "Function from a row to its stages, easiest first.")
    environment_factory: Reference | None = setting(None, "Class of the environment, or several under their names.")
    tools: list[Reference] | None = setting(None, "Functions that the model may call.")
    rollout_func: Reference | None = setting(None, "Function that samples in place of the trainer.")
    checks: list[Reference] | None = setting(None, "Your own checks.")
    callbacks: list[Reference] | None = setting(None, "Trainer callbacks.")


OWNERS = (RecipeArguments, GuardedGRPOConfig, ModelConfig, DatasetMixtureConfig)

# These take more than they are annotated with.
_WIDER_TYPES: dict[str, Any] = {
    "resume_from_checkpoint": bool | str | None,
    "scale_rewards": bool | str,
    "fsdp": bool | str | list[str] | None,
    "debug": str | list[str] | None,
}

# TRL and transformers check these only once the model is loaded, or during the first step.
_UNDECLARED_CHOICES = {
    "loss_type": ("grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"),
    "scale_rewards": ("group", "batch", "none"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
    "vllm_mode": ("colocate", "server"),
    "vllm_model_impl": ("vllm", "transformers", "auto"),
    "vllm_importance_sampling_mode": CORRECTION_MODES,
    "pad_to_multiple_of": ("auto",),
    "lora_task_type": tuple(task.value for task in TaskType),
    "report_to": ("none", "all", *INTEGRATION_TO_CALLBACK),
}


@dataclass(frozen=True)
class Key:
    owner: type
    hint: Any
    choices: tuple[str, ...]
    default: Any
    help: str


@cache
def recipe_keys() -> dict[str, Key]:
    keys = {}
    for owner in OWNERS:
        hints = get_type_hints(owner)
        for field in dataclasses.fields(owner):
            if field.init:
                default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
                hint = _WIDER_TYPES.get(field.name, hints[field.name])
                keys[field.name] = Key(owner, hint, _choices(field), default, field.metadata.get("help", ""))
    return keys


def describe_keys() -> str:
    lines = []
    for name, key in sorted(recipe_keys().items()):
        choices = f" One of: {', '.join(key.choices)}." if key.choices else ""
        lines.append(f"{name} (default {key.default}): {' '.join(key.help.split())}{choices}")
    return "\n".join(lines)


def _choices(field: dataclasses.Field[Any]) -> tuple[str, ...]:
    known = tuple(field.metadata.get("choices") or _UNDECLARED_CHOICES.get(field.name, ()))
    if field.name == "loss_type":
        # Releases of TRL add losses, and quote each in the help text.
        known += tuple(re.findall(r"""['"]([a-z_]+)['"]""", field.metadata["help"]))
    return tuple(dict.fromkeys(known))
