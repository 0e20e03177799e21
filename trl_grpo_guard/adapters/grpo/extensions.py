"""The arguments that `GuardedGRPOTrainer` adds to TRL's, and what follows from them and the settings."""

import warnings
from dataclasses import dataclass, field
from typing import Any

from datasets import Dataset, IterableDataset
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import get_callable_name

from ...core.checks import Check, CheckFunc
from ...core.facts import Evidence, Objective, RunFacts
from ...core.settings import RunSettings, did_you_mean, refuse_rollbacks_without_checkpoints
from ...engine.stopping import validate_stop_on
from ...objective.combinations import SEGMENT_LEVELS, refuse_impossible_objective
from ...objective.steps import StepRewardFunc
from ...routing.choosing import Scheduler, UniformScheduler
from ...routing.feeds import Feed, IndexedFeed, StreamFeed
from ...routing.predicted import PredictedScheduler
from ...routing.scheduler import LedgerScheduler
from ...routing.stages import Ladder, StageFunc, hint_stages
from .functions import RewardShaped
from .prompt_states import PolicyReader
from .tapped import TappedTrainer


@dataclass
class Extensions:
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

    def reshaping_the_loss(self, settings: RunSettings, level: str) -> list[str]:
        """The settings that work by changing what goes into TRL's own loss."""
        in_use = {
            "group_routing": settings.group_routing,
            "sampler_correction": settings.sampler_correction,
            "kl_clamp": settings.kl_clamp,
            "kl_mode='reward'": settings.kl_mode == "reward",
            f"importance_sampling_level={level!r}": level in SEGMENT_LEVELS,
            "step_reward_funcs": self.step_reward_funcs,
        }
        return [name for name, value in in_use.items() if value]

    def validate(
        self, args: GRPOConfig | None, settings: RunSettings, train_dataset: Dataset | IterableDataset | None
    ) -> None:
        """Before any model loads."""
        if args is not None:
            refuse_impossible_objective(args, settings, bool(self.step_reward_funcs))
            refuse_rollbacks_without_checkpoints(args, settings)
        validate_stop_on(settings.stop_on, bool(self.checks))
        if self.stage_func is not None and not callable(self.stage_func):
            raise ValueError(f"stage_func must be a function, not {self.stage_func!r:.100}.")
        if self.shadow_reward_funcs and not self.shadow_rows:
            raise ValueError("shadow_reward_funcs needs a shadow_dataset to grade.")
        columns = getattr(train_dataset, "column_names", None)
        for name, column in (("task_column", settings.task_column), ("hint_column", settings.hint_column)):
            if column is not None and columns is not None and column not in columns:
                raise ValueError(f"{name}={column!r} is not a column of train_dataset.{did_you_mean(column, columns)}")
        given = {
            "stage_func": self.stage_func,
            "task_column": settings.task_column,
            "hint_column": settings.hint_column,
            "prompt_selection='predicted'": settings.prompt_selection == "predicted" or None,
        }
        if (idle := [name for name, value in given.items() if value is not None]) and not self.keeps_ledger(settings):
            warnings.warn(
                f"{', '.join(idle)} will have no effect on training: that takes group_routing=True, a train_dataset, "
                "and a prompt_selection other than 'uniform'.",
                stacklevel=3,
            )

    def describe_run(self, trainer: TappedTrainer, settings: RunSettings) -> RunFacts:
        samplers = {
            "rollout_func": trainer.rollout_func is not None,
            "vLLM": trainer.use_vllm,
            "continuous batching": trainer.use_transformers_continuous_batching,
            "generate": True,
        }
        args, names = trainer.args, [get_callable_name(function) for function in self.behavior_funcs]
        is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        return RunFacts(
            evidence=frozenset(Evidence),
            args=args,
            settings=settings,
            objective=Objective.of(args),
            reward_names=list(trainer.reward_func_names),
            reward_weights=trainer.reward_weights.tolist(),
            behavior_names=[f"{name}_{i}" if names.count(name) > 1 else name for i, name in enumerate(names)],
            sampler=next(name for name, used in samplers.items() if used),
            has_shadow=bool(self.shadow_rows),
            max_completion_length=args.max_completion_length,
            group_size=trainer.num_generations,
            context_length=_context_length(trainer),
            tool_names=[tool.__name__ for tool in trainer.tools],
            dropped_tokens=_dropped_tokens(trainer),
            reference="adapter off" if trainer.ref_model is None else "sharded model" if is_sharded else "model",
        )

    def build_scheduler(self, trainer: TappedTrainer, settings: RunSettings) -> Scheduler:
        feed = build_feed(trainer, settings.task_column)
        if type(trainer)._get_train_sampler is not GRPOTrainer._get_train_sampler:
            raise ValueError(
                "group_routing chooses the prompts itself, and would ignore this subclass's _get_train_sampler. To "
                "set the order, sort the dataset and use shuffle_dataset=False."
            )
        if not self.keeps_ledger(settings):
            return UniformScheduler(feed)
        ladder = Ladder(self.stage_func, hint_stages(settings.hint_column) if settings.hint_column else None)
        groups, has_kl = trainer._groups_per_generation, bool(trainer.args.beta) and settings.kl_mode == "loss"
        if settings.prompt_selection == "predicted":
            return PredictedScheduler(feed, ladder, settings, groups, has_kl, PolicyReader(trainer))
        return LedgerScheduler(feed, ladder, settings, groups, has_kl)


def _context_length(trainer: TappedTrainer) -> int | None:
    config = trainer.model.config.get_text_config()
    length, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None) or {}
    # Scaled rotary positions reach past the declared length, unless that already counts them.
    stretched = (rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or length or 0)
    return int(max(length, stretched)) if length else None


def _dropped_tokens(trainer: TappedTrainer) -> dict[int, str]:
    tokenizer = trainer._tokenizer
    structural = {*trainer.eos_token_ids, tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
    added = getattr(tokenizer, "added_tokens_decoder", {})
    return {index: token.content for index, token in added.items() if token.special and index not in structural}


def build_feed(trainer: TappedTrainer, task_column: str | None = None) -> Feed:
    """The training rows. The first pass is in the order that TRL takes them."""
    dataset: Dataset | IterableDataset = trainer.train_dataset
    if isinstance(dataset, IterableDataset):
        return StreamFeed(dataset.shuffle(seed=trainer.args.seed) if trainer.shuffle_dataset else dataset)
    label = None
    if isinstance(dataset, Dataset) and task_column in dataset.column_names:
        # With no format, so that a transform that loads images is not run for a row that is passed over.
        label = dataset.with_format(None).select_columns(task_column).__getitem__
    return IndexedFeed(dataset, bool(trainer.shuffle_dataset), trainer.args.seed, label)
