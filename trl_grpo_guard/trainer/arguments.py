"""What `GuardedGRPOTrainer` adds to TRL's arguments: their checks, its defaults, and the run's facts."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from accelerate.utils import is_peft_model
from datasets import Dataset, IterableDataset
from transformers import AutoConfig, PreTrainedTokenizerBase
from trl import GRPOConfig

from ..checks.base import Check, CheckFunc
from ..config import is_given
from ..monitor.decisions import validate_stop_on
from ..monitor.records import Evidence, Objective, RunFacts
from ..objective.advantages import StepRewardFunc
from ..objective.loss import SEGMENT_LEVELS, refuse_impossible_objective
from ..objective.metrics import level_without_effect
from ..rewards import name_of
from ..routing.stages import Curriculum, StageFunc, hint_stages
from ..settings import GuardSettings, RunSettings, did_you_mean, refuse_rollbacks_without_checkpoints
from . import compat
from .compat import TRLTrainer
from .distributed import tensor_parallel_size
from .repairs import starts_as_identity
from .rewards import RewardShaped
from .weights import size_in_bytes

STAGE_BETA = 0.05
_STEERED_BY_THE_METRIC = ("reduce_lr_on_plateau", "greedy")  # schedulers


@dataclass
class AddedArguments:
    stage_func: StageFunc | None
    step_reward_funcs: list[StepRewardFunc]
    shadow_reward_funcs: list[RewardShaped]
    behavior_funcs: list[RewardShaped]
    checks: list[Check | CheckFunc]
    has_dataset: bool
    shadow_rows: list[dict[str, Any]] = field(default_factory=list)

    def keeps_ledger(self, settings: RunSettings) -> bool:
        # With no dataset there are only placeholder rows, which say nothing about the task.
        return settings.group_routing and settings.prompt_selection != "uniform" and self.has_dataset

    def teaches(self, settings: RunSettings) -> bool:
        return settings.group_routing and settings.solution_column is not None and self.has_dataset

    def has_stages(self, settings: RunSettings, train_dataset: Dataset | IterableDataset | None) -> bool:
        columns = getattr(train_dataset, "column_names", None) or ()
        return self.keeps_ledger(settings) and bool(self.stage_func or settings.hint_column or "stages" in columns)

    def curriculum(self, settings: RunSettings) -> Curriculum:
        return Curriculum(self.stage_func, hint_stages(settings.hint_column) if settings.hint_column else None)

    def building_the_batch(self, settings: RunSettings) -> list[str]:
        """The settings in use under which TRL's own batch is not the one that the user asked for."""
        in_use = {
            "group_routing": settings.group_routing,
            "sampler_correction": settings.sampler_correction,
            "kl_mode='reward'": settings.kl_mode == "reward",
            "step_reward_funcs": self.step_reward_funcs,
        }
        return [name for name, value in in_use.items() if value]

    def reshaping_the_loss(self, args: GRPOConfig | None) -> list[str]:
        """The settings in use that work by changing what goes into TRL's own loss."""
        settings, level = RunSettings.of(args), getattr(args, "importance_sampling_level", "token")
        in_use = {"kl_clamp": settings.kl_clamp, f"importance_sampling_level={level!r}": level in SEGMENT_LEVELS}
        return self.building_the_batch(settings) + [name for name, value in in_use.items() if value]

    def validate(
        self, args: GRPOConfig | None, settings: RunSettings, train_dataset: Dataset | IterableDataset | None
    ) -> None:
        """Before any model loads."""
        if args is not None:
            refuse_impossible_objective(args, settings, bool(self.step_reward_funcs))
            refuse_rollbacks_without_checkpoints(args, settings)
            idle_level = level_without_effect(Objective.of(args))
            if idle_level:
                warnings.warn("{} To make it differ from GRPO, {}".format(*idle_level), stacklevel=3)
        validate_stop_on(settings.stop_on, bool(self.checks))
        if self.stage_func is not None and not callable(self.stage_func):
            raise ValueError(f"stage_func must be a function, not {self.stage_func!r:.100}.")
        if self.shadow_reward_funcs and not self.shadow_rows:
            raise ValueError("shadow_reward_funcs needs a shadow_dataset to grade.")
        columns = getattr(train_dataset, "column_names", None)
        for name in ("task_column", "solution_column", "hint_column"):
            column = getattr(settings, name)
            if column is not None and columns is not None and column not in columns:
                raise ValueError(f"{name}={column!r} is not a column of train_dataset.{did_you_mean(column, columns)}")
        if self.teaches(settings) and settings.adaptive_learning_rate:
            warnings.warn(
                "adaptive_learning_rate goes by the model's own rollouts, so it keeps the rate as it is on steps that "
                "teach solutions, and it starts low. For a task that needs much teaching, set the rate yourself.",
                stacklevel=3,
            )
        of_routing = {"stage_func": self.stage_func, "task_column": settings.task_column}
        idle = [name for name, value in (of_routing | {"hint_column": settings.hint_column}).items() if value]
        if idle and not self.keeps_ledger(settings):
            warnings.warn(
                f"{', '.join(idle)} will have no effect on training: that takes group_routing=True, a train_dataset, "
                "and a prompt_selection other than 'uniform'.",
                stacklevel=3,
            )

    def refuse_without(self, missing: dict[str, str], cls: type, args: GRPOConfig | None) -> None:
        """A setting that changes training is never dropped in silence. `missing` gives each part's reason."""
        settings, reshaping = RunSettings.of(args), self.reshaping_the_loss(args)

        def in_use(*names: str) -> list[str]:
            return [name for name in names if getattr(settings, name)]

        steering = in_use("adaptive_beta", "adaptive_learning_rate", "max_rollbacks", "resume_learning_rate")
        needed_by = {
            compat.ROLLOUTS: reshaping + steering,
            compat.SAMPLER: in_use("sampler_correction"),
            compat.LOSS: reshaping + in_use("adaptive_beta"),
            compat.REFERENCE: in_use("group_routing"),
            compat.ROUTING: in_use("group_routing"),
            compat.TEACHING: in_use("solution_column") if settings.group_routing else [],
            compat.ROLLBACK: in_use("max_rollbacks"),
        }
        for part, reason in missing.items():
            if needed_by.get(part):
                raise compat.cannot_work(needed_by[part], reason)
        owner = compat.class_with_its_own_loss(cls)
        if reshaping and owner:
            raise compat.cannot_work(reshaping, f"{owner} has a loss of its own")

    def refuse_under_tensor_parallelism(self, settings: RunSettings) -> None:
        in_use = {"group_routing": settings.group_routing, "shadow_dataset": self.shadow_rows}
        names = [name for name, value in in_use.items() if value]
        if names:
            raise compat.cannot_work(names, "the ranks of a tensor parallel group all need the same rows")

    def describe_run(self, trainer: TRLTrainer, settings: RunSettings) -> RunFacts:
        args = trainer.args
        samplers = {
            "rollout_func": trainer.rollout_func is not None,
            "vLLM": trainer.use_vllm,
            "continuous batching": args.use_transformers_continuous_batching,
            "generate": True,
        }
        names = [name_of(function) for function in self.behavior_funcs]
        replicas = args.world_size // tensor_parallel_size(trainer.accelerator)
        reference: Any = "sharded model" if trainer._is_sharded else "model"
        return RunFacts(
            evidence=frozenset(Evidence),
            args=args,
            settings=settings,
            objective=Objective.of(args),
            reward_names=list(trainer.reward_func_names),
            reward_weights=trainer.reward_weights.tolist(),
            behavior_names=[f"{name}_{i}" if names.count(name) > 1 else name for i, name in enumerate(names)],
            sampler=next(name for name, used in samplers.items() if used),
            has_shadow=bool(self.shadow_rows) and compat.EXTRA_ROLLOUTS not in trainer._missing_parts,
            has_stages=self.has_stages(settings, trainer.train_dataset),
            model_name=getattr(trainer.model, "name_or_path", ""),
            has_images=bool(trainer._is_vlm),
            max_completion_length=args.max_completion_length,
            group_size=trainer.num_generations,
            batch_size=args.per_device_train_batch_size * args.gradient_accumulation_steps * replicas,
            context_length=_context_length(trainer.model.config.get_text_config()),
            tool_names=[tool.__name__ for tool in trainer.tools],
            dropped_tokens=_dropped_tokens(trainer._tokenizer, trainer.eos_token_ids),
            blind_spot=trainer._missing_parts.get(compat.LOSS, ""),
            has_environments=bool(getattr(trainer, "environment_factories", None)),
            has_adapter=bool(getattr(trainer.model, "peft_config", None)),
            reference="adapter off" if trainer.ref_model is None else reference,
        )


