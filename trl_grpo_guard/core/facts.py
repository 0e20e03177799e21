"""What stays the same all through a run. An adapter fills in what it knows, and `None` is "not known"."""

from dataclasses import dataclass, field, fields
from enum import Enum
from pathlib import Path
from typing import Any, Literal, Protocol

from .settings import RunSettings


class Evidence(Enum):
    """What an adapter can put into a record. The value says so to a user whose adapter cannot."""

    LOGS = "the logged means"
    ROLLOUTS = "each rollout's reward"
    LOG_PROBS = "the sampler's and the trainer's log-probs"
    MODEL = "GuardedGRPOTrainer"


class Checkpoints(Protocol):
    def own(self) -> dict[int, Path]:
        """Those that exist, by step."""

    def newest_until(self, step: int) -> Path | None:
        """The newest that exists of those saved at that step or before."""

    def whole_until(self, step: int) -> tuple[int, Path] | None:
        """The same among those that can be resumed, with its step. This reads them through."""

    def plan_last_save(self, step: int, good_until: int, is_sound: bool) -> Path | None:
        """Where a run that stops now is saved, if anywhere. Weights that are not known to be sound go aside."""


@dataclass(frozen=True)
class Objective:
    """How the trainer turns rewards into a loss, by the names and the defaults of `GRPOConfig`."""

    loss_type: str = "dapo"
    importance_sampling_level: str = "token"
    epsilon: float = 0.2
    epsilon_high: float | None = None
    beta: float = 0.0
    entropy_coef: float = 0.0
    max_grad_norm: float = 1.0
    scale_rewards: str = "group"
    multi_objective_aggregation: str = "sum_then_normalize"
    mask_truncated_completions: bool = False
    vllm_importance_sampling_mode: str = "sequence_mask"
    use_vllm: bool = False
    vllm_importance_sampling_correction: bool = True
    num_iterations: int = 1
    steps_per_generation: int = 1
    gradient_accumulation_steps: int = 1

    @classmethod
    def of(cls, args: object) -> "Objective":
        return cls(
            **{item.name: value for item in fields(cls) if (value := getattr(args, item.name, None)) is not None}
        )

    @property
    def micro_steps_per_batch(self) -> int:
        return self.steps_per_generation * self.num_iterations

    @property
    def reuses_batches(self) -> bool:
        """Whether any rollout is trained on after the policy that sampled it was updated."""
        return self.gradient_accumulation_steps % self.micro_steps_per_batch != 0

    @property
    def corrects_vllm(self) -> bool:
        return self.use_vllm and self.vllm_importance_sampling_correction

    @property
    def scales_by_batch(self) -> bool:
        return self.scale_rewards == "batch" or self.multi_objective_aggregation == "normalize_then_sum"

    @property
    def scales_by_group(self) -> bool:
        return self.scale_rewards == "group" or self.multi_objective_aggregation == "normalize_then_sum"


@dataclass
class RunFacts:
    """Attributes:
    args: The trainer's config, if there is one. It is for users' checks; built-in ones read the other fields.
    objective: What the config says of it, and else the defaults.
    sampler: `generate`, `rollout_func`, `vLLM`, `continuous batching`, or `the sampler` where that is not known.
    dropped_tokens: By id, the special tokens that a model may mean as text, and that reward functions never see.
    blind_spot: Why the loss cannot be seen, where the adapter otherwise sees it. `no_gradients` is the same for those.
    batch_size: The rollouts in one update, on all ranks.
    """

    evidence: frozenset[Evidence] = frozenset({Evidence.LOGS})
    args: Any = None
    settings: RunSettings = field(default_factory=RunSettings)
    objective: Objective = Objective()
    reward_names: list[str] = field(default_factory=list)
    reward_weights: list[float] = field(default_factory=list)
    behavior_names: list[str] = field(default_factory=list)
    sampler: str = "the sampler"
    has_shadow: bool = False
    has_images: bool = False  # The text of a prompt is then not all of it.
    max_completion_length: int | None = None
    group_size: int | None = None
    groups_per_step: float | None = None
    batch_size: int | None = None
    planned_steps: int | None = None
    context_length: int | None = None
    tool_names: list[str] = field(default_factory=list)
    dropped_tokens: dict[int, str] = field(default_factory=dict)
    checkpoints: Checkpoints | None = None
    blind_spot: str = ""
    model_name: str = ""
    no_gradients: str = ""
    reference: Literal["model", "sharded model", "adapter off"] = "model"

    @property
    def weights_by_reward(self) -> dict[str, float]:
        """In the order of the functions, with their names made distinct: two lambdas share one."""
        names = self.reward_names
        keys = (f"{name}_{index}" if names.count(name) > 1 else name for index, name in enumerate(names))
        return dict(zip(keys, self.reward_weights, strict=False))
