"""`grpo-guard train` and `doctor`: from a recipe to a trainer, with the cheap checks first and the model last."""

import dataclasses
import importlib.util
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import trl
from accelerate import ParallelismConfig
from accelerate.utils import broadcast_object_list, gather_object
from datasets import Dataset
from transformers import set_seed

from ..config import GuardedGRPOConfig
from ..monitor.decisions import validate_stop_on
from ..monitor.errors import NonFiniteWeightsError
from ..monitor.storage import FINDINGS_FILE, GUARD_DIR, WRONG_SHAPE, read_json, write_json
from ..monitor.text import printable
from ..report.audit import Diagnosis
from ..rewards import name_of
from ..routing.groups import success_column
from ..settings import RunSettings
from ..trainer.resuming import nothing_to_resume
from ..trainer.trainer import GuardedGRPOTrainer
from .data import build_datasets
from .files import require_file
from .launch import plan_launch
from .messages import EXIT_PROBLEM_FOUND, InputError, Mistakes, exit_code, failures, naming, running, shown
from .recipe import Recipe, load_recipe
from .references import import_code, path_of, resolve_function

# A look at a recipe must not touch the run that it describes.
_NO_SIDE_EFFECTS = {
    "report_to": "none",
    "push_to_hub": False,
    "log_completions_hub_repo": None,
    "resume_from_checkpoint": None,
}
_BATCH_KEYS = {
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "generation_batch_size",
    "steps_per_generation",
    "num_generations",
    "num_generations_eval",
}
_KEYS_OF_RANKS = {*_BATCH_KEYS, "deepspeed", "fsdp", "fsdp_config", "parallelism_config", "ddp_backend"}
# By key: the module that it needs, and what to install for that.
_NEEDS = {
    "use_vllm": ("vllm", "'trl[vllm]'"),
    "deepspeed": ("deepspeed", "'trl[deepspeed]'"),
    "use_liger_kernel": ("liger_kernel", "'trl[liger]'"),
    "load_in_4bit": ("bitsandbytes", "'trl[quantization]'"),
    "load_in_8bit": ("bitsandbytes", "'trl[quantization]'"),
}
_DEFAULT_OUTPUT_DIR = "trainer_output"  # as in transformers


def train(recipe: Recipe, fail_on: Sequence[str] = ()) -> int:
    """Train and save the model, and return the exit code."""
    trainer = _build_trainer(recipe)
    with suppress(NonFiniteWeightsError):  # It is reported as any other stop is.
        trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint or None)
    # A stopped run has its checkpoint. Its weights are in doubt, so they are not saved or pushed as the result.
    if trainer.stopped_by is None:
        trainer.save_model(trainer.args.output_dir)
        if trainer.args.push_to_hub:
            name = recipe.arguments.dataset_name
            trainer.push_to_hub(dataset_name=name if name and not Path(name).exists() else None)
    trainer.accelerator.wait_for_everyone()
    is_main = trainer.is_world_process_zero()
    if is_main:
        wandb_run = _finish_wandb() if "wandb" in trainer.args.report_to else None
        print(printable(_results(trainer, wandb_run)), flush=True)
    trainer.accelerator.end_training()
    # The launcher kills every rank once one fails, so only the rank that reports may.
    if not is_main:
        return 0
    failed = failures(trainer.findings, trainer.verdict, fail_on) if trainer.verdict else []
    return exit_code(failed) or (EXIT_PROBLEM_FOUND if trainer.stopped_by else 0)


def doctor(recipe: Recipe, rows: int | str | None) -> Diagnosis | None:
    """Run the checks before training. Only the first rank gets their result."""
    output_dir = Path(recipe.config.get("output_dir") or _DEFAULT_OUTPUT_DIR).expanduser()
    if rows is not None:
        with naming("output_dir", OSError):
            output_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="grpo-guard-doctor-") as folder:
        config = {**recipe.config, **_NO_SIDE_EFFECTS, "output_dir": folder}
        trainer = _build_trainer(dataclasses.replace(recipe, config=config))
        trainer.args.output_dir = str(output_dir)  # Only an audit of rows writes there, into a new folder.
        found = trainer.diagnose(rows)
        trainer.accelerator.wait_for_everyone()
    is_main = trainer.is_world_process_zero()
    trainer.accelerator.end_training()
    return found if is_main else None


