"""What the monitor is told of a run and of each step. Each source fills in what it knows: `None` is "not known"."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from enum import StrEnum
from numbers import Real
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from ..settings import RunSettings
from .rollouts import Rollouts

# Each field's keys, the best first. They cover TRL's trainers since its first GRPO release, and the guard's own logs.
_KEYS = {
    "reward": ("reward",),
    "reward_std": ("reward_std", "reward_group_std"),
    "tied": ("frac_reward_zero_std", "frac_zero_std_groups"),
    "length": ("completions/mean_length", "completion_length", "mean_completion_length"),
    "longest": ("completions/max_length", "max_completion_length"),
    "truncated": ("completions/clipped_ratio", "clipped_completions_ratio"),
    "entropy": ("entropy",),
    "kl": ("kl",),
    "grad_norm": ("grad_norm",),
    "learning_rate": ("learning_rate",),
    "sampler_gap": ("sampling/sampling_logp_difference/mean", "guard/ratio/sampler_gap"),
    "tool_calls": ("tools/call_frequency",),
    "tool_failures": ("tools/failure_frequency",),
    "eval_reward": ("eval_reward",),
    "eval_reward_std": ("eval_reward_std",),
}
LOGGED_KEYS = frozenset(key for keys in _KEYS.values() for key in keys)
# In a table with one row for each step, the first evaluation set has `eval_reward`, and the others this and a number.
EVALUATION_SET = "eval_reward/set_"
# The guard logs these as their largest since the last row, and these families as their latest. The rest are means.
LOGGED_AS_LARGEST = ("ratio/sampler_gap_max", "kl/max")
LOGGED_AS_LATEST = ("tokens", "tasks", "findings", "shadow", "swap", "rollback", "learning")
_HUGE = 1e100  # Beyond this, squares and sums overflow.
_REWARD_MEAN = re.compile(r"rewards/(?:(.+)/mean|([^/]+))")
# Trainers of preferences log these, and they are no scores of rollouts.
_PREFERENCE_KEYS = {"chosen", "rejected", "accuracies", "margins"}


@dataclass(frozen=True)
class Logged:
    """Means over the `steps` optimizer steps since the record before. `None` is "not logged".

    Attributes:
        steps: 0 for an evaluation, and for the last look at a run.
        rewards: The mean of each reward function, unweighted.
        tied: The share of groups whose rewards are all equal.
        truncated: The share of completions that hit the length limit.
        tool_calls: Calls for each rollout. `tool_failures` is the share of them that failed.
    """

    steps: int = 0
    reward: float | None = None
    reward_std: float | None = None
    rewards: dict[str, float] = field(default_factory=dict)
    tied: float | None = None
    length: float | None = None
    longest: float | None = None
    truncated: float | None = None
    entropy: float | None = None
    kl: float | None = None
    grad_norm: float | None = None
    learning_rate: float | None = None
    sampler_gap: float | None = None
    tool_calls: float | None = None
    tool_failures: float | None = None
    eval_reward: float | None = None
    eval_reward_std: float | None = None
    eval_prompts: float | None = None

    @classmethod
    def from_row(cls, row: Mapping[str, float], steps: int) -> "Logged":
        found: dict[str, Any] = {}
        for name, keys in _KEYS.items():
            for key in keys:
                if key in row:
                    found[name] = row[key] if not abs(row[key]) > _HUGE else math.copysign(math.inf, row[key])
                    break
        prompts = row.get("eval_runtime", 0) * row.get("eval_samples_per_second", 0)
        if 1 <= prompts < _HUGE:
            found["eval_prompts"] = round(prompts)
        rewards = reward_means(row)
        if "reward" not in found and rewards:
            found["reward"] = sum(rewards.values())
        if "guard/tasks/mastered" in row:  # Routing has chosen the rows, so TRL's means say little of the policy.
            found |= {"reward": row.get("guard/reward/dataset"), "tied": None, "reward_std": None}
        return cls(steps, rewards=rewards, **found)

    def as_row(self) -> dict[str, float]:
        row = {keys[0]: getattr(self, name) for name, keys in _KEYS.items() if getattr(self, name) is not None}
        return row | {f"rewards/{name}/mean": mean for name, mean in self.rewards.items()}


def reward_means(row: Mapping[str, float]) -> dict[str, float]:
    matches = (_REWARD_MEAN.fullmatch(key) for key in row if key.startswith("rewards/"))
    return {match[1] or match[2]: row[match[0]] for match in matches if match and match[2] not in _PREFERENCE_KEYS}


def evaluation_prefix(row: Mapping[str, Any]) -> str | None:
    """How an evaluation's keys start: `eval`, or `eval_NAME` for one of a dict of sets. `None` for any other row."""
    for ending in ("_runtime", "_loss", "_reward"):
        prefixes = [key.removesuffix(ending) for key in row if key.startswith("eval_") and key.endswith(ending)]
        prefixes = [prefix for prefix in prefixes if not prefix.startswith("eval_rewards/")]
        if prefixes:
            return min(prefixes, key=len)
    return None


