"""From a recipe to a trainer, with the cheap checks first and the model last."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from trl import get_peft_config, get_quantization_config

from ..config import GuardedGRPOConfig
from ..trainer.checkpoints import nothing_to_resume
from .data import build_datasets, require_a_full_batch
from .errors import InputError, naming
from .files.text import require_file
from .model import model_location, require_model_folder
from .parts import build_parts, check_reward_settings
from .ranks import only_where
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
    # The first rank of each node fills the caches that the others then read.
    is_first = args.distributed_state.is_local_main_process
    early = only_where(is_first, lambda: _arguments_for(recipe, args))
    late = only_where(not is_first, lambda: _arguments_for(recipe, args))
    return {**(early or {}), **(late or {})}


def build_trainer(recipe: Recipe) -> Any:
    arguments = trainer_arguments(recipe)
    args = arguments["args"]
    require_a_full_batch(arguments.get("train_dataset"), args)
    only_where(args.distributed_state.is_main_process, lambda: _prepare_outputs(args))
    model = model_location(recipe, args)
    from ..trainer.trainer import GuardedGRPOTrainer

    try:
        trainer = GuardedGRPOTrainer(model=model, **arguments)
    except (OSError, ValueError, ImportError, NotImplementedError) as error:
        key = "model_factory" if recipe.arguments.model_factory else "model_name_or_path"
        raise InputError(f"cannot build the trainer for {model} ({key}): {error}") from error
    wants_chat = recipe.arguments.prompt_as_chat or recipe.arguments.system_prompt
    if wants_chat and not getattr(trainer.processing_class, "chat_template", None):
        raise InputError(f"system_prompt and prompt_as_chat need a chat template, and {model} has none.")
    return trainer


def _arguments_for(recipe: Recipe, args: GuardedGRPOConfig) -> dict[str, Any]:
    if isinstance(args.resume_from_checkpoint, str):
        args.resume_from_checkpoint = os.path.expanduser(args.resume_from_checkpoint)
    if args.resume_from_checkpoint and (
        lack := nothing_to_resume(args.resume_from_checkpoint, Path(str(args.output_dir)))
    ):
        raise InputError(lack)
    parts = build_parts(recipe.arguments)
    check_reward_settings(parts, args)
    with naming("use_peft", ValueError):
        peft_config = get_peft_config(recipe.model)
    with naming("load_in_4bit or load_in_8bit", ValueError, ImportError):
        quantization_config = get_quantization_config(recipe.model)
    data = build_datasets(recipe, parts, args)
    return {"args": args, "peft_config": peft_config, "quantization_config": quantization_config, **parts, **data}


def _prepare_outputs(args: GuardedGRPOConfig) -> None:
    with naming("output_dir", OSError):
        Path(str(args.output_dir)).mkdir(parents=True, exist_ok=True)
    if "wandb" in (args.report_to or ()) and os.environ.get("WANDB_MODE", "online") == "online":
        import wandb

        # The run would log in anyway, but only once the model is loaded, and from deep inside a callback.
        with naming("report_to has wandb, which needs a login or WANDB_MODE=offline", wandb.Error):
            wandb.login()
