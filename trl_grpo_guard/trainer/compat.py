"""Every private name of TRL's and transformers' that the guard relies on, and the one way to patch them.

A missing one must be an error, never a silently dead guard. A test finds any that is used and not declared here.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
import trl
from packaging.version import Version
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import utils

from ..monitor.errors import InputError
from ..settings import RunSettings

OLDEST_TRL = (1, 15)
NEWEST_TRL = (1, 21)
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
    "_get_grad_norm": ("model",),
    "_push_from_checkpoint": ("checkpoint_folder",),
    "_log_metric": (),
}
ATTRIBUTES = (
    "_buffered_inputs",
    "_entropy_window_stats",
    "_is_vlm",
    "_last_world_entropy",
    "_logs",
    "_metrics",
    "_pending_extra_logs",
    "_pending_metrics",
    "_step",
    "_tokenizer",
)
# Set only with some settings or inside the training loop, so they are looked for in the trainer's code.
LAZY_ATTRIBUTES = (
    "_environment_pool",
    "_last_loaded_step",
    "current_gradient_accumulation_steps",
)
# Of other classes than the trainer, by the path of the class.
ELSEWHERE = {
    "trl.GRPOTrainer": ("_get_image_inputs",),  # from TRL 1.21 on, whose batches carry `images`
    "transformers.Trainer": ("_finalize_training",),  # only to name the phase in which a run hangs
    "transformers.integrations.PeftAdapterMixin": ("_hf_peft_config_loaded",),
    "transformers.GenerationMixin": ("_get_logits_processor",),
    "transformers.integrations.WandbCallback": ("_log_model", "_wandb"),
    "trl.generation.vllm_client.VLLMClient": ("_get",),  # only where TRL is too old to have `get_server_info`
}
_USE_THE_CALLBACK = "use that trainer itself, with callbacks=[trl_grpo_guard.GuardCallback()]."


class TRLTrainer(GRPOTrainer):
    """`GRPOTrainer` as the adapter's modules see it. `super(TRLTrainer, trainer)` is the trainer without the guard."""

    # Narrower than transformers declares them, as they are once `GRPOTrainer` is built.
    args: GRPOConfig
    model: PreTrainedModel
    optimizer: torch.optim.Optimizer
    num_generations: int
    data_collator: Callable[[list[Any]], Any]
    _logs: dict[str, Any]
    _tokenizer: PreTrainedTokenizerBase

    _settings: RunSettings
    _unclipped_norm: Tensor | float | None = None
    # The overrides call these while they are patched in.
    _trace: Any = None  # a `generation.Trace`
    _on_logps: Callable[[Tensor], None] | None = None
    _on_loss: Callable[..., None] | None = None

    @property
    def _run_folder(self) -> Path:
        return Path(str(self.args.output_dir))

    @property
    def _pad_id(self) -> int:
        return cast(int, self._tokenizer.pad_token_id)

    @property
    def _groups_per_generation(self) -> int:
        return cast(int, self.args.generation_batch_size) // self.num_generations

    @property
    def _is_sharded(self) -> bool:
        return bool(self.is_deepspeed_enabled or self.is_fsdp_enabled)

    @cached_property
    def _stop_ids(self) -> Tensor:
        given = cast(dict[str, Any], self.args.generation_kwargs or {}).get("eos_token_id") or []
        ids = {*self.eos_token_ids, *([given] if isinstance(given, int) else given)} - {None}
        return torch.tensor(sorted(ids), dtype=torch.long, device=self.accelerator.device)

    def _latest_logs(self, column: str, count: int) -> list[Any]:
        return list(self._logs[column])[-count:]


def installed_trl() -> tuple[int, ...]:
    return Version(trl.__version__).release[:2]


def images_by_row(batch: dict[str, Any]) -> dict[str, Any]:
    """Up to TRL 1.20 a batch holds the pixels of all its images in one tensor. Later ones hold each row's images."""
    return utils.split_pixel_values_by_grid(batch) if "pixel_values" in batch else batch  # type: ignore[attr-defined]


def images_joined(batch: dict[str, Any]) -> dict[str, Any]:
    """Undo `images_by_row`."""
    return utils.unsplit_pixel_values_by_grid(batch) if "pixel_values" in batch else batch  # type: ignore[attr-defined]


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
    for name in ATTRIBUTES:
        if not hasattr(trainer, name):
            raise missing_seam(f"GRPOTrainer has no attribute {name}")
    if not replacement() and (lost := set(LAZY_ATTRIBUTES) - _names_in_code(GRPOTrainer)):
        raise missing_seam(f"GRPOTrainer no longer uses {min(lost)}")
    if not hasattr(trainer.model, "_get_logits_processor"):
        raise missing_seam("the model has no _get_logits_processor, through which log-probs are captured")


def _names_in_code(cls: type) -> set[str]:
    members = (inspect.unwrap(each) for owner in cls.__mro__ for each in vars(owner).values() if callable(each))
    return {name for each in members if inspect.isfunction(each) for name in each.__code__.co_names}


@contextmanager
def patched(owner: object, **values: Any) -> Iterator[None]:
    """Set attributes on one instance for a while. To patch a name that it lacks would do nothing, so that raises."""
    own = vars(owner)
    for name in values:
        if not hasattr(owner, name) and name not in LAZY_ATTRIBUTES:
            raise missing_seam(f"{type(owner).__name__} has no attribute {name}")
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)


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


def put_guard_first(mixed: type) -> None:
    """An override that calls no `super()` hides the classes behind it, so the guard has to wrap the other trainer."""
    foreign = [base for base in mixed.__bases__ if issubclass(base, GRPOTrainer) and not issubclass(base, TRLTrainer)]
    if (ordered := (*(base for base in mixed.__bases__ if base not in foreign), *foreign)) != mixed.__bases__:
        mixed.__bases__ = ordered


def wrapped_classes(mixed: type) -> list[type]:
    """The classes between the guard and `GRPOTrainer`."""
    order = mixed.__mro__
    return list(order[order.index(TRLTrainer) + 1 : order.index(GRPOTrainer)])


def replaced_by(mixed: type, method: str) -> str | None:
    """The name of the wrapped class that has its own `method` in place of TRL's, and not around it."""
    for owner in wrapped_classes(mixed):
        own = inspect.unwrap(vars(owner)[method]) if method in vars(owner) else None
        if inspect.isfunction(own) and method not in own.__code__.co_names:
            return owner.__name__
    return None


def cannot_work(settings: list[str], owner: str, what: str) -> InputError:
    return InputError(
        f"{', '.join(settings)} cannot work with {owner}, which {what}. Switch that off: the guard can still watch."
    )