def check_recipe(
    path: Path | None, entries: dict[str, Any], flags: Sequence[str], trains: bool
) -> tuple[Recipe, list[str] | None]:
    """Return the recipe and the plan of its launch. A mistake is raised with all that the ranks would find next."""
    mistakes, plan = Mistakes(), None
    recipe = load_recipe(path, entries, flags, mistakes)
    _check_this_machine(recipe, mistakes)
    with mistakes.noting():
        plan = plan_launch(recipe.launcher, use_cpu=recipe.config.get("use_cpu", False))
    if mistakes.messages:
        if plan or recipe.launcher:  # One process cannot tell whether these suit several.
            mistakes.set_aside |= _KEYS_OF_RANKS
        with suppress(KeyboardInterrupt):  # A dataset may take long to load.
            args = _build_config(recipe, mistakes)
            _arguments_for(recipe, args, mistakes)
            if trains and not sys.stdin.isatty():  # At a terminal, W&B asks for its key.
                with mistakes.noting():
                    _log_in_to_wandb(args)
    mistakes.raise_if_any()
    return recipe, plan


def _check_this_machine(recipe: Recipe, mistakes: Mistakes) -> None:
    """Find the files and packages that are missing, once, before any rank starts."""
    for key in ("deepspeed", "fsdp_config", "accelerator_config"):
        if isinstance(recipe.config.get(key), str):
            with mistakes.noting(), naming(f"{key}: {recipe.config[key]}"):
                require_file(Path(recipe.config[key]))
    given = vars(recipe.model) | vars(recipe.arguments) | recipe.config
    for key in ("model_name_or_path", "reward_model_name_or_path"):
        name = given[key] or ""
        is_a_path = name.startswith((".", "/", "~")) or name.count("/") > 1  # No name on the Hub looks like that.
        if is_a_path and not Path(name).expanduser().exists():
            mistakes.add(f"{key}: there is no folder {name}.")
    for key, (module, requirement) in _NEEDS.items():
        if given.get(key) and importlib.util.find_spec(module) is None:
            mistakes.add(f"{key} is set, but {module} is not installed. Run `pip install {requirement}`.")
            mistakes.set_aside.add(key)
    # transformers takes it from the Hub where `kernels` is installed.
    has_flash_attention = any(map(importlib.util.find_spec, ("flash_attn", "kernels")))
    if recipe.model.attn_implementation == "flash_attention_2" and not has_flash_attention:
        mistakes.add(
            "attn_implementation is flash_attention_2, but flash_attn is not installed. Install it, or use sdpa."
        )


def trainer_arguments(recipe: Recipe) -> dict[str, Any]:
    """Return everything that the trainer takes but the model. All ranks must call it."""
    mistakes = Mistakes()
    args = _build_config(recipe, mistakes)

    def build() -> dict[str, Any]:
        arguments = _arguments_for(recipe, args, mistakes)
        mistakes.raise_if_any()
        return arguments

    # The first rank of each node fills the caches that the others then read.
    is_first = args.distributed_state.is_local_main_process
    early = _only_where(is_first, build)
    late = _only_where(not is_first, build)
    return early or late


