"""A recipe's keys, and the reading of its entries and flags as those keys' types.

`TrlParser` is not used, as it reads `eval_strategy: no` as false and leaves `reward_weights: [1e-3]` as text. It also
builds the config, which joins the process group before any rank is launched.
"""

import argparse
import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import EnumType
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, NewType, Union, get_args, get_origin, get_type_hints

from peft import TaskType
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments

from ..config import GuardedGRPOConfig
from ..settings import CORRECTION_MODES, GuardSettings, did_you_mean, setting
from .files import parse_yaml
from .launch import launcher_keys
from .messages import InputError, Mistakes, naming, shown

# The type of a key that names code. Its value stays as written until `references.resolve` reads it.
Reference = NewType("Reference", object)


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


_OWNERS = (RecipeArguments, GuardedGRPOConfig, ModelConfig, DatasetMixtureConfig)
# One of each may be set. A flag for one replaces whichever the file has.
_MODEL_SOURCES = ("model_name_or_path", "model_factory")
_DATASET_SOURCES = ("dataset_name", "datasets", "dataset_factory")

# These take more than they are annotated with, or are given as mappings of a dataclass's arguments.
_TYPES: dict[str, Any] = {
    "datasets": list[dict],
    "parallelism_config": dict | None,
    "resume_from_checkpoint": bool | str | None,
    "scale_rewards": bool | str,
    "trackio_static_space_id": bool | str | None,
    "fsdp": bool | str | list[str] | None,
    "debug": str | list[str] | None,
}
# TRL and transformers check these choices and ranges only once the model is loaded, or never.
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
_RANGES = {
    r"per_device_\w+_batch_size|generation_batch_size|gradient_accumulation_steps|steps_per_generation": Field(gt=0),
    r"num_generations\w*|num_iterations|max_completion_length|temperature|repetition_penalty|lora_r": Field(gt=0),
    r"learning_rate|beta|epsilon|epsilon_high|top_k|num_train_epochs": Field(ge=0),
    r"top_p|min_p|lora_dropout|top_entropy_quantile": Field(ge=0, le=1),
    r"seed|data_seed": Field(ge=0, lt=2**32),
}

# Keys that public recipes still hold, and what became of each. A guess by spelling would mislead for most.
_RENAMED = {
    "torch_dtype": "dtype",
    "evaluation_strategy": "eval_strategy",
    "no_cuda": "use_cpu",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "push_to_hub_model_id": "hub_model_id",
    "push_to_hub_token": "hub_token",
    "torchdynamo": "torch_compile_backend",
    "vllm_max_model_len": "vllm_max_model_length",
    "vllm_guided_decoding_regex": "vllm_structured_outputs_regex",
    "wandb_log_unique_prompts": "log_unique_prompts",
}
_INSTEAD = {
    "max_prompt_length": "Prompts are no longer cut: delete it, and filter long ones out of the dataset.",
    "overwrite_output_dir": "Delete it: a run writes into output_dir whatever is there.",
    "warmup_ratio": "Give its value to warmup_steps, which reads a number below 1 as a share.",
    "logging_dir": "Set TENSORBOARD_LOGGING_DIR under `env`.",
    "save_safetensors": "Delete it: weights are always saved as safetensors.",
    "group_by_length": "Delete it: GRPO orders its prompts itself.",
    "adafactor": "Set `optim: adafactor`.",
    "include_inputs_for_metrics": "Set `include_for_metrics: [inputs]`.",
    "include_tokens_per_second": "Set include_num_input_tokens_seen.",
    "push_to_hub_organization": "Set `hub_model_id: ORGANIZATION/NAME`.",
    "dispatch_batches": "Put it under accelerator_config.",
    "split_batches": "Put it under accelerator_config.",
    "gradient_checkpointing_use_reentrant": "Put use_reentrant under gradient_checkpointing_kwargs.",
    "use_liger_loss": "Delete it. use_liger_kernel is the one setting left for Liger.",
    "vllm_device": "Delete it: vLLM shares the training GPUs, or runs apart with `vllm_mode: server`.",
    "vllm_dtype": "Delete it: vLLM chooses its dtype from the model's config.",
}
# Keys of the scripts from which most public recipes come, such as Open R1's.
_OF_OTHER_SCRIPTS = {
    "dataset_prompt_column": "prompt_column",
    "dataset_configs": "dataset_config",
    "dataset_id_or_path": "dataset_name",
    "dataset_splits": "dataset_train_split",
}
_REMOVED = re.compile(
    "fp16_backend|fp16_opt_level|half_precision_backend|jit_mode_eval|mp_parameters|past_index|ray_scope|use_ipex|"
    "tpu_metrics_debug|tpu_num_cores|use_legacy_prediction_loop|use_mps_device|vllm_enable_prefix_caching"
)
# What the oldest supported transformers calls a key, so that one recipe serves every release.
_EARLIER_NAMES = {
    "activation_checkpointing": "gradient_checkpointing",
    "activation_checkpointing_kwargs": "gradient_checkpointing_kwargs",
}
_NEAR_A_KEY = 0.8  # similarity. Below it, the nearest key is mostly one with another meaning.


