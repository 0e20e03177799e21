"""One round of generation and reward scoring by TRL, and what the guard notes about it on the way."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from trl import GRPOTrainer
from trl.trainer.utils import get_callable_name

from ..checks.metrics import AnswerReader
from ..monitor.errors import DeferredError, Failures, InputError, attempt
from ..monitor.records import RunFacts
from ..monitor.rollouts import Rollouts, TokenFacts
from ..objective.advantages import (
    STEP_SUMMARY,
    Steps,
    checked_steps,
    group_step_statistics,
    step_advantages,
    summarize_steps,
)
from ..ratio.masks import validate_rollout
from ..routing import batches
from ..routing.assembly import Round
from ..routing.batches import Batch
from ..routing.groups import route_groups, success_column, weighted_total
from . import compat, scoring
from .arguments import AddedArguments
from .compat import TRLTrainer, patched
from .distributed import Ranks, own_randomness
from .rewards import call_for_scores, call_function, reward_arguments, timed, unscored
from .sampler import SamplerCapture
from .slices import Slices
from .tokens import Generated, RowFacts, inspect_rows

T = TypeVar("T")
_GENERATION = "_generate_and_score_completions"


@dataclass
class Trace:
    """Notes what passes through TRL during one round of this rank's rows."""

    group_size: int
    capture: SamplerCapture | None = None  # records the log-probs of `generate`
    skip_scoring: bool = False  # leave out TRL's passes through the policy and the reference
    grade: Callable[[dict[str, Any]], None] | None = None  # called in place of the reward functions
    errors: list[str] | None = None  # where given, a reward function's exception is put here and not raised
    deferred: DeferredError | None = None  # the same for the guard's own, so that TRL can finish on every rank
    generated: Generated | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    rewards: np.ndarray | None = None  # (groups, rollouts, functions) of all ranks, NaN where unscored
    seconds: list[float] = field(default_factory=list)  # that each reward function took
    non_finite: np.ndarray | None = None

    @property
    def skips_this_pass(self) -> bool:
        """TRL scores with the policy and the reference after it has generated, and before it calls the rewards."""
        return self.skip_scoring and self.generated is not None and not self.arguments

    def generate_turn(self, by_trl: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        if (capture := self.capture) is None:
            return by_trl()
        with ExitStack() as recording:
            recorder = self._note(lambda: recording.enter_context(capture.recording(self._note)))
            completion_ids, _, *rest = by_trl()
        logps = recorder and self._note(lambda: recorder.logps(completion_ids))
        # TRL's tool loop joins the turns.
        return completion_ids, logps or [[math.nan] * len(ids) for ids in completion_ids], *rest

    def generate(self, generate: Callable[..., tuple[Any, ...]], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        output = generate(*args, **kwargs)
        self.generated = self._note(lambda: Generated.of(output))
        # TRL must not see captured log-probs: `off_policy_mask_threshold` would use them, and training would change.
        return (*output[:4], None, *output[5:]) if self.capture else output

    def score_rewards(self, trainer: GRPOTrainer, calculate: Callable[..., torch.Tensor], *call: Any) -> torch.Tensor:
        """Run `_calculate_rewards`, and return rewards in which what is not finite is unscored."""
        self.arguments = self._note(lambda: reward_arguments(trainer, *call)) or {}
        count = len(trainer.reward_funcs)
        if self.grade is not None:
            self.grade(self.arguments)
            rows = len(call[0]) * trainer.accelerator.num_processes
            return torch.zeros(rows, count, device=trainer.accelerator.device)
        self.seconds = [0.0] * count
        marking = self._note(lambda: timed(trainer.reward_funcs, self.seconds, self.errors))
        with patched(trainer, reward_funcs=marking or trainer.reward_funcs):
            rewards = calculate(*call)
        scored = self._note(lambda: self._without_the_unscored(rewards, trainer.reward_weights.tolist()))
        return rewards.masked_fill(rewards.isinf(), math.nan) if scored is None else scored

    def _without_the_unscored(self, rewards: Tensor, weights: list[float]) -> Tensor:
        grouped = rewards.detach().cpu().numpy().astype(float).reshape(-1, self.group_size, rewards.size(1))
        dropped = unscored(grouped, weights)
        self.rewards, self.non_finite = np.where(dropped, np.nan, grouped), np.isposinf(grouped)
        if not dropped.any():
            return rewards
        return rewards.masked_fill(torch.from_numpy(dropped).view(rewards.shape).to(rewards.device), math.nan)

    def _note(self, action: Callable[[], T]) -> T | None:
        return action() if self.deferred is None else self.deferred.run(action)


def generate(trainer: TRLTrainer, rows: list[dict[str, Any]], trace: Trace) -> Batch:
    """TRL's own batch. The methods are wrapped on the instance, so that the trace sees what a subclass returns."""
    with patched(
        trainer,
        _trace=trace,
        _generate=partial(trace.generate, trainer._generate),
        _calculate_rewards=partial(trace.score_rewards, trainer, trainer._calculate_rewards),
        rollout_func=trainer.rollout_func and _validated(trainer.rollout_func),
    ):
        return super(TRLTrainer, trainer)._generate_and_score_completions(rows)


def _validated(rollout_func: Callable[..., Any]) -> Callable[..., Any]:
    def roll_out(prompts: list[Any], trainer: GRPOTrainer) -> Any:
        count = len(prompts)
        validate_rollout(output := rollout_func(prompts, trainer), count)
        return output

    return roll_out


@contextmanager
def without_logging(trainer: GRPOTrainer, rows: int, environment_pool: dict[Any, list[Any]]) -> Iterator[None]:
    """Generate without touching TRL's logs, its token count or the environments that training uses."""

    def column() -> deque[Any]:
        return deque(maxlen=rows)

    logs = {name: defaultdict(column) if isinstance(old, dict) else column() for name, old in trainer._logs.items()}
    metrics: dict[str, Any] = {mode: defaultdict(list) for mode in trainer._metrics}
    factories: Any = trainer.environment_factories  # TRL has made a dict of it.
    for name in factories or ():
        environment_pool.setdefault(name, [])
    with (
        patched(trainer, _logs=logs, _metrics=metrics, _environment_pool=environment_pool, environments=None),
        patched(trainer.state, num_input_tokens_seen=trainer.state.num_input_tokens_seen),
    ):
        yield


@dataclass
class TRLPolicy:
    """The trainer, as the engine's `Policy`."""

    trainer: TRLTrainer
    facts: RunFacts
    added: AddedArguments
    ranks: Ranks
    failures: Failures

    def __post_init__(self) -> None:
        self._success_column = success_column(self.facts.settings, self.facts.reward_names)
        self._wants_logps = self.facts.settings.ratio_audit or self.facts.settings.sampler_correction is not None
        self.capture = SamplerCapture(self.trainer.model, self.trainer.args)
        self._answers = AnswerReader()
        self._earlier: list[Any] = []
        self.given_prompts: dict[tuple[int, int], Any] = {}  # by the hashes of what `rollout_func` returned for them
        wrapped = compat.wrapped_classes(type(self.trainer))
        self._other_generator = next((owner.__name__ for owner in wrapped if _GENERATION in vars(owner)), None)

    @cached_property
    def slices(self) -> Slices:
        """Found at the first step, where an error in that costs only the watching."""
        return Slices(self.trainer.train_dataset)

    @property
    def pad_id(self) -> int:
        return self.trainer._pad_id

    @property
    def beta(self) -> float:
        return self.trainer.beta

    @property
    def tool_names(self) -> list[str]:
        return [tool.__name__ for tool in self.trainer.tools]

    @property
    def can_score_later(self) -> bool:
        # Before 1.20, TRL works out vLLM's weights from its scores while it generates.
        args = self.trainer.args
        return not (args.use_vllm and args.vllm_importance_sampling_correction and compat.installed_trl() < (1, 20))

    def score(self, batch: Batch) -> Tensor:
        return scoring.score(self.trainer, batch)

    def score_reference(self, batch: Batch) -> Tensor:
        return scoring.score_reference(self.trainer, batch)

    def select(self, batch: Batch, rows: Sequence[int]) -> Batch:
        return scoring.select(batch, rows)

    def collate(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return self.trainer.data_collator(rows)

    def roll_out(self, rows: list[dict[str, Any]], skip_scoring: bool) -> Round:
        model, trace = self.trainer.model, self.new_trace(skip_scoring)
        batch = generate(self.trainer, rows, trace)
        if not model.training:  # A reward function left it so, and TRL would take a refill for an evaluation.
            model.train()
        return self.describe(batch, trace)

    def new_trace(self, skip_scoring: bool = False, deferred: DeferredError | None = None) -> Trace:
        capture = self.capture if self._wants_logps and self.facts.sampler == "generate" else None
        return Trace(self.trainer.num_generations, capture, skip_scoring, deferred=deferred)

    def describe(self, batch: Batch, trace: Trace) -> Round:
        """What TRL generated and scored, over all ranks. The guard's own columns are added to `batch`."""
        trainer, settings, ranks = self.trainer, self.facts.settings, self.ranks
        if trace.generated is None or trace.rewards is None:
            problem = "generates without _generate and _calculate_rewards"
            if self._other_generator:
                raise InputError(
                    f"{self._other_generator} {problem}, so it cannot be guarded. Give it a GuardCallback."
                )
            raise compat.missing_seam(f"it {problem}")

        prompts = trace.arguments["prompts"]
        width = max(batch["completion_ids"].size(1), *map(len, trace.generated.completion_ids))
        row_facts, masks, sampler_logps = inspect_rows(
            trainer, self.facts, trace.generated, width, prompts, self._earlier
        )
        answers = self._answers.read(trace.arguments, trainer.num_generations)
        row_facts = [
            row._replace(own_answer=own, answer_luck=luck) for row, (own, luck) in zip(row_facts, answers, strict=True)
        ]
        if self.facts.sampler == "rollout_func":
            self._earlier = prompts[:: trainer.num_generations]
            self.given_prompts |= {
                (row.prompt_hash, row.completion_hash): prompt for row, prompt in zip(row_facts, prompts, strict=True)
            }
        steps = self._step_rewards(trace.arguments, masks)
        facts, behaviors, slices, summaries = self._gather(row_facts, trace.arguments, steps)
        step_mean, step_std, steps_differ = group_step_statistics(summaries)
        least_std = settings.min_group_std if settings.group_routing else 0
        steps_vary = steps_differ & (step_std > 0) & (step_std >= least_std) & (settings.step_reward_weight > 0)
        rollouts = self._rollouts(trace, facts, behaviors, steps_vary)
        rollouts.slices = self.slices.labels(slices[:, 0]) if self.slices else []
        played = Round(batch, rollouts, trace.arguments, trace.seconds, tuple(trace.generated.extra_fields or ()))

        if self._other_generator and not self._holds_the_generated_rows(batch, trace.generated.completion_ids):
            return played
        if self._wants_logps:
            batch[batches.SAMPLER_LOGPS] = torch.from_numpy(sampler_logps).to(ranks.device)
        if self.added.step_reward_funcs:
            groups = np.arange(rollouts.total.size)[ranks.my_part(rollouts.total.size)] // trainer.num_generations
            credit = [
                step_advantages(row, step_mean[g], step_std[g], width) for row, g in zip(steps, groups, strict=True)
            ]
            credit_tensor = torch.tensor(np.stack(credit) * steps_vary[groups, None], dtype=torch.float32)
            batch[batches.STEP_ADVANTAGES] = credit_tensor.to(ranks.device)
        return played

    def _gather(
        self, row_facts: list[RowFacts], arguments: dict[str, Any], steps: list[Steps]
    ) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray, np.ndarray]:
        """All ranks' facts, behaviours, slices and summaries of step rewards, by group, in one collective."""
        behaviors, error = self._behaviors(arguments)
        parts = [np.array(row_facts, float), np.full((len(steps), 1), error is not None), behaviors]
        parts.append(self.slices.indices(arguments, len(steps)))
        parts.append(np.array([summarize_steps(row) if row else [0] * STEP_SUMMARY for row in steps]))
        table = self.ranks.stack(np.hstack(parts).astype(float))
        table = table.reshape(-1, self.trainer.num_generations, table.shape[1])
        facts, failed, behaviors, slices, summaries = np.split(
            table, np.cumsum([part.shape[1] for part in parts[:-1]]), 2
        )
        if failed.any():
            self.failures.switch_off("behavior_funcs", next(filter(None, self.ranks.objects(error))))
        return dict(zip(RowFacts._fields, np.moveaxis(facts, 2, 0), strict=True)), behaviors, slices, summaries

    def _rollouts(
        self, trace: Trace, facts: dict[str, np.ndarray], behaviors: np.ndarray, steps_vary: np.ndarray
    ) -> Rollouts:
        assert trace.rewards is not None and trace.non_finite is not None
        self.facts.reward_weights[:] = self.trainer.reward_weights.tolist()  # A callback may have changed them.
        total = weighted_total(trace.rewards, self.facts.reward_weights)
        score = total if self._success_column is None else trace.rewards[..., self._success_column]
        # TRL has already gathered the text, for its table of completions.
        prompts, completions = (self.trainer._latest_logs(name, total.size) for name in ("prompt", "completion"))
        return Rollouts(
            present=np.ones(total.shape, bool),
            rewards=trace.rewards,
            total=total,
            score=score,
            behaviors=behaviors,
            lengths=facts["length"],
            truncated=facts["truncated"] > 0,
            prompts=prompts,
            completions=completions,
            routes=route_groups(total, score, steps_vary, self.facts.settings),
            kinds=np.full(len(total), "fresh", object),
            tasks=[""] * len(total),
            non_finite=trace.non_finite,
            steps_vary=steps_vary,
            prompt_hashes=facts["prompt_hash"],
            completion_hashes=facts["completion_hash"],
            tokens=TokenFacts(*(facts[item.name] for item in fields(TokenFacts))),
        )

    def _holds_the_generated_rows(self, batch: Batch, generated: list[list[int]]) -> bool:
        """Another trainer may filter rows or replay old ones, and then the guard's columns would not line up."""
        rows = batch["completion_ids"].tolist()
        same = len(rows) == len(generated) and all(
            row[: len(ids)] == ids for row, ids in zip(rows, generated, strict=True)
        )
        if all(self.ranks.objects(same)):
            return True
        if reshaping := self.added.reshaping_the_loss(self.facts.settings, self.trainer.importance_sampling_level):
            raise compat.cannot_work(reshaping, str(self._other_generator), "trains on other rows than it generated")
        return False

    def _step_rewards(self, arguments: dict[str, Any], masks: list[list[int]]) -> list[Steps]:
        steps: list[Steps] = [[] for _ in masks]
        arguments = arguments | {"model_masks": masks, "tokenizer": self.trainer._tokenizer}
        for function in self.added.step_reward_funcs:
            output = call_function(self.trainer, function, arguments)
            for row, more in zip(steps, checked_steps(output, get_callable_name(function), masks), strict=True):
                row += more
        return steps

    def _behaviors(self, arguments: dict[str, Any]) -> tuple[np.ndarray, str | None]:
        watched = self.added.behavior_funcs
        unknown = np.full((len(arguments["prompts"]), len(watched)), np.nan)
        if not watched or self.failures.is_off("behavior_funcs"):
            return unknown, None
        with own_randomness(self.ranks.device):
            scores, error = attempt(lambda: [call_for_scores(self.trainer, f, arguments) for f in watched])
        return (unknown if scores is None else np.stack(scores, axis=1)), error
