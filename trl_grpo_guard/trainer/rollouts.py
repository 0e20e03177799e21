"""One round of generation and reward scoring by TRL, and what the guard notes about it on the way."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields
from functools import cache, cached_property, partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from trl import GRPOTrainer

from ..learned.answers import ANSWER_COLUMNS, answer_of
from ..monitor.errors import InputError, attempt
from ..monitor.monitor import Monitor
from ..monitor.records import RunFacts
from ..monitor.rollouts import Rollouts, TokenFacts
from ..objective.advantages import Steps, checked_steps, step_advantages, step_statistics
from ..ratio.rollout_output import (
    as_list,
    is_of_another_row,
    question_of,
    trailing_padding,
    unmasked_replies,
    validate_rollout,
)
from ..rewards import name_of
from ..routing import batches
from ..routing.assembly import Round
from ..routing.batches import Batch
from ..routing.groups import route_groups, success_column, weighted_total
from . import compat, scoring
from .arguments import AddedArguments
from .compat import TRLTrainer, patched
from .distributed import Contain, Ranks, exchange, own_randomness, uncontained
from .rewards import RewardCalls, Seconds, call_for_scores, call_function, reward_arguments, unscored
from .sampler import SamplerCapture
from .slices import Slices

_HASH_RANGE = 2**52  # The arrays of `Rollouts` are of float64.


@dataclass(frozen=True)
class Generated:
    """What TRL's `_generate` returned for this rank's rows, before any reward function could change it."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    masks: list[list[int]] | None  # 1 on the model's own tokens
    logps: list[list[float | None]] | None
    extra_fields: dict[str, Any]

    @classmethod
    def of(cls, output: tuple[Any, ...]) -> "Generated":
        def copied(rows: Any) -> Any:
            return None if rows is None else [as_list(row) for row in rows]

        places = (compat.PROMPT_IDS, compat.COMPLETION_IDS, compat.TOOL_MASK, compat.SAMPLER_LOGPS)
        prompt_ids, completion_ids, masks, logps = (copied(output[place]) for place in places)
        return cls(prompt_ids, completion_ids, masks, logps, compat.extra_fields(output))


