"""Turns each optimizer step into a `StepRecord`: tally, gather, experiment, and look at the update."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from ..checks.measurements import rollout_means, rollout_metrics
from ..monitor.monitor import Monitor
from ..monitor.records import Evidence, RunFacts, StepRecord
from ..monitor.rollouts import ROUTES, Rollouts
from ..monitor.snapshot import Snapshot
from ..objective.metrics import loss_evidence, objective_metrics
from ..ratio.logps import GAP_EDGES, RATIO_EDGES, ratio_metrics
from ..ratio.rollout_output import foreign_filler
from ..routing.assembly import Assembler, Generation, Round
from ..routing.batches import SAMPLER_LOGPS, SOLUTION_WEIGHT, Batch, loss_mask
from ..routing.groups import Account, weighted_total
from ..routing.teaching import Teacher
from ..stats.totals import Totals
from . import compat, scoring
from .arguments import AddedArguments
from .compat import TRLTrainer
from .direction import DirectionMeter, direction_of
from .distributed import Contain, Containment, Ranks, uncontained
from .experiments import Experiments, reference_rounding
from .gaps import Audited, token_rows
from .loss import ShapedLoss, StepTally, without_foreign_tokens
from .repairs import Repairs
from .rollouts import Trace, TRLPolicy
from .routing import build_scheduler, build_teacher
from .scoring import Recall
from .shadow import Shadow
from .swap import Swap
from .trainer_logs import correct_logs, latest_mean
from .updates import UpdateMeter
from .weights import fingerprint

_TASKS_IN_SNAPSHOT = 200
P = ParamSpec("P")
T = TypeVar("T")


def _alone(method: Callable[Concatenate["Observer", P], T]) -> Callable[Concatenate["Observer", P], T | None]:
    return lambda self, *args, **kwargs: self._contain(partial(method, self, *args, **kwargs))


def _together(method: Callable[Concatenate["Observer", P], T]) -> Callable[Concatenate["Observer", P], T | None]:
    return lambda self, *args, **kwargs: self._containment.together(partial(method, self, *args, **kwargs))


class Observer:
    """An error in a method marked `_alone` or `_together` switches all of those off, and they then return `None`.

    Args:
        has_updated: Whether the policy may have left its reference.
        repairs: Those of the trainer. A diagnosis gives none. Then no prompt is chosen, no fault is mended, and an
            error is raised.
    """

    def __init__(
        self,
        trainer: TRLTrainer,
        facts: RunFacts,
        added: AddedArguments,
        monitor: Monitor,
        has_updated: bool,
        repairs: Repairs | None,
    ) -> None:
        self._trainer, self.facts, self._added, self._monitor, self._repairs = trainer, facts, added, monitor, repairs
        self._ranks = ranks = Ranks(trainer.accelerator)
        self._containment = Containment(ranks.count, self._failed)
        self._contain: Contain = uncontained if repairs is None else self._containment.alone
        self.policy = TRLPolicy(trainer, facts, added, ranks, monitor)
        routes = repairs is not None and facts.settings.group_routing
        self.scheduler = build_scheduler(trainer, facts.settings, added) if routes else None
        self.teacher = None
        if self.scheduler is not None and added.teaches(facts.settings):
            self.teacher = build_teacher(trainer, facts, self.scheduler, ranks)
        shape = trainer._groups_per_generation, trainer.num_generations
        self.assembler = Assembler(self.policy, ranks, facts, self.scheduler, *shape, self.teacher)
        self._experiments = Experiments(self.policy)
        self.shadow = Shadow(trainer, facts, added, ranks, monitor)
        self._missing_parts = dict(trainer._missing_parts)
        swaps = facts.settings.swap_steps and compat.EXTRA_ROLLOUTS not in self._missing_parts
        self.swap = Swap(trainer, facts, ranks) if swaps else None
        self.has_updated = has_updated
        self.tally = StepTally()
        self._record: StepRecord  # of the step under way, from just before its update
        self._direction = DirectionMeter(facts, ranks.device)
        self._routes = dict.fromkeys(ROUTES, 0)
        self._account = Account()
        self._audited: Audited | None = None  # the latest compared batch
        self._latest_round: Round | None = None
        self._updates = UpdateMeter(trainer, facts, ranks)
        self.recall = Recall(trainer, ranks, monitor)
        self._generated_tokens, self._reference_changed = 0, False
        self._step_began = time.perf_counter()

    @property
    def _step(self) -> int:
        """The step under way."""
        return self._trainer.state.global_step + 1

    @_alone
    def step_begins(self) -> None:
        self._step_began = time.perf_counter()
        self._updates.step_begins()

    @_alone
    def new_trace(self) -> Trace:
        return self.policy.new_trace(contain=self._contain)

    @_together
    def note_plain_batch(self, batch: Batch, trace: Trace) -> Batch:
        """For a batch that is TRL's own. It returns a copy with the guard's columns."""
        if trace.generated is None or trace.rewards is None:  # Every rank finds that at the same place.
            self._lose(compat.ROLLOUTS, self.policy.why_nothing_is_noted)
            self._switch_off()
            return batch
        return self.note_generation(self.assembler.as_given(self.policy.describe(dict(batch), trace)))

    @_together
    def note_assembled_batch(self, generation: Generation) -> None:
        self.note_generation(generation)

    def note_generation(self, generation: Generation) -> Batch:
        correct_logs(self._trainer, self.facts, generation)
        rollouts = generation.rollouts
        rollouts.advantages = generation.advantages
        if rollouts.advantages is None:  # They are TRL's own, and its table of completions has those of all ranks.
            theirs = self._trainer._latest_logs("advantages", rollouts.total.size)
            if len(theirs) == rollouts.total.size:
                rollouts.advantages = np.reshape(theirs, rollouts.total.shape)
        if compat.replacement():  # Its batches may be laid out in another way, as Unsloth's are.
            generation.batch.pop(SAMPLER_LOGPS, None)
        self._direction.label(generation)
        self.tally.add_generation(generation)
        self._latest_round = self.tally.rounds[-1]
        if self.swap is not None:
            self.swap.keep(self._latest_round)
        played = generation.rounds[-1].batch
        is_empty = self.scheduler is not None and not (rollouts.routes == "train").any()
        is_audited = self.facts.settings.ratio_audit and SAMPLER_LOGPS in played
        dropped = self._experiments.score_dropped(self._step, played) if is_empty and is_audited else None
        if dropped:
            self.tally.add_dropped(dropped)
        # Some engines leave no moment between the loss and the update, and solutions make an update with no KL term.
        cannot_wait = self._obstacle() or generation.solutions is not None
        if cannot_wait and "ref_per_token_logps" in generation.batch and not self.facts.blind_spot:
            self._compare_reference(generation.batch, math.inf)
        return generation.batch

    @_together
    def note_evaluation(self, rows: list[dict[str, Any]]) -> None:
        """TRL has just scored this rank's rows, and logged the rewards of all."""
        trainer, slices = self._trainer, self.policy.slices
        self._latest_round = None  # Its environments have been reset.
        if not slices.columns or not trainer.is_in_train:
            return
        labels = self._ranks.joined(labels=[slices.labels(row) for row in rows])["labels"]
        logged = [list(trainer._logs["rewards"][name])[-len(labels) :] for name in self.facts.reward_names]
        if len(set(self.facts.reward_names)) == len(logged) and len(logged[0]) == len(labels):
            rewards = weighted_total(np.array(logged).T, self.facts.reward_weights).tolist()
            for row in self._ranks.distinct(len(labels)):
                slices.add_evaluation(labels[row], rewards[row])

    @_alone
    def watch_logits(self, inputs: Batch) -> RemovableHandle | None:
        return self._direction.watch_logits(inputs, self._trainer.model, self._contain)

    @_alone
    def note_loss(self, inputs: Batch, loss: ShapedLoss) -> None:
        self._direction.watch_log_probs(inputs, loss.logps_in_the_graph)
        self.tally.add_loss(inputs, loss)

    def measure(self, extra: Totals, obstacle: str = "") -> tuple[StepRecord, dict[str, Any]]:
        """Read the step's sums from all ranks, and look into what they show while the weights are still the same."""
        trainer, tally = self._trainer, self.tally
        if not tally.micro_batches and not self.facts.blind_spot:
            owner = compat.class_with_its_own_loss(type(trainer)) or type(trainer).__name__
            self.facts.blind_spot = f"{owner} computes the loss in its own way"
            self._lose(compat.LOSS, self.facts.blind_spot)
        fresh = tally.fresh_batch(trainer._pad_id)
        own = tally.totals(fresh, self.facts.sampler == "rollout_func") + self._direction.take_totals()
        if self._ranks.index % self._ranks.copies:  # The first rank of this tensor parallel group counts its tokens.
            own = replace(own, sums={name: torch.zeros_like(value) for name, value in own.sums.items()})
        totals = self._ranks.reduce(own + extra)
        record = StepRecord(self._step, False, {"kl/beta": trainer.beta} if trainer.beta else {}, None, self.facts)
        record.direction = direction_of(totals, trainer.num_generations)
        if fresh is not None:
            self._audit(record, fresh, totals, obstacle)
        if not tally.was_mended:
            record.metrics |= objective_metrics(totals)
            record.loss = loss_evidence(totals, trainer.beta, foreign_filler(totals))
        if fresh is not None:
            self._note_rollouts(record)
            generation, batch = tally.generations[-1], tally.latest_fresh
            if record.loss is not None:
                total, origins = generation.rollouts.total, generation.origins[: len(batch["prompt_ids"])]
                self.recall.keep(record.step, batch, total.ravel()[origins], origins % total.shape[1])
            self.policy.given_prompts.clear()
        kl, gap = record.metrics.get("kl/value"), record.metrics.get("ratio/sampler_gap")
        record.logged = replace(record.logged, steps=1, kl=kl, sampler_gap=gap)
        return record, totals

    @_together
    def before_update(self) -> None:
        of_rewards = [self.policy.seconds.pop(index, 0.0) for index in range(len(self.facts.reward_names))]
        seconds = [time.perf_counter() - self._step_began, *of_rewards]
        timing = Totals(maxima={"seconds": torch.tensor(seconds, dtype=torch.float32)})
        record, totals = self.measure(self._updates.gradient_totals() + timing, self._obstacle())
        record.seconds = totals["seconds"].tolist()
        if self.teacher is not None:
            self._note_teaching(record, self.teacher)
        self._updates.before_update(record, totals, self.tally.micro_batches, is_outdated=self.tally.was_mended)
        self.has_updated |= not (record.update and record.update.skipped)
        self._record = record

    @_alone
    def after_update(self) -> None:
        self._updates.after_update()

    @_together
    def finish_record(self, is_last: bool) -> StepRecord:
        record = self._record
        record.final = is_last
        self._updates.finish_record(record)
        self.policy.seconds["steps"] += time.perf_counter() - self._step_began
        if record.update is not None and not record.update.non_finite_weights:
            record.recall = self.recall
            if self.facts.has_shadow and record.is_due(self.facts.settings.shadow_steps):
                record.shadow = self.shadow.evaluate(record.step, self._latest_round)
            if self.swap is not None and record.is_due(self.facts.settings.swap_steps):
                record.swap = self.swap.run()
        record.reference_changed = self._reference_changed
        self._reference_changed = False
        self.tally = StepTally()
        return record

    def note_missing_parts(self, step: int) -> None:
        self._monitor.note("attach", [compat.reduced(*each, step) for each in self._missing_parts.items()])

    def note_resume(self, step: int, stored_reference: list[Any] | None) -> None:
        """No checkpoint holds the reference. Where its weights cannot be compared, the settings tell."""
        args, now = self._trainer.args, self._reference_fingerprint()
        if stored_reference is not None and now is not None:
            changed = now[0] == stored_reference[0] and now != stored_reference
        else:
            changed = self._trainer.ref_model is not None and args.sync_ref_model and step >= args.ref_model_sync_steps
        self._reference_changed = any(self._ranks.objects(changed))

    def state_dict(self) -> dict[str, Any]:
        return {
            "beta": self._trainer.beta,
            "experiments": self._experiments.state_dict(),
            "scheduler": self.scheduler.state_dict() if self.scheduler else None,
            "meter": self._updates.state_dict(),
            "teacher": self.teacher.state_dict() if self.teacher else None,
            "successes": self.assembler.rehearsal.state_dict(),
            "routes": self._routes,
            "account": dict(self._account.spent),
            "reference": self._reference_fingerprint(),
            "generated_tokens": self._generated_tokens,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        settings = self.facts.settings
        if settings.adaptive_beta and state["beta"]:
            self._trainer.beta = min(max(state["beta"], settings.beta_min), settings.beta_max)
        self._experiments.load_state_dict(state["experiments"])
        if self.scheduler and state["scheduler"]:
            self.scheduler.load_state_dict(state["scheduler"])
        self._updates.load_state_dict(state.get("meter"))
        if self.teacher and state.get("teacher"):
            self.teacher.load_state_dict(state["teacher"])
        self._routes |= state["routes"]
        self._account = Account(state.get("account"))
        self._generated_tokens = state["generated_tokens"]

    def remarks(self, has_ended: bool) -> list[str]:
        """Where the time went, and what routing has done, to go under the last verdict."""
        if not has_ended:
            return []
        sentences = [self._trainer._sharing.describe()]
        whole, sampling, rewards = (self.policy.seconds[phase] for phase in ("steps", "sampling", "rewards"))
        if whole and self._containment.is_on:  # After a failure, only some of the phases are still timed.
            shares = f"sampling {sampling / whole:.0%}, rewards {rewards / whole:.0%}"
            sentences.append(f"A step's time: {shares}, training {1 - (sampling + rewards) / whole:.0%}.")
        remarks = [" ".join(sentences).strip()] if whole and any(sentences) else []
        if self.scheduler:
            ledger = self.scheduler.ledger
            remarks += self._account.describe(None if ledger is None else ledger.counts(), self._generated_tokens)
        return remarks + (self.teacher.describe() if self.teacher else [])

    def with_details(self, snapshot: Snapshot) -> Snapshot:
        """What only the subclass can add to a snapshot."""
        tokenizer = self._trainer._tokenizer
        snapshot = replace(snapshot, routes=dict(self._routes))
        audited = self._audited
        if audited is not None:
            totals = audited.totals
            snapshot = replace(
                snapshot,
                gap_histogram={"edges": GAP_EDGES.tolist(), "counts": totals["gap_bins"].tolist()},
                ratio_histogram={"edges": RATIO_EDGES.tolist(), "counts": totals["ratio_bins"].tolist()},
                token_rows=token_rows(audited.shown, tokenizer),
                worst_tokens=audited.worst.tokens(tokenizer),
            )
        ledger = self.scheduler.ledger if self.scheduler else None
        if ledger is not None:
            snapshot = replace(snapshot, task_counts=ledger.counts(), tasks=ledger.most_urgent(_TASKS_IN_SNAPSHOT))
        return snapshot

    def _note_rollouts(self, record: StepRecord) -> None:
        generations = self.tally.generations
        distinct = [each.rollouts.select(self._ranks.distinct(len(each.rollouts.routes))) for each in generations]
        record.rollouts = rollouts = Rollouts.concatenate(distinct)
        self._generated_tokens += int(rollouts.lengths.sum())
        for route in rollouts.routes:
            self._routes[route] += 1
        record.metrics |= rollout_metrics(rollouts, self.facts) | {"tokens/generated": self._generated_tokens}
        record.metrics |= {key: float(np.mean([g.metrics[key] for g in generations])) for key in generations[0].metrics}
        logged, by_trl = rollout_means(rollouts, self.facts), self._trainer._metrics["train"]
        if record.loss:
            logged = replace(logged, entropy=latest_mean(by_trl, "entropy", len(self.tally.micro_batches)))
        if self.facts.tool_names:
            calls = latest_mean(by_trl, "tools/call_frequency", len(self.tally.rounds))
            failures = latest_mean(by_trl, "tools/failure_frequency", len(self.tally.rounds))
            logged = replace(logged, tool_calls=max(calls or 0, logged.tool_calls or 0), tool_failures=failures)
        record.logged = logged
        if self.scheduler is not None:
            record.routing, metrics = self.scheduler.report()
            record.metrics |= metrics
            for generation in generations:
                self._account.add_batch([played.rollouts for played in generation.rounds])
            if record.routing is not None:
                stock = (self._trainer.args.generation_batch_size or 0) * len(generations)
                self._account.add_left_out(stock, len(rollouts.routes), record.routing.rows_left_out)

    def _note_teaching(self, record: StepRecord, teacher: Teacher) -> None:
        record.teaching, metrics = teacher.report()
        record.metrics |= metrics
        # Such a step is meant to make the earlier rollouts unlikely, so only its solutions can show that it did harm.
        if record.teaching.solutions and (record.loss is None or record.teaching.is_improving):
            batch = next(each for each in self.tally.micro_batches if SOLUTION_WEIGHT in each)
            is_taught = loss_mask(batch).any(dim=1).cpu().numpy()
            self.recall.keep(record.step, batch, is_taught.astype(float), np.arange(len(is_taught)))

    def _audit(self, record: StepRecord, fresh: Batch, totals: dict[str, Any], obstacle: str) -> None:
        if SAMPLER_LOGPS in fresh:
            fresh, ratio_totals = without_foreign_tokens(fresh, totals)
            if ratio_totals["count"] and self.facts.settings.ratio_audit:
                self._audited = Audited.of(fresh, ratio_totals)
                diagnosis = self._experiments.explain_gap(record.step, fresh, ratio_totals, obstacle)
                if diagnosis and self._repairs and self._repairs.mend(diagnosis.causes):
                    self._repairs.say_once(self._monitor.log, record.step)
                    self._go_on_after_a_repair()
                    return
                record.metrics |= {f"ratio/{name}": value for name, value in ratio_metrics(ratio_totals).items()}
                record.diagnosis = diagnosis
        if "reference_gap" in totals and totals["tokens"] and not obstacle:
            self._compare_reference(fresh, totals["reference_gap"] / totals["tokens"])
        record.reference_gap = self.tally.reference_gap

    def _go_on_after_a_repair(self) -> None:
        """This step's update is skipped. So the weights are still those that sampled the batches which are left."""
        trainer = self._trainer
        self.tally.was_mended = True
        self._experiments.start_again()
        trainer._sharing.prove()
        scoring.score_again(trainer, getattr(trainer, "_buffered_inputs", None) or ())

    def _compare_reference(self, batch: Batch, gap_in_the_loss: float) -> None:
        if self.has_updated:
            return
        self.tally.reference_gap = self._experiments.compare_reference(self._step, batch, gap_in_the_loss)
        if self.tally.reference_gap and self._repairs:
            gap = self.tally.reference_gap[0]
            if gap > reference_rounding(self._trainer):  # A smaller one is warned of, and is not worth the run.
                self._repairs.refuse_wrong_reference(gap, self.facts.reference)

    def _lose(self, part: str, reason: str) -> None:
        """For a part that turns out to be missing only once the trainer runs."""
        self._added.refuse_without({part: reason}, type(self._trainer), self._trainer.args)
        self._missing_parts[part] = reason
        self.note_missing_parts(self._step)

    def _failed(self, error: str) -> None:
        self._switch_off()
        consequence = "From here on it reads only the logs: it skips no update, and does not adapt β."
        self._monitor.part_failed("watching a step", error, self._monitor.history.step + 1, True, consequence)

    def _switch_off(self) -> None:
        """What was noted of a broken step cannot be trusted, so this is for good."""
        self._containment.is_on, self.has_updated = False, True
        self.facts.evidence = frozenset({Evidence.LOGS})

    def _reference_fingerprint(self) -> list[Any] | None:
        reference = self._trainer.ref_model
        return None if reference is None or self._trainer._is_sharded else fingerprint(list(reference.parameters()))

    def _obstacle(self) -> str:
        """Why no experiment can run between the backward pass and the update."""
        if self._trainer.is_deepspeed_enabled:
            return "DeepSpeed has already updated the weights by the time that the gap is known"
        if self._trainer.is_fsdp_enabled and not self._trainer.accelerator.is_fsdp2:
            return "FSDP1 cannot take another forward pass between the backward pass and the update"
        return ""
