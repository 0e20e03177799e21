"""What one optimizer step did, gathered from all ranks. Every rank holds the same record and decides from it.

Shapes: G groups, N rollouts a group, F reward functions, B behaviour functions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from .settings import GuardSettings

ROUTES = ("train", "mastered", "unsolved", "blocked", "unscored")
_SAMPLE_CHARACTERS = 2000


@dataclass
class Rollouts:
    """The groups generated for one step, routed-out ones included. NaN means unscored."""

    rewards: np.ndarray  # (G, N, F), unweighted
    total: np.ndarray  # (G, N), the weighted sum
    score: np.ndarray  # (G, N), the reward that decides success
    behaviors: np.ndarray  # (G, N, B)
    lengths: np.ndarray  # (G, N), the model's own tokens
    truncated: np.ndarray  # (G, N)
    prompts: list[Any]  # G × N, row by row
    completions: list[Any]  # G × N
    routes: np.ndarray  # (G,), of ROUTES
    kinds: np.ndarray  # (G,): fresh, stage, review or retry
    tasks: list[str]  # G ledger names, empty strings with no ledger
    non_finite: np.ndarray  # (G, N, F), where a function returned inf or NaN
    steps_vary: np.ndarray  # (G,), whether step rewards differ between rollouts
    trained_tokens: np.ndarray  # (G, N)
    padding_tokens: np.ndarray  # (G, N), trained padding
    foreign_tokens: np.ndarray  # (G, N), trained although the rollout's own mask excludes them
    double_bos: np.ndarray  # (G, N)
    prompt_hashes: np.ndarray  # (G, N)
    completion_hashes: np.ndarray  # (G, N)

    @classmethod
    def concatenate(cls, parts: Sequence["Rollouts"]) -> "Rollouts":
        def join(values: list[Any]) -> Any:
            return [x for part in values for x in part] if isinstance(values[0], list) else np.concatenate(values)

        return cls(**{item.name: join([getattr(part, item.name) for part in parts]) for item in fields(cls)})

    def sample(self, group: int, rollout: int = 0) -> dict[str, Any]:
        """One rollout, in the form of `evidence["samples"]`."""
        row = group * self.total.shape[1] + rollout
        return as_sample(self.prompts[row], self.completions[row], reward=self.total[group, rollout])

    def samples_where(self, flagged: np.ndarray, most: int = 2) -> list[dict[str, Any]]:
        return [self.sample(group, rollout) for group, rollout in np.argwhere(flagged)[:most]]


def as_sample(prompt: Any, completion: Any, **scores: float) -> dict[str, Any]:
    return {
        "prompt": _text(prompt)[-_SAMPLE_CHARACTERS:],
        "completion": _text(completion)[:_SAMPLE_CHARACTERS],
    } | scores


def _text(turns: Any) -> str:
    if isinstance(turns, str):
        return turns
    lines = []
    for message in turns:
        content = message.get("content") or ""
        if isinstance(content, list):
            content = " ".join(part.get("text") or f"[{part.get('type')}]" for part in content)
        calls = "".join(f" {call.get('name')}({call.get('arguments')})" for call in tool_calls([message]))
        lines.append(f"{message.get('role')}: {content}{calls}")
    return "\n".join(lines)


def tool_calls(completion: Any) -> list[dict[str, Any]]:
    """The `name` and `arguments` of each call in a completion."""
    messages = [] if isinstance(completion, str) else completion
    return [call.get("function", call) for message in messages for call in message.get("tool_calls") or []]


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
    changed_share: float | None = None  # of sampled weights that had a gradient
    saved_batch: str | None = None


@dataclass(frozen=True)
class ShadowResult:
    scores: np.ndarray  # one for each shadow prompt
    failed_samples: list[dict[str, Any]]


@dataclass(frozen=True)
class Run:
    """What stays the same all through a run."""

    args: Any  # the `GRPOConfig`
    settings: GuardSettings
    reward_names: list[str]
    reward_weights: list[float]
    behavior_names: list[str] = field(default_factory=list)
    sampler: str = "generate"  # or rollout_func, vLLM, continuous batching
    has_shadow: bool = False

    @property
    def reuses_batches(self) -> bool:
        """Whether any rollout is trained on after the policy that sampled it was updated."""
        args = self.args
        return args.gradient_accumulation_steps % (args.steps_per_generation * args.num_iterations) != 0


@dataclass
class StepRecord:
    """What a check sees. The public fields are those down to `run`.

    Attributes:
        step: The optimizer step, counted from 1.
        final: Whether the run ends here.
        metrics: This step's `guard/` metrics, without the prefix. What a check adds is logged too.
        rollouts: The groups generated for this step, or `None` when it reuses earlier ones.
        run: The settings, and the names of the reward and behaviour functions.
    """

    step: int
    final: bool
    metrics: dict[str, float]
    rollouts: Rollouts | None
    run: Run
    totals: dict[str, Any] = field(default_factory=dict)  # sums over the step's tokens
    entropy: float | None = None
    diagnosis: GapDiagnosis | None = None
    reference_gap: tuple[float, float] | None = None  # before any update: the gap, and its noise floor
    update: Update | None = None  # None when only diagnosing
    shadow: ShadowResult | None = None
    passed_over: dict[str, int] = field(default_factory=dict)  # rows not drawn as the real task: mastered, unsolved
    newly_blocked: list[str] = field(default_factory=list)
    open_codes: frozenset[str] = frozenset()

    def is_due(self, every: int) -> bool:
        """Periodic checks also run at the first step and the last, so that a short run gets a verdict."""
        return self.step == 1 or self.final or self.step % every == 0