@dataclass(frozen=True)
class Recipe:
    """A recipe with its flags applied, and each value of its key's type.

    Attributes:
        config: The arguments of `GuardedGRPOConfig` that were given. Building it joins the process group.
        launcher: The value of each argument of torchrun or `accelerate launch`, as text.
    """

    path: Path | None
    arguments: RecipeArguments
    config: dict[str, Any]
    model: ModelConfig
    mixture: DatasetMixtureConfig
    launcher: dict[str, str]


@dataclass(frozen=True)
class Key:
    """A field of `owner`. `types` has the members of its union, in the order in which a value is tried."""

    owner: type
    field: dataclasses.Field[Any]
    types: list[Any]
    choices: Sequence[str]

    def takes(self, *types: Any) -> bool:
        return any((get_origin(member) or member) in types for member in self.types)


@cache
def recipe_keys() -> dict[str, Key]:
    keys = {}
    for owner in _OWNERS:
        hints = get_type_hints(owner) | _TYPES
        for field in dataclasses.fields(owner):
            if not field.init:
                continue
            hint = hints[field.name]
            types = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
            choices = list(field.metadata.get("choices") or _UNDECLARED_CHOICES.get(field.name, ()))
            enums: list[Any] = [member for member in types if isinstance(member, EnumType)]
            choices += [item.value for enum in enums for item in enum]
            if field.name == "loss_type":  # Releases of TRL add losses, and quote each in the help text.
                choices += re.findall(r"""['"]([a-z_]+)['"]""", field.metadata["help"])
            types = [member for member in types if member not in enums] or [str]
            types.sort(key=lambda member: member is str)  # Any text would pass as `str`, so that comes last.
            keys[field.name] = Key(owner, field, types, list(dict.fromkeys(choices)))
    return keys


def describe_keys() -> str:
    lines = []
    for name, key in sorted(recipe_keys().items()):
        default = "empty" if key.field.default is dataclasses.MISSING else key.field.default
        text = " ".join(key.field.metadata.get("help", "").split())
        choices = f" One of: {', '.join(key.choices)}." if key.choices else ""
        lines.append(f"{name} (default {default}): {text}{choices}")
    return "\n".join(lines)