@dataclass
class Trace:
    """Notes what passes through TRL during one round of this rank's rows."""

    capture: SamplerCapture | None = None  # records the log-probs of `generate`
    skip_scoring: bool = False  # leave out TRL's passes through the policy and the reference
    grade: Callable[[dict[str, Any]], None] | None = None  # called in place of the reward functions
    errors: list[str] | None = None  # where given, a reward function's exception is put here and not raised
    contain: Contain = uncontained
    seconds: Seconds = field(default_factory=lambda: defaultdict(float))  # which this round adds to
    generated: Generated | None = None
    arguments: dict[str, Any] = field(default_factory=dict)  # of the reward functions
    rewards: np.ndarray | None = None  # (groups, rollouts, functions) of all ranks, NaN where unscored
    non_finite: np.ndarray | None = None  # where a function returned inf or NaN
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
        self.seconds["sampling"] += time.perf_counter() - start
        self.generated = self.contain(lambda: Generated.of(generated))
        if not self._has_added_logps:
            return generated
        # TRL must not see them: `off_policy_mask_threshold` would use them, and training would change.
        return (*generated[: compat.SAMPLER_LOGPS], None, *generated[compat.SAMPLER_LOGPS + 1 :])

    def score_rewards(self, trainer: TRLTrainer, calculate: Callable[[], Tensor], call: Sequence[Any]) -> Tensor:
        """Return the rewards of all ranks, in which what is not finite is unscored.

        `call` are the rows, prompts, completions and ids that `calculate` will score.
        """
        self.arguments = self.contain(lambda: reward_arguments(trainer, *call)) or {}
        rows, ranks = len(call[0]), trainer.accelerator.num_processes
        if self.grade is not None:
            self.grade(self.arguments)
            return torch.zeros(rows * ranks, len(trainer.reward_funcs), device=trainer.accelerator.device)
        calls = RewardCalls(trainer.reward_funcs, self.errors, self.seconds)
        start = time.perf_counter()
        with patched(trainer, reward_funcs=calls.wrapped()):
            rewards = calculate()
        self.seconds["rewards"] += time.perf_counter() - start
        # All ranks have the same rewards, so they agree on whether there are flags to exchange.
        flags = [] if rewards.isfinite().all() else exchange(self.contain(partial(calls.flags, rows)), ranks)
        scored = self.contain(lambda: self._without_the_unscored(trainer, rewards, flags))
        return rewards.masked_fill(rewards.isinf(), math.nan) if scored is None else scored

    def _without_the_unscored(self, trainer: TRLTrainer, rewards: Tensor, flags: list[np.ndarray]) -> Tensor:
        grouped = rewards.detach().cpu().numpy().astype(float).reshape(-1, trainer.num_generations, rewards.size(1))
        self.rewards, self.non_finite = grouped, np.isinf(grouped)
        if not flags:
            return rewards
        non_finite, failed = np.moveaxis(np.concatenate(flags).reshape(*grouped.shape, 2), 3, 0)
        self.non_finite = (self.non_finite | non_finite) & ~failed
        dropped = unscored(grouped, self.non_finite, failed, trainer.reward_weights.tolist())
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
    monitor: Monitor

    def __post_init__(self) -> None:
        self._success_column = success_column(self.facts.settings, self.facts.reward_names)
        settings, missing = self.facts.settings, self.trainer._missing_parts
        self._wants_logps = (settings.ratio_audit or bool(settings.sampler_correction)) and compat.LOSS not in missing
        self.capture = SamplerCapture(self.trainer.model, self.trainer.args)
        self.seconds: Seconds = defaultdict(float)
        self._earlier: list[Any] = []  # the prompts of the round before
        self.given_prompts: dict[tuple[int, int], Any] = {}  # by the hashes of what `rollout_func` returned for them
        overriding = compat.overriding_classes(type(self.trainer), "_generate_and_score_completions")
        self._other_generator = overriding[0].__name__ if overriding else compat.replacement()
        owner = self._other_generator or "This trainer"
        self.why_nothing_is_noted = f"{owner} generates without _generate and _calculate_rewards"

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

    def new_trace(self, skip_scoring: bool = False, contain: Contain = uncontained) -> Trace:
        captures = self._wants_logps and self.facts.sampler == "generate" and self.capture.can_attach
        return Trace(self.capture if captures else None, skip_scoring, contain=contain, seconds=self.seconds)

    def describe(self, batch: Batch, trace: Trace) -> Round:
        """What TRL generated and scored, over all ranks. The guard's own columns are added to `batch`."""
        trainer, settings, ranks = self.trainer, self.facts.settings, self.ranks
        if trace.generated is None or trace.rewards is None:
            raise compat.cannot_work(trainer._reshaping or ["diagnose()"], self.why_nothing_is_noted)

        arguments, generated, size = trace.arguments, trace.generated, trainer.num_generations
        prompts = arguments["prompts"]
        width = max(batch["completion_ids"].size(1), *map(len, generated.completion_ids))
        rows, masks, sampler_logps = inspect_rows(trainer, self.facts, generated, width, prompts, self._earlier)
        if self.facts.sampler == "rollout_func":
            self._earlier = prompts[::size]
            for row, prompt in zip(rows, prompts, strict=True):
                self.given_prompts[row["prompt_hash"], row["completion_hash"]] = prompt
        steps = self._step_rewards(arguments, masks)
        behaviors, error = self._behaviors(arguments)
        group_rows = self._rows_of_groups(arguments)
        gathered = ranks.joined(
            rows=rows,
            steps=steps,
            behaviors=behaviors.tolist(),
            errors=[error] if error else [],
            answers=[answer_of(row, settings.solution_column) for row in group_rows],
            slices=[self.slices.labels(row) for row in group_rows if self.slices.columns],
            holds_the_rows=[not self._other_generator or _holds_the_rows(batch, generated.completion_ids)],
        )
        if gathered["errors"]:
            self.monitor.switch_off("behavior_funcs", gathered["errors"][0])

        step_mean, step_std = step_statistics(gathered["steps"], size)
        least_std = settings.min_group_std if settings.group_routing else 0
        steps_vary = (step_std > 0) & (step_std >= least_std) & (settings.step_reward_weight > 0)
        rollouts = self._rollouts(trace, gathered, steps_vary)
        played = Round(batch, rollouts, arguments, tuple(generated.extra_fields))
        if not all(gathered["holds_the_rows"]):
            if trainer._reshaping:
                reason = f"{self._other_generator} trains on other rows than it generated"
                raise compat.cannot_work(trainer._reshaping, reason)
            played.has_other_rows = True
            return played
        if self._wants_logps:
            batch[batches.SAMPLER_LOGPS] = torch.from_numpy(sampler_logps).to(ranks.device)
        if self.added.step_reward_funcs:
            groups = np.arange(rollouts.total.size)[ranks.my_part(rollouts.total.size)] // size
            credit = [
                step_advantages(row, step_mean[g], step_std[g], width) for row, g in zip(steps, groups, strict=True)
            ]
            credit_tensor = torch.tensor(np.stack(credit) * steps_vary[groups, None], dtype=torch.float32)
            batch[batches.STEP_ADVANTAGES] = credit_tensor.to(ranks.device)
        return played

    def _rows_of_groups(self, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        """The answers and the slices' columns, of each group that starts on this rank."""
        count, size = len(arguments["prompts"]), self.trainer.num_generations
        columns = arguments.keys() & {self.facts.settings.solution_column, *ANSWER_COLUMNS, *self.slices.columns}
        starts = range(-self.ranks.index * count % size, count, size)
        return [{name: arguments[name][start] for name in columns} for start in starts]

    def _rollouts(self, trace: Trace, gathered: dict[str, list[Any]], steps_vary: np.ndarray) -> Rollouts:
        assert trace.rewards is not None and trace.non_finite is not None
        self.facts.reward_weights[:] = self.trainer.reward_weights.tolist()  # A callback may have changed them.
        total = weighted_total(trace.rewards, self.facts.reward_weights)
        score = total if self._success_column is None else trace.rewards[..., self._success_column]
        # TRL has already gathered the text, for its table of completions.
        prompts, completions = (self.trainer._latest_logs(name, total.size) for name in ("prompt", "completion"))

        def column(name: str) -> np.ndarray:
            return np.array([row[name] for row in gathered["rows"]], float).reshape(total.shape)

        return Rollouts(
            present=np.ones(total.shape, bool),
            rewards=trace.rewards,
            total=total,
            score=score,
            behaviors=np.reshape(gathered["behaviors"], (*total.shape, len(self.added.behavior_funcs))),
            lengths=column("length"),
            truncated=column("truncated") > 0,
            prompts=prompts,
            completions=completions,
            routes=route_groups(total, score, steps_vary, self.facts.settings),
            kinds=np.full(len(total), "fresh", object),
            tasks=[""] * len(total),
            non_finite=trace.non_finite,
            steps_vary=steps_vary,
            prompt_hashes=column("prompt_hash"),
            completion_hashes=column("completion_hash"),
            tokens=TokenFacts(*(column(item.name) for item in fields(TokenFacts))),
            slices=gathered["slices"],
            answers=gathered["answers"],
        )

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
        if not watched or self.monitor.is_off("behavior_funcs"):
            return unknown, None
        with own_randomness(self.ranks.device):
            scores, error = attempt(lambda: [call_for_scores(self.trainer, f, arguments) for f in watched])
        return (unknown if scores is None else np.stack(scores, axis=1)), error


def _holds_the_rows(batch: Batch, generated: list[list[int]]) -> bool:
    """Another trainer may filter rows or replay old ones, and then the guard's columns would not line up."""
    rows = batch["completion_ids"].tolist()
    return len(rows) == len(generated) and all(row[: len(ids)] == ids for row, ids in zip(rows, generated, strict=True))


def inspect_rows(
    trainer: TRLTrainer,
    facts: RunFacts,
    generated: Generated,
    width: int,
    prompts: list[Any],
    earlier: Collection[Any],
) -> tuple[list[dict[str, Any]], list[list[int]], np.ndarray]:
    """Each row's entries in `Rollouts` and `TokenFacts`, its mask of model tokens, and the sampler's log-probs.

    Those are NaN where not to be compared. `prompts` are those of the rows, and `earlier` those of the round before.
    """
    pad_id, bos_id = trainer._pad_id, trainer._tokenizer.bos_token_id
    ends = {*trainer.eos_token_ids, pad_id}
    stop_ids = set(trainer._stop_ids.tolist())
    logps, is_users = generated.logps, facts.sampler == "rollout_func"
    # Zeros throughout are a placeholder for log-probs that the rollout code does not have.
    if logps is not None and is_users and not any(any(row) for row in logps):
        logps = None
    if logps is None and facts.settings.sampler_correction:
        raise InputError("sampler_correction needs the sampler's log-probs, and rollout_func returned none.")

    unmasked = generated.masks is None and is_users
    replies = unmasked_replies(generated.extra_fields, generated.completion_ids, logps) if unmasked else None
    misplaced = _misplaced(trainer._tokenizer, generated, prompts, earlier) if is_users else [False] * len(prompts)
    # A response parser reads the ids, special tokens and all.
    is_parsed = not isinstance(prompts[0], str) and getattr(trainer._tokenizer, "response_template", None) is not None
    rows, masks, sampler = [], [], np.full((len(generated.completion_ids), width), np.nan, np.float32)
    for row, (prompt, ids) in enumerate(zip(generated.prompt_ids, generated.completion_ids, strict=True)):
        mask = [1] * len(ids) if generated.masks is None else generated.masks[row]
        row_logps = None if logps is None else logps[row]
        truncated = ids[-1] not in ends
        trained = 0 if truncated and trainer.mask_truncated_completions else 1
        end = len(ids) - trailing_padding(ids, row_logps, pad_id, stop_ids)
        foreign = [index for index in replies[row] if index < end] if replies else []
        if row_logps is not None:
            sampler[row, :end] = np.array(row_logps[:end], np.float32)
            sampler[row, foreign] = np.nan
        masks.append(mask)
        hidden = set() if is_parsed or not facts.dropped_tokens else facts.dropped_tokens.keys() & compress(ids, mask)
        rows.append(
            {
                "length": sum(mask),
                "truncated": truncated,
                "prompt_hash": hash_of(prompt),
                "completion_hash": hash_of(ids),
                "trained": trained * sum(mask),
                "padding": trained * sum(mask[end:]),
                "foreign": trained * len(foreign),
                "double_bos": prompt[:2] == [bos_id, bos_id],
                "prompt_length": len(prompt),
                "ends_early": is_users and truncated and len(ids) < (facts.max_completion_length or 0),
                "logp": math.nan if row_logps is None else float(sampler[row, :end][np.array(mask[:end], bool)].sum()),
                "of_another_row": misplaced[row],
                "first_dropped": min(hidden, default=-1),
                "last_dropped": max(hidden, default=-1),
            }
        )
    return rows, masks, sampler


def _misplaced(
    tokenizer: PreTrainedTokenizerBase, generated: Generated, prompts: list[Any], earlier: Collection[Any]
) -> list[bool]:
    own = list(map(question_of, prompts))
    questions = {*own, *map(question_of, earlier)}

    @cache
    def is_misplaced(ids: tuple[int, ...], question: str) -> bool:
        return is_of_another_row(str(tokenizer.decode(list(ids))), question, questions)

    return [is_misplaced(tuple(ids), question) for ids, question in zip(generated.prompt_ids, own, strict=True)]


def hash_of(ids: list[int]) -> int:
    return hash(tuple(map(int, ids))) % _HASH_RANGE  # Unlike that of text, it is the same in every process.