def _build_config(recipe: Recipe, mistakes: Mistakes) -> GuardedGRPOConfig:
    """A config stops at its first mistake. So it is built again without the keys that the error names."""
    if not mistakes.set_aside.isdisjoint(_BATCH_KEYS):  # They must suit each other.
        mistakes.set_aside |= _BATCH_KEYS
    config = {key: value for key, value in recipe.config.items() if key not in mistakes.set_aside}
    config |= dict.fromkeys(mistakes.set_aside & {"bf16"}, False)  # It is on by default.
    if config.get("use_cpu") and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        config.setdefault("ddp_backend", "gloo")
    if isinstance(config.get("resume_from_checkpoint"), str):
        config["resume_from_checkpoint"] = os.path.expanduser(config["resume_from_checkpoint"])
    config["model_init_kwargs"] = {
        "revision": recipe.model.model_revision,
        "attn_implementation": recipe.model.attn_implementation,
        "dtype": recipe.model.dtype,
        **(config.get("model_init_kwargs") or {}),
    }
    try:
        if config.get("parallelism_config") is not None:
            config["parallelism_config"] = ParallelismConfig(**config["parallelism_config"])
        return GuardedGRPOConfig(**config)
    except (ValueError, TypeError, ImportError) as error:
        mistakes.add(f"{recipe.path or 'the flags'}: {str(error).strip()}")
        left = {*recipe.config, "bf16"} - mistakes.set_aside
        words = set(re.findall(r"\w+", str(error)))
        if not words.isdisjoint(_BATCH_KEYS) or "batch" in words:
            words |= _BATCH_KEYS
        if not left:
            mistakes.raise_if_any()
            raise
        mistakes.set_aside |= (left & words) - {"use_cpu"} or left
        return _build_config(recipe, mistakes)


def _arguments_for(recipe: Recipe, args: GuardedGRPOConfig, mistakes: Mistakes) -> dict[str, Any]:
    arguments: dict[str, Any] = {"args": args}
    with mistakes.noting("checks"), naming(recipe.path or "the flags", ValueError):
        validate_stop_on(args.stop_on, has_own_checks=bool(recipe.arguments.checks))
    if args.resume_from_checkpoint:
        problem = nothing_to_resume(args.resume_from_checkpoint, Path(str(args.output_dir)))
        if problem:
            mistakes.add(problem, about=["output_dir"])
    code = import_code(recipe, mistakes)
    if recipe.arguments.reward_funcs or recipe.arguments.reward_model_name_or_path or "environment_factory" in code:
        _check_reward_settings(code, args, mistakes)
    with mistakes.noting(), naming("use_peft", ValueError):
        arguments["peft_config"] = trl.get_peft_config(recipe.model)
    with mistakes.noting(), naming("load_in_4bit or load_in_8bit", ValueError, ImportError):
        arguments["quantization_config"] = trl.get_quantization_config(recipe.model)
    return arguments | code | build_datasets(recipe, code, args, mistakes)


def _check_reward_settings(code: dict[str, Any], args: GuardedGRPOConfig, mistakes: Mistakes) -> None:
    """The trainer would find these mistakes only once the model is loaded."""
    names = [f.split("/")[-1] if isinstance(f, str) else name_of(f) for f in code.get("reward_funcs", [])]
    weights = args.reward_weights
    if weights is not None and len(weights) != len(names):
        mistakes.add(f"reward_weights has {len(weights)} values for {len(names)} rewards ({', '.join(names)}).")
    if "environment_factory" not in code:  # It may bring a reward of its own, whose name only the trainer learns.
        with mistakes.noting():
            success_column(RunSettings.of(args), names)


def _build_trainer(recipe: Recipe) -> Any:
    arguments = trainer_arguments(recipe)
    args = arguments["args"]
    # TRL drops a batch that is not full, so a shorter dataset would train on nothing.
    dataset = arguments.get("train_dataset")
    prompts = args.generation_batch_size // args.num_generations
    if isinstance(dataset, Dataset) and len(dataset) < prompts:
        raise InputError(
            f"one batch takes {prompts} prompts, and the training set has {len(dataset)}. Add rows, lower "
            "per_device_train_batch_size or gradient_accumulation_steps, or raise num_generations."
        )
    _only_where(args.distributed_state.is_main_process, lambda: _prepare_outputs(args))
    if recipe.arguments.model_factory:
        key = "model_factory"
        with naming(key):
            model = _model_from_factory(recipe.arguments.model_factory, args)
    else:
        key = "model_name_or_path"
        model = os.path.expanduser(recipe.model.model_name_or_path or "")
    with naming(f"cannot build the trainer for {model} ({key})", OSError, ValueError, ImportError, NotImplementedError):
        trainer = GuardedGRPOTrainer(model=model, **arguments)
    wants_chat = recipe.arguments.prompt_as_chat or recipe.arguments.system_prompt
    if wants_chat and not getattr(trainer.processing_class, "chat_template", None):
        raise InputError(f"system_prompt and prompt_as_chat need a chat template, and {model} has none.")
    return trainer


