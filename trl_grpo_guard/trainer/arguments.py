"""What `GuardedGRPOTrainer` adds to TRL's arguments: their checks, the facts that follow, and the opt-in repairs."""

import re
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl import GRPOConfig
from trl.trainer.utils import get_callable_name

from ..checks.base import Check, CheckFunc
from ..monitor.decisions import validate_stop_on
from ..monitor.records import Evidence, Objective, RunFacts
from ..objective.advantages import StepRewardFunc
from ..objective.combinations import SEGMENT_LEVELS, level_without_effect, refuse_impossible_objective
from ..routing.stages import StageFunc
from ..settings import RunSettings, did_you_mean, refuse_rollbacks_without_checkpoints
from .compat import TRLTrainer
from .defaults import starts_as_identity
from .rewards import RewardShaped

_RATE = re.compile("dropout|layerdrop|jitter")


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

    def has_stages(self, settings: RunSettings, train_dataset: Dataset | IterableDataset | None) -> bool:
        columns = getattr(train_dataset, "column_names", None) or ()
        return self.keeps_ledger(settings) and bool(self.stage_func or settings.hint_column or "stages" in columns)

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
            if idle_level := level_without_effect(Objective.of(args)):
                warnings.warn("{} To make it differ from GRPO, {}".format(*idle_level), stacklevel=3)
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
        }
        if (idle := [name for name, value in given.items() if value is not None]) and not self.keeps_ledger(settings):
            warnings.warn(
                f"{', '.join(idle)} will have no effect on training: that takes group_routing=True, a train_dataset, "
                "and a prompt_selection other than 'uniform'.",
                stacklevel=3,
            )

    def describe_run(self, trainer: TRLTrainer, settings: RunSettings) -> RunFacts:
        samplers = {
            "rollout_func": trainer.rollout_func is not None,
            "vLLM": trainer.use_vllm,
            "continuous batching": trainer.use_transformers_continuous_batching,
            "generate": True,
        }
        args, names = trainer.args, [get_callable_name(function) for function in self.behavior_funcs]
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
            model_name=getattr(trainer.model, "name_or_path", ""),
            has_images=bool(trainer._is_vlm),
            max_completion_length=args.max_completion_length,
            group_size=trainer.num_generations,
            batch_size=args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size,
            context_length=_context_length(trainer.model.config.get_text_config()),
            tool_names=[tool.__name__ for tool in trainer.tools],
            dropped_tokens=_dropped_tokens(trainer._tokenizer, trainer.eos_token_ids),
            reference="adapter off"
            if trainer.ref_model is None
            else "sharded model"
            if trainer._is_sharded
            else "model",
        )


def _context_length(config: Any) -> int | None:
    length, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None) or {}
    # Scaled rotary positions reach past the declared length, unless that already counts them.
    stretched = (rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or length or 0)
    return int(max(length, stretched)) if length else None


def _dropped_tokens(tokenizer: PreTrainedTokenizerBase, eos_token_ids: list[int]) -> dict[int, str]:
    structural = {*eos_token_ids, tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
    added = getattr(tokenizer, "added_tokens_decoder", {})
    return {index: token.content for index, token in added.items() if token.special and index not in structural}


def apply_repairs(trainer: TRLTrainer, settings: RunSettings) -> None:
    if settings.score_with_positions and trainer._is_vlm:
        raise ValueError(
            "score_with_positions cannot work with a vision-language model, which places positions itself."
        )
    if settings.disable_all_dropout:
        _disable_dropout(trainer.model)
    if settings.reference_from_policy and trainer.ref_model is None:
        adapters: Any = trainer.model.peft_config
        if "ref" not in adapters and not starts_as_identity(adapters["default"]):
            raise ValueError(
                "reference_from_policy cannot work with a peft_config whose adapter changes the model from the start. "
                "Call peft.get_peft_model yourself and pass the result: TRL then copies the adapter as the reference."
            )
    copies_policy = settings.reference_from_policy or (settings.beta_is_chosen and not trainer._is_sharded)
    if copies_policy and trainer.ref_model is not None:
        if trainer._is_sharded:
            raise ValueError(
                "reference_from_policy cannot work with FSDP or DeepSpeed, which have already sharded the reference. "
                "Save the policy and pass its folder instead."
            )
        trainer.accelerator.unwrap_model(trainer.ref_model).load_state_dict(trainer.model.state_dict())


def _disable_dropout(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        # Other layers keep a rate as a plain number, or read it from their config at each pass.
        for name in _rates_in(module):
            setattr(module, name, 0.0)
        if not isinstance(module, PreTrainedModel) and _rates_in(config := vars(module).get("config")):
            vars(module)["config"] = _WithoutRates(config)


def _rates_in(owner: object) -> list[str]:
    numbers = {name: value for name, value in getattr(owner, "__dict__", {}).items() if isinstance(value, float)}
    return [name for name, value in numbers.items() if value and _RATE.search(name)]


class _WithoutRates:
    """A layer's view of the config. The config itself is saved with the model, so it stays as it was."""

    def __init__(self, config: Any) -> None:
        vars(self).update(dict.fromkeys(_rates_in(config), 0.0), _config=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_config"), name)
