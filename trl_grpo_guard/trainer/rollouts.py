"""One round of generation and reward scoring by TRL, and what the guard notes about it on the way."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from trl import GRPOTrainer

from ..learned.answers import ANSWER_COLUMNS, answer_of
from ..monitor.errors import InputError, attempt
from ..monitor.monitor import Monitor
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
from ..ratio.rollout_output import validate_rollout
from ..rewards import name_of
from ..routing import batches
from ..routing.assembly import Round
from ..routing.batches import Batch
from ..routing.groups import route_groups, success_column, weighted_total
from . import compat, scoring
from .arguments import AddedArguments
from .compat import TRLTrainer, patched
from .distributed import Ranks, exchange, own_randomness
from .rewards import RewardCalls, call_for_scores, call_function, reward_arguments, unscored
from .sampler import SamplerCapture
from .slices import Slices
from .tokens import Generated, RowFacts, inspect_rows

_GENERATION = "_generate_and_score_completions"
# Runs an action of the guard's from inside TRL's code. It may hold back an error, and return `None`.
Contain = Callable[[Callable[[], Any]], Any]


def _uncontained(action: Callable[[], Any]) -> Any:
    return action()


@dataclass
class Trace:
    """Notes what passes through TRL during one round of this rank's rows."""

    group_size: int
    capture: SamplerCapture | None = None  # records the log-probs of `generate`
    skip_scoring: bool = False  # leave out TRL's passes through the policy and the reference
    grade: Callable[[dict[str, Any]], None] | None = None  # called in place of the reward functions
    errors: list[str] | None = None  # where given, a reward function's exception is put here and not raised
    contain: Contain = _uncontained
    generated: Generated | None = None
    arguments: dict[str, Any] = field(default_factory=dict)  # of the reward functions
    rewards: np.ndarray | None = None  # (groups, rollouts, functions) of all ranks, NaN where unscored
    non_finite: np.ndarray | None = None  # where a function returned inf or NaN
    seconds: list[float] = field(default_factory=list)  # that each reward function took
    phases: list[float] = field(default_factory=lambda: [0.0, 0.0])  # seconds of sampling, and of all rewards
    _has_added_logps: bool = False

    @property
    def skips_this_pass(self) -> bool:
        """TRL scores with the policy and the reference after it has generated, and before it calls the rewards."""
        return self.skip_scoring and self.generated is not None and not self.arguments

    def record_turn(self, generate_turn: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        """Return the turn with the sampler's log-probs, so that TRL's tool loop joins them as it does vLLM's."""
        capture = self.capture
        if capture is None:
            return generate_turn()
        with ExitStack() as recording:
            recorder = self.contain(lambda: recording.enter_context(capture.recording(self.contain)))
            turn = generate_turn()
        completion_ids, logps, *rest = turn
        if logps is not None:  # A subclass has a sampler of its own.
            return turn
        self._has_added_logps = True
        logps = recorder and self.contain(lambda: recorder.logps(completion_ids))
        return completion_ids, logps or [[math.nan] * len(ids) for ids in completion_ids], *rest

    def note_completions(self, generate: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        start = time.perf_counter()
        generated = generate()
        self.phases[0] += time.perf_counter() - start
        self.generated = self.contain(lambda: Generated.of(generated))
        if not self._has_added_logps:
            return generated
        # TRL must not see them: `off_policy_mask_threshold` would use them, and training would change.
        return (*generated[: compat.SAMPLER_LOGPS], None, *generated[compat.SAMPLER_LOGPS + 1 :])

    def score_rewards(self, trainer: GRPOTrainer, calculate: Callable[[], Tensor], call: Sequence[Any]) -> Tensor:
        """Return the rewards of all ranks, in which what is not finite is unscored.

        `call` are the rows, prompts, completions and ids that `calculate` will score.
        """
        self.arguments = self.contain(lambda: reward_arguments(trainer, *call)) or {}
        rows, ranks = len(call[0]), trainer.accelerator.num_processes
        if self.grade is not None:
            self.grade(self.arguments)
            return torch.zeros(rows * ranks, len(trainer.reward_funcs), device=trainer.accelerator.device)
        calls = RewardCalls(trainer.reward_funcs, self.errors)
        start = time.perf_counter()
        with patched(trainer, reward_funcs=calls.wrapped()):
            rewards = calculate()
        self.phases[1] += time.perf_counter() - start
        self.seconds = calls.seconds
        # All ranks have the same rewards, so they agree on whether there are flags to exchange.
        flags = [] if rewards.isfinite().all() else exchange(self.contain(partial(calls.flags, rows)), ranks)
        scored = self.contain(lambda: self._without_the_unscored(rewards, flags, trainer.reward_weights.tolist()))
        return rewards.masked_fill(rewards.isinf(), math.nan) if scored is None else scored

    def _without_the_unscored(self, rewards: Tensor, flags: list[np.ndarray], weights: list[float]) -> Tensor:
        grouped = rewards.detach().cpu().numpy().astype(float).reshape(-1, self.group_size, rewards.size(1))
        self.rewards, self.non_finite = grouped, np.isinf(grouped)
        if not flags:
            return rewards
        non_finite, failed = np.moveaxis(np.concatenate(flags).reshape(*grouped.shape, 2), 3, 0)
        self.non_finite = (self.non_finite | non_finite) & ~failed
        dropped = unscored(grouped, self.non_finite, failed, weights)
        self.rewards = np.where(dropped, np.nan, grouped)
        return rewards.masked_fill(torch.from_numpy(dropped).view(rewards.shape).to(rewards.device), math.nan)


def validated(rollout_func: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """`rollout_func`, with a clear error for output that TRL would fail on or misread."""
    if rollout_func is None:
        return None

    def roll_out(prompts: list[Any], trainer: GRPOTrainer) -> Any:
        count = len(prompts)  # It may change the list.
        output = rollout_func(prompts, trainer)
        validate_rollout(output, count)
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
    """The trainer, as the `Policy` that `routing/assembly.py` samples from and scores with."""

    trainer: TRLTrainer
    facts: RunFacts
    added: AddedArguments
    ranks: Ranks
    watch: Monitor

    def __post_init__(self) -> None:
        self._success_column = success_column(self.facts.settings, self.facts.reward_names)
        settings, missing = self.facts.settings, self.trainer._missing_parts
        self._wants_logps = (settings.ratio_audit or bool(settings.sampler_correction)) and compat.LOSS not in missing
        self.capture = SamplerCapture(self.trainer.model, self.trainer.args)
        self._earlier: list[Any] = []
        self.given_prompts: dict[tuple[int, int], Any] = {}  # by the hashes of what `rollout_func` returned for them
        overriding = compat.overriding_classes(type(self.trainer), _GENERATION)
        self._other_generator = overriding[0].__name__ if overriding else compat.replacement()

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
        batch = self.trainer._roll_out(rows, trace)
        if not model.training:  # A reward function left it so, and TRL would take a refill for an evaluation.
            model.train()
        return self.describe(batch, trace)

    def new_trace(self, skip_scoring: bool = False, contain: Contain = _uncontained) -> Trace:
        captures = self._wants_logps and self.facts.sampler == "generate" and self.capture.can_attach
        return Trace(self.trainer.num_generations, self.capture if captures else None, skip_scoring, contain=contain)

    def why_not_watched(self) -> str:
        """For a round in which nothing was noted. A setting that needs the rollouts is refused."""
        reason = f"{self._other_generator or 'This trainer'} generates without _generate and _calculate_rewards"
        self.added.refuse_without(self.trainer, compat.ROLLOUTS, reason)
        return reason

    def describe(self, batch: Batch, trace: Trace) -> Round:
        """What TRL generated and scored, over all ranks. The guard's own columns are added to `batch`."""
        trainer, settings, ranks = self.trainer, self.facts.settings, self.ranks
        if trace.generated is None or trace.rewards is None:
            raise InputError(self.why_not_watched())

        prompts = trace.arguments["prompts"]
        width = max(batch["completion_ids"].size(1), *map(len, trace.generated.completion_ids))
        row_facts, masks, sampler_logps = inspect_rows(
            trainer, self.facts, trace.generated, width, prompts, self._earlier
        )
        if self.facts.sampler == "rollout_func":
            self._earlier = prompts[:: trainer.num_generations]
            self.given_prompts |= {
                (row.prompt_hash, row.completion_hash): prompt for row, prompt in zip(row_facts, prompts, strict=True)
            }
        steps = self._step_rewards(trace.arguments, masks)
        answers = self._answers(trace.arguments)
        facts, behaviors, slices, summaries = self._gather(row_facts, trace.arguments, steps, any(answers))
        step_mean, step_std, steps_differ = group_step_statistics(summaries)
        least_std = settings.min_group_std if settings.group_routing else 0
        steps_vary = steps_differ & (step_std > 0) & (step_std >= least_std) & (settings.step_reward_weight > 0)
        rollouts = self._rollouts(trace, facts, behaviors, steps_vary)
        rollouts.slices = self.slices.labels(slices[:, 0]) if self.slices else []
        rollouts.answers = [""] * len(rollouts.routes)
        if facts["has_answers"].any():  # Most runs have none, and are spared this exchange.
            rollouts.answers = [answer for part in ranks.objects(answers) for answer in part]
        rollout_fields = tuple(trace.generated.extra_fields or ())
        played = Round(batch, rollouts, trace.arguments, trace.seconds, rollout_fields, trace.phases)

        if self._other_generator and not self._holds_the_generated_rows(batch, trace.generated.completion_ids):
            played.has_other_rows = True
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

    def _answers(self, arguments: dict[str, Any]) -> list[str]:
        """Of each group that starts on this rank."""
        column, size = self.facts.settings.solution_column, self.trainer.num_generations
        names = [name for name in (column, *ANSWER_COLUMNS) if name in arguments]
        count = len(arguments["prompts"])
        firsts = range(-self.ranks.index * count % size, count, size)
        return [answer_of({name: arguments[name][row] for name in names}, column) for row in firsts]

    def _gather(
        self, row_facts: list[RowFacts], arguments: dict[str, Any], steps: list[Steps], has_answers: bool
    ) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray, np.ndarray]:
        """All ranks' facts, behaviours, slices and summaries of step rewards, by group, in one collective."""
        behaviors, error = self._behaviors(arguments)
        names = (*RowFacts._fields, "has_answers", "behaviors_failed")
        parts = [np.array([(*row, has_answers, error is not None) for row in row_facts], float), behaviors]
        parts.append(self.slices.indices(arguments, len(steps)))
        parts.append(np.array([summarize_steps(row) if row else [0] * STEP_SUMMARY for row in steps]))
        table = self.ranks.stack(np.hstack(parts).astype(float))
        table = table.reshape(-1, self.trainer.num_generations, table.shape[1])
        columns, behaviors, slices, summaries = np.split(table, np.cumsum([part.shape[1] for part in parts[:-1]]), 2)
        facts = dict(zip(names, np.moveaxis(columns, 2, 0), strict=True))
        if facts["behaviors_failed"].any():
            self.watch.switch_off("behavior_funcs", next(filter(None, self.ranks.objects(error))))
        return facts, behaviors, slices, summaries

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
        reshaping = self.added.reshaping_the_loss(self.facts.settings, self.trainer.importance_sampling_level)
        if reshaping:
            raise compat.cannot_work(reshaping, f"{self._other_generator} trains on other rows than it generated")
        return False

    def _step_rewards(self, arguments: dict[str, Any], masks: list[list[int]]) -> list[Steps]:
        steps: list[Steps] = [[] for _ in masks]
        arguments = arguments | {"model_masks": masks, "tokenizer": self.trainer._tokenizer}
        for function in self.added.step_reward_funcs:
            output = call_function(self.trainer, function, arguments)
            for row, more in zip(steps, checked_steps(output, name_of(function), masks), strict=True):
                row += more
        return steps

    def _behaviors(self, arguments: dict[str, Any]) -> tuple[np.ndarray, str | None]:
        watched = self.added.behavior_funcs
        unknown = np.full((len(arguments["prompts"]), len(watched)), np.nan)
        if not watched or self.watch.is_off("behavior_funcs"):
            return unknown, None
        with own_randomness(self.ranks.device):
            scores, error = attempt(lambda: [call_for_scores(self.trainer, f, arguments) for f in watched])
        return (unknown if scores is None else np.stack(scores, axis=1)), error