def refuse_misplaced_settings(given: dict[str, Any]) -> None:
    misplaced = sorted(given.keys() & {item.name for item in fields(GuardSettings)})
    if misplaced:
        raise TypeError(f"Set {', '.join(misplaced)} in args=GuardedGRPOConfig(...), and not on the trainer.")


def require_grpo_config(args: object) -> None:
    if args is not None and not isinstance(args, GRPOConfig):
        raise ValueError(
            f"GuardedGRPOTrainer takes a GRPOConfig or a GuardedGRPOConfig, not {type(args).__name__}. To watch "
            "another trainer, keep it and pass callbacks=[trl_grpo_guard.GuardCallback()]."
        )


def with_chosen_defaults(given: Mapping[str, Any], added: AddedArguments) -> tuple[Any, RunSettings]:
    """Return the config and the settings in force, given the trainer's arguments.

    The user's config may serve another trainer too, so it is copied before it is changed.
    """
    args = given.get("args")
    settings, changes = RunSettings.of(args), dict[str, Any]()
    if args is None:
        return args, settings
    if added.has_stages(settings, given.get("train_dataset")):
        if args.refill_rounds is None:  # Stages keep most groups alive, so refills add little.
            settings = replace(settings, refill_rounds=0)
        has_beta = is_given(args.beta) or args.beta
        if not has_beta and _can_have_a_reference(given.get("model"), given.get("peft_config")):
            settings = replace(settings, beta_is_chosen=True)
            changes["beta"] = STAGE_BETA
    if _would_choose_by_the_loss(args) and compat.logs_the_reward():
        settings = replace(settings, best_metric_is_chosen=True)
        changes |= _choosing_by_the_reward(args, given.get("eval_dataset"))
    if changes:
        args = copy.copy(args)
        vars(args).update(changes)
    return args, settings