def with_plain_evaluation_keys(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row of one evaluation, with `eval_NAME_reward` and its like as `eval_reward`."""
    prefix = evaluation_prefix(row)
    if prefix is None:
        return dict(row)
    return {f"eval{key.removeprefix(prefix)}" if key.startswith(f"{prefix}_") else key: row[key] for key in row}


def numbers_in(logs: Mapping[str, Any]) -> dict[str, float]:
    """The numbers among what was given to `Trainer.log`, tensors of one element included."""
    scalars = {key: value.item() if getattr(value, "ndim", None) == 0 else value for key, value in logs.items()}
    return {key: float(value) for key, value in scalars.items() if isinstance(value, Real)}


def with_current_names(row: Mapping[str, float]) -> dict[str, float]:
    """`row` under the keys that TRL logs today."""
    renamed = {old: _KEYS[name][0] for name in ("length", "longest", "truncated") for old in _KEYS[name][1:]}
    renamed |= {f"rewards/{name}": f"rewards/{name}/mean" for name in reward_means(row)}
    return {renamed.get(key, key): value for key, value in row.items()}


class Evidence(StrEnum):
    """What the records of a run hold. The value names it in the verdict, where a check lacks it."""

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
    top_entropy_quantile: float = 1.0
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
        given = {item.name: getattr(args, item.name, None) for item in fields(cls)}
        return cls(**{name: value for name, value in given.items() if value is not None})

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
    """What stays the same all through a run.

    Attributes:
        args: The trainer's config, if there is one. It is for users' checks; built-in ones read the other fields.
        objective: What the config says of it, and else the defaults.
        sampler: `generate`, `rollout_func`, `vLLM`, `continuous batching`, or `the sampler` where that is not known.
        dropped_tokens: By id, the special tokens that a model may mean as text, and that reward functions never see.
        blind_spot: Why the loss cannot be seen, where `GuardedGRPOTrainer` otherwise would.
        no_gradients: The same for the gradients.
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
    has_stages: bool = False  # or hints, in a run that uses them
    has_adapter: bool = False
    has_environments: bool = False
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
    def deciding_reward(self) -> str | None:
        """The one reward that decides success, where the user has named one."""
        return self.settings.success_reward if self.settings.success_reward in self.reward_names else None

    @property
    def weights_by_reward(self) -> dict[str, float]:
        """In the order of the functions, with their names made distinct: two lambdas share one."""
        names = self.reward_names
        keys = (f"{name}_{index}" if names.count(name) > 1 else name for index, name in enumerate(names))
        return dict(zip(keys, self.reward_weights, strict=False))


@dataclass(frozen=True)
class Cause:
    """A confirmed reason for the gap. `effect` is the mean change in log-prob that it makes by itself."""

    code: str
    effect: float
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class GapDiagnosis:
    """The outcome of the experiments on a few rows."""

    gap: float
    remaining: float  # with every cause undone
    noise_floor: float
    causes: list[Cause]
    ruled_out: list[str]
    profile: dict[str, Any] = field(default_factory=dict)  # worst tokens; gap by position, probability and turn
    not_run: str = ""  # why there were no experiments


@dataclass(frozen=True)
class Update:
    """What the optimizer did."""

    non_finite: bool = False
    skipped: bool = False
    gradient_not_checked: str = ""  # the reason
    overflowed: bool | None = None  # where DeepSpeed or an fp16 scaler decides on a gradient that is not finite
    changed_share: float | None = None  # of sampled weights that had a gradient
    saved_batch: str | None = None
    non_finite_weights: float = 0.0  # their share, after the update
    had_old_gradient: bool = False  # left over from the step before
    moved_between: float = 0.0  # how far the weights moved since the update before, as a multiple of that update
    trainable: int | None = None  # tensors of the model
    optimized: int | None = None  # those of them that the optimizer holds


@dataclass(frozen=True)
class Agreement:
    """What the gradient of a fresh batch says of the updates since the fresh batch before."""

    drop: float  # of the loss, to first order, by the gradient as it was clipped
    distance: float  # the root mean square change of a weight
    rates: float  # the sum of those updates' learning rates
    peak: float  # of the learning rate's schedule
    is_late: bool = False  # The batch before tied, and the weights have stood still since.
    momentum: float = 0.9  # the optimizer's


@dataclass(frozen=True)
class Direction:
    """How the gradient of the loss orders the rollouts within groups."""

    agreement: float  # 1 where that is as their rewards do, and −1 where it is the other way round
    groups: float


@dataclass(frozen=True)
class ShadowResult:
    scores: np.ndarray  # one for each shadow prompt
    failed_samples: list[dict[str, Any]]


@dataclass(frozen=True)
class SwapResult:
    """One batch's completions, each scored against its own row and against another. NaN is unscored."""

    own: np.ndarray  # (rollouts, functions)
    swapped: np.ndarray
    is_control: np.ndarray  # (rollouts,), where the other row is its own once more
    has_answers: bool  # whether the rows have a column that looks like one
    answer_differs: np.ndarray  # (rollouts,), where the two rows surely want different answers
    left_out: str  # why some rewards could not be swapped, if so
    sample: Callable[[int], dict[str, Any]]


@dataclass(frozen=True)
class KLEvidence:
    """The KL from the reference, as means over the step's tokens."""

    value: float  # after `kl_clamp`
    bulk: float  # uncapped, of all tokens but the spikes
    excess: float  # what the spikes add to that
    spikes: int
    largest: float
    beta: float


@dataclass(frozen=True)
class LossEvidence:
    """What the forward passes of the loss showed."""

    tokens: int
    approx_kl: float = 0.0  # from the policy that sampled the batch
    clipped: float = 0.0
    kl: KLEvidence | None = None
    correction: tuple[np.ndarray, np.ndarray] | None = None  # by length: the rows, and the weight that they keep
    filler: tuple[int, float] | None = None  # trained tokens that no sampler chose: their count and mean log-prob
    has_advantages: bool = True
    stops: tuple[int, int] = (0, 0)  # trained rows that hold a stop token, and those in which one is trained


class GivenUp(NamedTuple):
    """A stage or hint that had no success in so many tries. With no `task`, those of all rows."""

    task: str | None
    tries: int


@dataclass(frozen=True)
class RoutingEvidence:
    passed_over: dict[str, int]  # rows not drawn as the real task: mastered, unsolved
    newly_blocked: list[str]
    blocked: int
    rows_left_out: int = 0  # came up in the dataset's order, and were drawn in no form
    given_up: list[GivenUp] = field(default_factory=list)


@dataclass(frozen=True)
class TeachingEvidence:
    solutions: int  # in this step's update
    is_improving: bool = False  # Most batches are solutions alone, and their loss is falling.
    taught: int = 0  # in the whole run
    rejected: int = 0
    rejection: dict[str, Any] | None = None  # one of this step: its "sample", and its "fault" unless that is its score
    lengths: tuple[float, float] | None = None  # of this step's solutions, and of the model's tries at their rows


@dataclass
class StepRecord:
    """What a check sees. The public fields are those down to `run`.

    Attributes:
        step: The optimizer step, counted from 1.
        final: Whether the run ends here.
        metrics: This step's `guard/` metrics, without the prefix. What a check adds is logged too.
        rollouts: The groups generated for this step, or `None` when it sampled none or there are only logs.
        run: The settings, and the names of the reward and behaviour functions.
    """

    step: int
    final: bool
    metrics: dict[str, float]
    rollouts: Rollouts | None
    run: RunFacts
    logged: Logged = field(default_factory=Logged)
    loss: LossEvidence | None = None  # None when no token of the model's own was trained
    diagnosis: GapDiagnosis | None = None
    reference_gap: tuple[float, float] | None = None  # before any update: the gap, and its noise floor
    update: Update | None = None  # None when only diagnosing
    agreements: list[Agreement] = field(default_factory=list)  # one for each fresh batch since the record before
    direction: Direction | None = None
    shadow: ShadowResult | None = None
    swap: SwapResult | None = None
    routing: RoutingEvidence | None = None  # with a ledger
    teaching: TeachingEvidence | None = None  # with solutions
    seconds: list[float] | None = None  # the whole step, then each reward function
    reference_changed: bool = False  # over a resume
    # An experiment: how likely the policy now finds the well-rewarded rollouts of a step, as a share of then.
    recall: Callable[[int], float | None] | None = None

    @property
    def groups(self) -> float:
        """How many groups it tells of. Where that is not known, the fewest that there can be."""
        if self.rollouts is not None:
            return len(self.rollouts.routes)
        return self.logged.steps * (self.run.groups_per_step or 1)

    @property
    def passed_over(self) -> dict[str, int]:
        return self.routing.passed_over if self.routing else {}

    @property
    def has_help(self) -> bool:
        """Whether the update also trains on stages, hints, solutions or earlier successes."""
        rollouts = self.rollouts
        has_stages = rollouts is not None and "train" in rollouts.routes[rollouts.kinds == "stage"]
        return bool(has_stages or (self.teaching and self.teaching.solutions) or self.metrics.get("routing/rehearsed"))

    def is_due(self, every: int) -> bool:
        """Periodic checks also run at the first step and the last, so that a short run gets a verdict."""
        before = self.step - self.logged.steps
        return self.final or (before < self.step and (before == 0 or before // every < self.step // every))