def load_recipe(path: Path | None, entries: dict[str, Any], flags: Sequence[str], mistakes: Mistakes) -> Recipe:
    """Read the file's `entries` and the `flags`, which win. What cannot be read goes to `mistakes`, and is left out."""
    keys = recipe_keys()
    from_flags, unknown = _parse_flags(flags)
    mistakes.messages += unknown
    # What a flag replaces is never read, so it may be a placeholder.
    replaced = set(from_flags)
    for sources in (_MODEL_SOURCES, _DATASET_SOURCES):
        if replaced.intersection(sources):
            replaced.update(sources)
    from_file = {_name_here(str(name)): value for name, value in entries.items()}
    given = {name: value for name, value in from_file.items() if name not in replaced} | from_flags
    values, launcher = {}, {}
    for name, value in given.items():
        if name not in keys and name not in launcher_keys():
            mistakes.messages.append(f"{path}: unknown key {shown(name)}.{_suggestion(name)}")
            # The rest is checked as if it had its right name.
            name = (_RENAMED | _OF_OTHER_SCRIPTS).get(name, name)
            if name not in keys or name in given:
                continue
        try:
            with naming(f"--{name}" if name in from_flags else f"{path}: {name}"):
                if name in from_flags:
                    value = _value_of_flag(keys.get(name), value)
                if name in keys:
                    values[name] = _read_value(keys[name], value)
                else:
                    launcher[name] = as_type(value, str)
        except InputError as error:
            mistakes.messages.append(str(error))
            mistakes.set_aside.add(name)
    for message in _mistakes_in_sources({name for name, value in values.items() if value} | mistakes.set_aside):
        mistakes.add(message)

    def values_of(owner: type) -> dict[str, Any]:
        return {name: value for name, value in values.items() if keys[name].owner is owner}

    model, mixture = ModelConfig(), DatasetMixtureConfig()
    with mistakes.noting(), naming(path or "the flags", ValueError):
        model = ModelConfig(**values_of(ModelConfig))
    with mistakes.noting(), naming("datasets", TypeError):
        mixture = DatasetMixtureConfig(**values_of(DatasetMixtureConfig))
    return Recipe(
        path, RecipeArguments(**values_of(RecipeArguments)), values_of(GuardedGRPOConfig), model, mixture, launcher
    )


def as_type(value: Any, hint: Any) -> Any:
    """Return `value` as the type `hint`, or raise an `InputError` that says why it is none."""
    try:
        return TypeAdapter(hint).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{problem['msg']} (got {shown(problem['input'])}).") from None


def _name_here(name: str) -> str:
    """The key that `name` means with the installed libraries."""
    if name in recipe_keys():
        return name
    if name.replace("-", "_") in launcher_keys():  # torchrun spells its arguments both ways.
        return name.replace("-", "_")
    return _EARLIER_NAMES.get(name, name)


@cache
def _flag_parser() -> argparse.ArgumentParser:
    keys = recipe_keys()
    parser = argparse.ArgumentParser(
        argument_default=argparse.SUPPRESS, allow_abbrev=False, add_help=False, exit_on_error=False
    )
    with_dashes = [name.replace("_", "-") for name in launcher_keys()]
    for spelling in {*keys, *_EARLIER_NAMES, *launcher_keys(), *with_dashes}:
        name = _name_here(spelling)
        parser.add_argument(f"--{spelling}", dest=name, nargs="*")
        if name in keys and keys[name].takes(bool):
            parser.add_argument(f"--no_{spelling}", dest=name, action="store_const", const=["false"])
    return parser