def _would_choose_by_the_loss(args: GRPOConfig) -> bool:
    """Only by default. A plain `GRPOConfig` cannot tell that from "loss", so there the choice is "eval_loss"."""
    metric = args.metric_for_best_model
    is_default = not is_given(metric) if isinstance(args, GuardSettings) else metric == "loss"
    scheduler_has_a_mode = "mode" in (args.lr_scheduler_kwargs or {})
    return bool(args.load_best_model_at_end) and is_default and not scheduler_has_a_mode


def _choosing_by_the_reward(args: GRPOConfig, eval_dataset: Any) -> dict[str, Any]:
    metric = "reward"
    if isinstance(eval_dataset, dict) and compat.installed_trl() >= (1, 21):
        metric = f"eval_{next(iter(eval_dataset))}_reward"
    changes: dict[str, Any] = {"metric_for_best_model": metric, "greater_is_better": True}
    if args.lr_scheduler_type in _STEERED_BY_THE_METRIC:
        changes["lr_scheduler_kwargs"] = {**dict(args.lr_scheduler_kwargs or {}), "mode": "max"}  # type: ignore[arg-type]
    return changes


def announcements(trainer: TRLTrainer) -> list[str]:
    """What to say at the start of the defaults that were chosen."""
    settings, said = trainer._settings, []
    if settings.best_metric_is_chosen:
        said.append(
            "GRPO's loss does not measure the model, so load_best_model_at_end goes by the evaluation reward. To have "
            "it go by the loss all the same, set metric_for_best_model='eval_loss'."
        )
    if settings.beta_is_chosen:
        cost = "no second model, as the adapter's base serves as the reference"
        if trainer.ref_model is not None:
            cost = f"a frozen copy of the model ({size_in_bytes(trainer.ref_model.parameters()) / 1e6:,.1f} MB)"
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


def _context_length(config: Any) -> int | None:
    length, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None) or {}
    # Scaled rotary positions reach past the declared length, unless that already counts them.
    stretched = (rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or length or 0)
    return int(max(length, stretched)) if length else None


def _dropped_tokens(tokenizer: PreTrainedTokenizerBase, eos_token_ids: list[int]) -> dict[int, str]:
    structural = {*eos_token_ids, tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
    added = getattr(tokenizer, "added_tokens_decoder", {})
    return {index: token.content for index, token in added.items() if token.special and index not in structural}