def _prepare_outputs(args: GuardedGRPOConfig) -> None:
    with naming("output_dir", OSError):
        Path(str(args.output_dir)).mkdir(parents=True, exist_ok=True)
    _log_in_to_wandb(args)


def _log_in_to_wandb(args: GuardedGRPOConfig) -> None:
    if "wandb" in (args.report_to or ()) and os.environ.get("WANDB_MODE", "online") == "online":
        import wandb

        # The run would log in anyway, but only once the model is loaded, and from deep inside a callback.
        with naming("report_to has wandb, which needs a login or WANDB_MODE=offline", wandb.Error):
            wandb.login()


def _model_from_factory(spec: Any, args: Any) -> str:
    """Have the first rank build the model, and return its folder. All ranks must call it."""
    factory = resolve_function(spec, defer=True)

    def build(folder: Path) -> str:
        record = folder / "model_factory.json"
        # The reference model and a LoRA's base are read from here again, so a resumed run must find the same weights.
        if args.resume_from_checkpoint and record.is_file():
            with naming(f"{record} cannot be read. Delete it to build the model again", *WRONG_SHAPE):
                return os.path.normpath(folder / read_json(record)["location"])
        record.unlink(missing_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
        set_seed(args.seed)
        print(f"Building the model with {path_of(spec)} ...", flush=True)
        with running(path_of(spec)):
            location = factory(str(folder))
        if not isinstance(location, str | os.PathLike) or not Path(location).is_dir():
            raise InputError(f"{path_of(spec)} must return the folder that holds the model, not {shown(location)}.")
        write_json(record, {"location": os.path.relpath(location, folder)})
        return str(location)

    state = args.distributed_state
    built = _only_where(state.is_main_process, lambda: build(Path(args.output_dir, "initial_model")))
    (location,) = broadcast_object_list([built])
    # A node that does not share the first one's disk builds its own copy.
    _only_where(state.is_local_main_process and not Path(location).is_dir(), lambda: build(Path(location)))
    return location


def _only_where(takes_part: bool, work: Callable[[], Any]) -> Any:
    """Do `work` on the ranks that take part while the others wait. A mistake that one finds is raised on all."""
    result = None
    message = None
    try:
        if takes_part:
            result = work()
    except InputError as error:
        message = str(error)
    for gathered in gather_object([message]):
        if gathered:
            raise InputError(gathered)
    return result


def _results(trainer: Any, wandb_run: str | None) -> str:
    folder = Path(trainer.args.output_dir)
    step = trainer.state.global_step
    problems = sum(finding.is_problem for finding in trainer.findings)
    if trainer.stopped_by:
        headline = f"The guard stopped the run at step {step}: {trainer.stopped_by.code}."
    else:
        headline = f"Training finished at step {step}."
    places = {
        "Checkpoints" if trainer.stopped_by else "Model": folder,
        "Best": trainer.best_checkpoint,
        "Findings": f"{folder / GUARD_DIR / FINDINGS_FILE} (warnings and errors: {problems})",
        "Report": f"grpo-guard report {shlex.quote(str(folder))}",
        "W&B": wandb_run,
    }
    return "\n".join(["", headline, *(f"  {label:<13}{place}" for label, place in places.items() if place)])


def _finish_wandb() -> str | None:
    """Close the run now, so that W&B's summary comes before ours. Returns where the run is."""
    import wandb

    if wandb.run is None or wandb.run.disabled:
        return None
    location = str(Path(wandb.run.dir).parent) if wandb.run.offline else wandb.run.url
    wandb.finish()
    return location
