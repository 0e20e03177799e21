"""One round of generation by TRL, and what the guard notes about it on the way."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor
from trl.trainer.utils import get_callable_name

from ...core.containment import Failures, attempt
from ...core.errors import InputError
from ...core.facts import RunFacts
from ...core.rollouts import Rollouts, TokenFacts
from ...engine import batches
from ...engine.assembly import Round
from ...engine.batches import Batch
from ...health.answers import AnswerReader
from ...objective.steps import (
    STEP_SUMMARY,
    Steps,
    checked_steps,
    group_step_statistics,
    step_advantages,
    summarize_steps,
)
from ...routing.groups import route_groups, success_column, weighted_total
from ..randomness import own_randomness
from ..ranks import Ranks
from . import functions, mixing, scoring
from .extensions import Extensions
from .inspection import RowFacts, inspect_rows
from .seams import installed_trl, missing_seam
from .tape import Tape
from .tapped import TappedTrainer

_GENERATION = "_generate_and_score_completions"


@dataclass
class TRLPolicy:
    """The trainer, as the engine's `Policy`."""

    trainer: TappedTrainer
    facts: RunFacts
    extensions: Extensions
    ranks: Ranks
    failures: Failures

    def __post_init__(self) -> None:
        self._success_column = success_column(self.facts.settings, self.facts.reward_names)
        self._answers = AnswerReader()
        self._earlier: list[Any] = []
        self.given_prompts: dict[tuple[int, int], Any] = {}  # by the hashes of what `rollout_func` returned for them
        wrapped = mixing.wrapped_classes(type(self.trainer))
        self._other_generator = next((owner.__name__ for owner in wrapped if _GENERATION in vars(owner)), None)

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
        return not (args.use_vllm and args.vllm_importance_sampling_correction and installed_trl() < (1, 20))

    def score(self, batch: Batch) -> Tensor:
        return scoring.score(self.trainer, batch)

    def score_reference(self, batch: Batch) -> Tensor:
        return scoring.score_reference(self.trainer, batch)

    def select(self, batch: Batch, rows: Sequence[int]) -> Batch:
        return scoring.select(batch, rows)

    def collate(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return self.trainer.data_collator(rows)

    def roll_out(self, rows: list[dict[str, Any]], skip_scoring: bool) -> Round:
        trainer, settings, ranks = self.trainer, self.facts.settings, self.ranks
        wants_logps = settings.ratio_audit or settings.sampler_correction is not None
        tape = Tape(trainer.num_generations, wants_logps and self.facts.sampler == "generate", skip_scoring)
        batch = trainer._roll_out(rows, tape)
        if tape.generated is None or tape.rewards is None:
            problem = "generates without _generate and _calculate_rewards"
            if self._other_generator:
                raise InputError(
                    f"{self._other_generator} {problem}, so it cannot be guarded. Give it a GuardCallback."
                )
            raise missing_seam(f"it {problem}")

        prompts = tape.arguments["prompts"]
        width = max(batch["completion_ids"].size(1), *map(len, tape.generated.completion_ids))
        row_facts, masks, sampler_logps = inspect_rows(
            trainer, self.facts, tape.generated, width, prompts, self._earlier
        )
        answers = self._answers.read(tape.arguments, trainer.num_generations)
        row_facts = [
            row._replace(own_answer=own, answer_luck=luck) for row, (own, luck) in zip(row_facts, answers, strict=True)
        ]
        if self.facts.sampler == "rollout_func":
            self._earlier = prompts[:: trainer.num_generations]
            self.given_prompts |= {
                (row.prompt_hash, row.completion_hash): prompt for row, prompt in zip(row_facts, prompts, strict=True)
            }
        steps = self._step_rewards(tape.arguments, masks)
        facts, behaviors, summaries = self._gather(row_facts, tape.arguments, steps)
        step_mean, step_std, steps_differ = group_step_statistics(summaries)
        least_std = settings.min_group_std if settings.group_routing else 0
        steps_vary = steps_differ & (step_std > 0) & (step_std >= least_std) & (settings.step_reward_weight > 0)
        rollouts = self._describe(tape, facts, behaviors, steps_vary)

        if self._other_generator and not self._holds_the_generated_rows(batch, tape.generated.completion_ids):
            return Round(batch, rollouts, tape.arguments, tape.seconds)
        if wants_logps:
            batch[batches.SAMPLER_LOGPS] = torch.from_numpy(sampler_logps).to(ranks.device)
        if self.extensions.step_reward_funcs:
            groups = np.arange(rollouts.total.size)[ranks.my_part(rollouts.total.size)] // trainer.num_generations
            credit = [
                step_advantages(row, step_mean[g], step_std[g], width) for row, g in zip(steps, groups, strict=True)
            ]
            credit_tensor = torch.tensor(np.stack(credit) * steps_vary[groups, None], dtype=torch.float32)
            batch[batches.STEP_ADVANTAGES] = credit_tensor.to(ranks.device)
        return Round(batch, rollouts, tape.arguments, tape.seconds)

    def _gather(
        self, row_facts: list[RowFacts], arguments: dict[str, Any], steps: list[Steps]
    ) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
        """All ranks' facts, behaviours and summaries of step rewards, by group, in one collective."""
        behaviors, error = self._behaviors(arguments)
        parts = [np.array(row_facts, float), np.full((len(steps), 1), error is not None), behaviors]
        parts.append(np.array([summarize_steps(row) if row else [0] * STEP_SUMMARY for row in steps]))
        table = self.ranks.stack(np.hstack(parts).astype(float))
        table = table.reshape(-1, self.trainer.num_generations, table.shape[1])
        facts, failed, behaviors, summaries = np.split(table, np.cumsum([part.shape[1] for part in parts[:-1]]), 2)
        if failed.any():
            self.failures.switch_off("behavior_funcs", next(filter(None, self.ranks.objects(error))))
        return dict(zip(RowFacts._fields, np.moveaxis(facts, 2, 0), strict=True)), behaviors, summaries

    def _describe(
        self, tape: Tape, facts: dict[str, np.ndarray], behaviors: np.ndarray, steps_vary: np.ndarray
    ) -> Rollouts:
        assert tape.rewards is not None and tape.non_finite is not None
        self.facts.reward_weights[:] = self.trainer.reward_weights.tolist()  # A callback may have changed them.
        total = weighted_total(tape.rewards, self.facts.reward_weights)
        score = total if self._success_column is None else tape.rewards[..., self._success_column]
        # TRL has already gathered the text, for its table of completions.
        prompts, completions = (self.trainer._latest_logs(name, total.size) for name in ("prompt", "completion"))
        return Rollouts(
            present=np.ones(total.shape, bool),
            rewards=tape.rewards,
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
            non_finite=tape.non_finite,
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
        if reshaping := self.extensions.reshaping_the_loss(self.facts.settings, self.trainer.importance_sampling_level):
            raise mixing.cannot_work(reshaping, str(self._other_generator), "trains on other rows than it generated")
        return False

    def _step_rewards(self, arguments: dict[str, Any], masks: list[list[int]]) -> list[Steps]:
        steps: list[Steps] = [[] for _ in masks]
        arguments = arguments | {"model_masks": masks, "tokenizer": self.trainer._tokenizer}
        for function in self.extensions.step_reward_funcs:
            output = functions.call(self.trainer, function, arguments)
            for row, more in zip(steps, checked_steps(output, get_callable_name(function), masks), strict=True):
                row += more
        return steps

    def _behaviors(self, arguments: dict[str, Any]) -> tuple[np.ndarray, str | None]:
        watched = self.extensions.behavior_funcs
        unknown = np.full((len(arguments["prompts"]), len(watched)), np.nan)
        if not watched or self.failures.is_off("behavior_funcs"):
            return unknown, None
        with own_randomness(self.ranks.device):
            scores, error = attempt(lambda: [functions.call_for_scores(self.trainer, f, arguments) for f in watched])
        return (unknown if scores is None else np.stack(scores, axis=1)), error