def _parse_flags(flags: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Return the words that follow each key's flag, and a message for each flag that is unknown."""
    with naming("the flags", argparse.ArgumentError):
        given, rest = _flag_parser().parse_known_args(flags)
    unknown = [word.partition("=")[0] for word in rest if word.startswith("--")]
    if rest and not unknown:
        raise InputError(f"{shown(rest[0])} follows no flag. Write --config FILE, and --key value to override a key.")
    return vars(given), [f"unknown flag {shown(flag)}.{_suggestion(flag[2:])}" for flag in unknown]


def _value_of_flag(key: Key | None, words: list[str]) -> Any:
    """What a file would hold for the words after a flag. A launcher's argument has no `key`."""
    if not words:
        if key and not key.takes(bool):
            raise InputError("this flag needs a value.")
        return "true"
    if len(words) == 1:
        return words[0]
    if not key or not key.takes(list):
        raise InputError(f"this flag takes one value, not {len(words)}: {shown(words)}. Quote text that has spaces.")
    return [_parsed_if_yaml(word) for word in words]


def _parsed_if_yaml(text: str) -> Any:
    return parse_yaml(text) if text[:1] + text[-1:] in ("[]", "{}") else text


def _read_value(key: Key, value: Any) -> Any:
    """Return `value` as the first of the key's types that it fits. A lone scalar comes as text."""
    name = key.field.name
    is_free_text = key.takes(str) and not key.choices  # There, `none` is a name like any other.
    if isinstance(value, str) and value not in key.choices:
        if value.lower() == "null" or (value.lower() == "none" and not is_free_text):
            value = None
        elif key.takes(list, dict, Reference):
            value = _parsed_if_yaml(value)
    if value is None:
        if not key.takes(NoneType):
            raise InputError("it has no value. Give one, or remove the key.")
        return "none" if name == "report_to" else None  # transformers would look for a tracker named None.
    if key.takes(list) and not key.takes(str) and not isinstance(value, list):
        value = [value]
    errors = []
    for member in key.types:
        if member is NoneType:
            continue
        if member in (int, float):
            ranges = [limits for names, limits in _RANGES.items() if re.fullmatch(names, name)]
            member = Annotated[member, *ranges, BeforeValidator(_number)]
        try:
            result = as_type(value, member)
        except InputError as error:
            errors.append(error)
        else:
            _require_choices(key, result)
            return result
    raise errors[0]


def _number(value: Any) -> Any:
    """Read text such as `1e3` or `.inf`, which pydantic takes for no integer and no float."""
    if not isinstance(value, str):
        return value
    try:
        number = float(value.replace(".inf", "inf"))
    except ValueError:
        return value
    if math.isnan(number):
        raise ValueError("NaN is no setting")
    return number


def _require_choices(key: Key, value: Any) -> None:
    # The config checks the guard's own settings, and knows the earlier values that stored recipes hold.
    if not key.choices or key.field.name in GuardSettings.__dataclass_fields__:
        return
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str) and item not in key.choices:
            raise InputError(
                f"expected one of {', '.join(key.choices)}, not {shown(item)}.{did_you_mean(item, key.choices)}"
            )


def _suggestion(name: str) -> str:
    """A sentence to follow the news that `name` is no key."""
    if name in _RENAMED:
        return f" It was renamed to {_RENAMED[name]!r}."
    if name in _OF_OTHER_SCRIPTS:
        return f" Here it is {_OF_OTHER_SCRIPTS[name]!r}."
    if name in _INSTEAD:
        return f" It was removed. {_INSTEAD[name]}"
    if _REMOVED.fullmatch(name):
        return " It was removed. Nothing replaces it, so delete it."
    known = [*recipe_keys(), *sorted(launcher_keys()), "env", "format_version", "fail_on"]
    return did_you_mean(name.lower(), known, _NEAR_A_KEY) or " `grpo-guard train --keys` lists them all."


def _mistakes_in_sources(given: set[str]) -> Iterator[str]:
    """Require one model, one dataset and a reward among the `given` keys."""
    if given.isdisjoint(_MODEL_SOURCES):
        yield "model_name_or_path is missing. Set it, or model_factory."
    if given.isdisjoint({*_DATASET_SOURCES, "environment_factory"}):
        yield "dataset_name is missing. Set it to a Hub dataset or a file, or set dataset_factory."
    if given.isdisjoint({"reward_funcs", "reward_model_name_or_path", "environment_factory"}):
        yield "reward_funcs is missing. Set it, or reward_model_name_or_path."
    # `datasets` may stand beside `dataset_name`, as `trl grpo` then takes it.
    for first, second in (_MODEL_SOURCES, ("dataset_factory", "datasets"), ("dataset_factory", "dataset_name")):
        if first in given and second in given:
            yield f"{first} and {second} are both set. Remove one."
