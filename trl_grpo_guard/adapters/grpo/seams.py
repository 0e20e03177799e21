"""The private parts of TRL that the guard relies on. A missing one must be an error, never a silently dead guard."""

import functools
import inspect
import warnings

import trl
from packaging.version import Version

OLDEST_TRL = (1, 16)
NEWEST_TRL = (1, 20)

# Each method that is wrapped, with the parameters that the wrapper counts on.
METHODS = {
    "_generate_single_turn": ("prompt_ids",),
    "_tokenize_prompts": ("prompts",),
    "_generate": ("prompts",),
    "_calculate_rewards": ("inputs", "prompts", "completions", "completion_ids_list"),
    "_generate_and_score_completions": ("inputs",),
    "_get_per_token_logps_and_entropies": ("model", "input_ids", "attention_mask", "logits_to_keep", "batch_size"),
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


def installed_trl() -> tuple[int, ...]:
    return Version(trl.__version__).release[:2]


def check_trl() -> None:
    if installed_trl() < OLDEST_TRL:
        raise missing_seam("it is too old")
    for name, parameters in METHODS.items():
        method = getattr(trl.GRPOTrainer, name, None)
        if not callable(method):
            raise missing_seam(f"GRPOTrainer has no method {name}")
        present = inspect.signature(method).parameters
        takes_anything = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in present.values())
        if not takes_anything and tuple(present)[1 : len(parameters) + 1] != parameters:
            raise missing_seam(f"GRPOTrainer.{name} does not take ({', '.join(parameters)})")
    if installed_trl() > NEWEST_TRL:
        _warn_untested(trl.__version__)


def check_trainer(trainer: trl.GRPOTrainer) -> None:
    for name in ATTRIBUTES + (ENVIRONMENT_ATTRIBUTES if trainer.environment_factories else ()):
        if not hasattr(trainer, name):
            raise missing_seam(f"GRPOTrainer has no attribute {name}")
    if not hasattr(trainer.model, "_get_logits_processor"):
        raise missing_seam("the model has no _get_logits_processor, through which log-probs are captured")


def missing_seam(problem: str) -> RuntimeError:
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
