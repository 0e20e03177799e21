"""The private parts of TRL that the guard relies on. A missing one must be an error, never a silently dead guard."""

import functools
import inspect
import warnings

import trl
from packaging.version import Version
from trl import GRPOTrainer

OLDEST_TRL = (1, 15)
NEWEST_TRL = (1, 20)

# Each method that is wrapped, with the parameters that the wrapper counts on.
METHODS = {
    "_generate_single_turn": ("prompt_ids",),
    "_tokenize_prompts": ("prompts",),
    "_generate": ("prompts",),
    "_calculate_rewards": ("inputs", "prompts", "completions", "completion_ids_list"),
    "_generate_and_score_completions": ("inputs",),
    "_get_per_token_logps_and_entropies": ("model", "input_ids", "attention_mask", "logits_to_keep", "batch_size"),
    "_prepare_inputs": ("generation_batch",),
    "_compute_loss": ("model", "inputs"),
    "_save_checkpoint": ("model", "trial"),
    "_get_train_sampler": ("dataset",),
    "_get_output_dir": ("trial",),
}
ATTRIBUTES = (
    "_metrics",
    "_pending_metrics",
    "_logs",
    "_tokenizer",
    "_is_vlm",
    "_log_metric",
    "_last_world_entropy",
    "_step",
    "_buffered_inputs",
)
ENVIRONMENT_ATTRIBUTES = ("_environment_pool",)
_USE_THE_CALLBACK = "use that trainer itself, with callbacks=[trl_grpo_guard.GuardCallback()]."


def installed_trl() -> tuple[int, ...]:
    return Version(trl.__version__).release[:2]


def check_trl() -> None:
    if installed_trl() < OLDEST_TRL:
        raise missing_seam("it is too old")
    for name, parameters in METHODS.items():
        method = getattr(GRPOTrainer, name, None)
        if not callable(method):
            raise missing_seam(f"GRPOTrainer has no method {name}")
        present = inspect.signature(method).parameters
        takes_anything = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in present.values())
        if not takes_anything and tuple(present)[1 : len(parameters) + 1] != parameters:
            raise missing_seam(f"GRPOTrainer.{name} does not take ({', '.join(parameters)})")
    if installed_trl() > NEWEST_TRL:
        _warn_untested(trl.__version__)
    if trl.GRPOTrainer is not GRPOTrainer:
        warnings.warn(
            f"trl.GRPOTrainer was replaced by {trl.GRPOTrainer.__name__} after the guard was imported, so "
            f"GuardedGRPOTrainer trains without it. To keep it, {_USE_THE_CALLBACK}",
            stacklevel=3,
        )


def replacement() -> str | None:
    """The name of the class that a library such as Unsloth has put in the place of TRL's."""
    return None if GRPOTrainer.__module__.startswith("trl.") else GRPOTrainer.__name__


def note_unseen_loss(trainer: GRPOTrainer) -> str:
    """Warn that a step went by without a call of TRL's loss, and return the reason in short."""
    overriding = [owner for owner in type(trainer).__mro__ if {"compute_loss", "_compute_loss"} & vars(owner).keys()]
    foreign = (each.__name__ for each in overriding if not each.__module__.startswith("trl_grpo_guard."))
    name = replacement() or next(foreign)
    reason = (
        f"{'a patch of ' * (name == 'GRPOTrainer')}{name} computes the loss in its own way, which the guard cannot see"
    )
    if trainer.accelerator.is_main_process:
        warnings.warn(what_is_lost(reason), stacklevel=2)
    return reason


def what_is_lost(reason: str) -> str:
    return (
        f"As {reason}, the ratio, the KL, the reference and the loss's mask are not checked. Rewards, completions and "
        f"updates still are. Under a patched trainer such as Unsloth's, {_USE_THE_CALLBACK}"
    )


def check_trainer(trainer: GRPOTrainer) -> None:
    for name in ATTRIBUTES + (ENVIRONMENT_ATTRIBUTES if trainer.environment_factories else ()):
        if not hasattr(trainer, name):
            raise missing_seam(f"GRPOTrainer has no attribute {name}")
    if not hasattr(trainer.model, "_get_logits_processor"):
        raise missing_seam("the model has no _get_logits_processor, through which log-probs are captured")


def missing_seam(problem: str) -> RuntimeError:
    if name := replacement():
        return RuntimeError(
            f"GuardedGRPOTrainer cannot wrap {name}, which has replaced TRL's trainer: {problem}. Instead, "
            f"{_USE_THE_CALLBACK}"
        )
    oldest, newest = (".".join(map(str, release)) for release in (OLDEST_TRL, NEWEST_TRL))
    return RuntimeError(
        f"trl-grpo-guard cannot work with TRL {trl.__version__}: {problem}. Install a TRL from {oldest} to {newest}, "
        "or upgrade trl-grpo-guard."
    )


@functools.cache
def _warn_untested(version: str) -> None:
    warnings.warn(
        f"TRL {version} is newer than any that trl-grpo-guard was tested with. What the guard needs is present.",
        stacklevel=4,
    )
