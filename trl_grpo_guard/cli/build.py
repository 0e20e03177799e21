"""From a recipe to a trainer, with the cheap checks first and the model last."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from trl import get_peft_config, get_quantization_config

from ..config import GuardedGRPOConfig
from .data import build_datasets
from .errors import InputError, naming
from .files.text import require_file
from .model import model_location, require_model_folder
from .parts import build_parts, check_reward_settings
from .recipe.calls import search_beside
from .recipe.load import Recipe

_FILE_KEYS = ("deepspeed", "fsdp_config", "accelerator_config")
_PACKAGE_KEYS = {"use_vllm": "vllm", "deepspeed": "deepspeed"}


def check_before_launch(recipe: Recipe) -> None:
    """Refuse what is missing on this machine, once, before any rank starts."""
    config = recipe.config
    for key in _FILE_KEYS:
        if isinstance(config.get(key), str):
            with naming(f"{key}: {config[key]}"):
                require_file(Path(config[key]))
    require_model_folder("model_name_or_path", recipe.model.model_name_or_path or "")
    require_model_folder("reward_model_name_or_path", recipe.arguments.reward_model_name_or_path or "")
    for key, package in _PACKAGE_KEYS.items():
        if config.get(key) and importlib.util.find_spec(package) is None:
            raise InputError(f"{key} is set, but {package} is not installed. Run `pip install 'trl[{package}]'`.")


def build_config(recipe: Recipe) -> GuardedGRPOConfig:
    config, model = dict(recipe.config), recipe.model
    if config.get("use_cpu") and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        config.setdefault("ddp_backend", "gloo")
    config["model_init_kwargs"] = {
        "revision": model.model_revision,
        "attn_implementation": model.attn_implementation,
        "dtype": model.dtype,
        **(config.get("model_init_kwargs") or {}),
    }
    with naming(recipe.path or "the flags", ValueError, TypeError, ImportError):
        return GuardedGRPOConfig(**config)


def trainer_arguments(recipe: Recipe) -> dict[str, Any]:
    """Everything that the trainer takes but the model."""
    search_beside(recipe.path)
    args = build_config(recipe)
    _require_checkpoint(args)
    parts = build_parts(recipe.arguments)
    check_reward_settings(parts, recipe.config)
    with naming("use_peft", ValueError):
        peft_config = get_peft_config(recipe.model)
    with naming("load_in_4bit or load_in_8bit", ValueError, ImportError):
        quantization_config = get_quantization_config(recipe.model)
    # The first rank fills the caches that the others then read. A failure must not release them.
    state = args.distributed_state
    if not state.is_local_main_process:
        state.wait_for_everyone()
    data = build_datasets(recipe, parts, args)
    if state.is_local_main_process:
        state.wait_for_everyone()
    return {"args": args, "peft_config": peft_config, "quantization_config": quantization_config, **parts, **data}


def build_trainer(recipe: Recipe) -> Any:
    arguments = trainer_arguments(recipe)
    with naming("output_dir", OSError):
        Path(arguments["args"].output_dir).mkdir(parents=True, exist_ok=True)
    model = model_location(recipe, arguments["args"])
    from ..trainer.guarded import GuardedGRPOTrainer

    try:
        return GuardedGRPOTrainer(model=model, **arguments)
    except (OSError, ValueError, ImportError, NotImplementedError) as error:
        key = "model_factory" if recipe.arguments.model_factory else "model_name_or_path"
        raise InputError(f"cannot build the trainer for {model} ({key}): {error}") from error


def _require_checkpoint(args: GuardedGRPOConfig) -> None:
    resume = args.resume_from_checkpoint
    if resume is True and not any(Path(args.output_dir).glob("checkpoint-*")):
        raise InputError(f"resume_from_checkpoint: there is no checkpoint in {args.output_dir}.")
    if isinstance(resume, str):
        resume = args.resume_from_checkpoint = os.path.expanduser(resume)
        if not Path(resume).is_dir():
            raise InputError(f"resume_from_checkpoint: there is no folder {resume}. Give a checkpoint, or true.")
