"""Turns each optimizer step into a `StepRecord`: tally, gather, experiment, and look at the update."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from ..checks.metrics import rollout_means, rollout_metrics
from ..monitor.errors import DeferredError, Failures, UnsupportedTrainerError
from ..monitor.records import Evidence, RunFacts, StepRecord
from ..monitor.rollouts import ROUTES, Rollouts
from ..monitor.snapshot import Snapshot
from ..monitor.watch import Watch
from ..objective.metrics import loss_evidence, objective_metrics
from ..ratio.masks import foreign_filler
from ..ratio.tokens import GAP_EDGES, RATIO_EDGES, ratio_metrics
from ..routing.assembly import Assembler, Generation, Round
from ..routing.batches import SAMPLER_LOGPS, Batch
from ..routing.groups import Account, weighted_total
from ..stats.totals import Totals
from . import compat
from .arguments import AddedArguments
from .compat import TRLTrainer, what_is_lost
from .distributed import Ranks, attempt_together
from .experiments import Experiments
from .generation import TRLPolicy, generate
from .loss import ShapedLoss, StepTally, without_foreign_tokens
from .routing import build_scheduler
from .scoring import Recall
from .shadow import Shadow
from .swap import Swap
from .tokens import Audited, token_rows
from .trainer_logs import correct_logs, latest_mean
from .updates import OptimizerWatch, fingerprint

T = TypeVar("T")
_TASKS_IN_SNAPSHOT = 200


class Observer:
    """Args:
    has_updated: Whether the policy may have left its reference.
    routes: Whether to choose the prompts, where the settings ask for that.
    """

    def __init__(
        self,
        trainer: TRLTrainer,
        facts: RunFacts,
        added: AddedArguments,
        failures: Failures,
        has_updated: bool,
        routes: bool = True,
    ) -> None:
        self._trainer, self.facts, self._added = trainer, facts, added
        self._ranks = ranks = Ranks(trainer.accelerator)
        self.policy = policy = TRLPolicy(trainer, facts, added, ranks, failures)
        routes = routes and facts.settings.group_routing
        self.scheduler = build_scheduler(trainer, facts.settings, added) if routes else None
        shape = trainer._groups_per_generation, trainer.num_generations
        self.assembler = Assembler(policy, ranks, facts, self.scheduler, *shape)
        self._experiments = Experiments(policy)
        self.shadow = Shadow(trainer, facts, added, ranks, failures)
        self.swap = Swap(trainer, facts, ranks) if facts.settings.swap_steps else None
        self.has_updated, self._is_patched = has_updated, compat.replacement() is not None
        self.tally = StepTally()
        self.routes = dict.fromkeys(ROUTES, 0)
        self._account = Account()
        self.audited: Audited | None = None  # the latest compared batch
        self._latest_round: Round | None = None
        self.optimizer = OptimizerWatch(trainer, facts, ranks)
        self.recall = Recall(trainer, ranks, failures)
        self._generated_tokens, self._reference_changed = 0, False
        self._step_began = time.perf_counter()

    @property
    def _step(self) -> int:
        """The step under way."""
        return self._trainer.state.global_step + 1

    def step_begins(self) -> None:
        self._step_began = time.perf_counter()
        self.optimizer.step_begins()

    def assemble(self, rows: list[dict[str, Any]]) -> Generation:
        return self.assembler.assemble(rows, self._step)

    def note_generation(self, generation: Generation) -> Batch:
        correct_logs(self._trainer, self.facts, generation)
        rollouts = generation.rollouts
        theirs = self._trainer._latest_logs("advantages", rollouts.total.size) if generation.advantages is None else []
        has_theirs = len(theirs) == rollouts.total.size
        rollouts.advantages = np.reshape(theirs, rollouts.total.shape) if has_theirs else generation.advantages
        if self._is_patched:  # Its batches may be laid out in another way, as Unsloth's are.
            generation.batch.pop(SAMPLER_LOGPS, None)
        self.tally.add_generation(generation)
        self._latest_round = self.tally.generations[-1].rounds[-1]
        if self.swap is not None:
            self.swap.keep(self._latest_round)
        played = generation.rounds[-1].batch
        is_empty = self.scheduler is not None and not (rollouts.routes == "train").any()
        is_audited = self.facts.settings.ratio_audit and SAMPLER_LOGPS in played
        if is_empty and is_audited and (dropped := self._experiments.score_dropped(self._step, played)):
            self.tally.add_dropped(dropped)
        return generation.batch

    def environments_were_reset(self) -> None:
        self._latest_round = None

    def note_evaluation(self, rows: list[dict[str, Any]]) -> None:
        """TRL has just scored this rank's rows, and logged the rewards of all."""
        trainer, slices = self._trainer, self.policy.slices
        if not slices:
            return
        columns = {name: [row.get(name) for row in rows] for name in rows[0]}
        indices = self._ranks.stack(slices.indices(columns, len(rows)))
        logged = [list(trainer._logs["rewards"][name])[-len(indices) :] for name in self.facts.reward_names]
        if len(set(self.facts.reward_names)) == len(logged) and len(logged[0]) == len(indices):
            slices.add_evaluation(indices, weighted_total(np.array(logged).T, self.facts.reward_weights))

    def measure(self, extra: Totals, obstacle: str = "") -> tuple[StepRecord, dict[str, Any]]:
        """Read the step's sums from all ranks, and look into what they show while the weights are still the same."""
        trainer, tally = self._trainer, self.tally
        if not tally.micro_batches and not self.facts.blind_spot:
            self.facts.blind_spot = compat.note_unseen_loss(trainer)
        fresh = tally.fresh_batch(trainer._pad_id)
        totals = self._ranks.reduce(tally.totals(fresh, self.facts.sampler == "rollout_func") + extra)
        record = StepRecord(self._step, False, objective_metrics(totals), None, self.facts)
        record.loss = loss_evidence(totals, trainer.beta, foreign_filler(totals))
        if trainer.beta:
            record.metrics["kl/beta"] = trainer.beta
        if fresh is not None:
            self._note_rollouts(record)
            self._audit(record, fresh, totals, obstacle)
            generation, batch = tally.generations[-1], tally.latest_fresh
            if record.loss is not None:
                total, origins = generation.rollouts.total, generation.origins[: len(batch["prompt_ids"])]
                self.recall.keep(record.step, batch, total.ravel()[origins], origins % total.shape[1])
            self.policy.given_prompts.clear()
        kl, gap = record.metrics.get("kl/value"), record.metrics.get("ratio/sampler_gap")
        record.logged = replace(record.logged, steps=1, kl=kl, sampler_gap=gap)
        return record, totals

    def before_update(self) -> StepRecord:
        trainer, settings = self._trainer, self.facts.settings
        reshaping = self._added.reshaping_the_loss(settings, trainer.importance_sampling_level)
        if not self.tally.micro_batches and (reshaping or settings.adaptive_beta):
            raise UnsupportedTrainerError(
                f"{', '.join(reshaping) or 'adaptive_beta'} works through GRPOTrainer's own loss, and this subclass "
                f"does not call it. Call super() in {type(trainer).__name__}'s compute_loss and _compute_loss, or "
                "switch that off: the guard can still watch."
            )
        rounds = [played.seconds for generation in self.tally.generations for played in generation.rounds]
        seconds = [
            time.perf_counter() - self._step_began,
            *np.sum([[0.0] * len(self.facts.reward_names), *rounds], axis=0),
        ]
        timing = Totals(maxima={"seconds": torch.tensor(seconds, dtype=torch.float32)})
        record, totals = self.measure(self.optimizer.gradient_totals() + timing, self._obstacle())
        record.seconds = totals["seconds"].tolist()
        self.optimizer.before_update(record, totals, self.tally.micro_batches)
        self.has_updated |= not (record.update and record.update.skipped)
        return record

    def after_update(self, record: StepRecord) -> None:
        self.optimizer.after_update(record)
        if record.update is not None and not record.update.non_finite_weights:
            record.recall = self.recall
            if self.facts.has_shadow and record.is_due(self.facts.settings.shadow_steps):
                record.shadow = self.shadow.evaluate(record.step, self._latest_round)
            if self.swap is not None and record.is_due(self.facts.settings.swap_steps):
                record.swap = self.swap.run()
        record.reference_changed, self._reference_changed = self._reference_changed, False
        self.tally = StepTally()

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
            "routes": self.routes,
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
        self.routes |= state["routes"]
        self._account = Account(state.get("account"))
        self._generated_tokens = state["generated_tokens"]

    def routing_account(self) -> list[str]:
        ledger = self.scheduler.ledger if self.scheduler else None
        return self._account.describe(None if ledger is None else ledger.counts(), self._generated_tokens)

    def with_details(self, snapshot: Snapshot) -> Snapshot:
        """What only the subclass can add to a snapshot."""
        tokenizer = self._trainer._tokenizer
        snapshot = replace(snapshot, routes=dict(self.routes))
        if (audited := self.audited) is not None:
            totals = audited.totals
            snapshot = replace(
                snapshot,
                gap_histogram={"edges": GAP_EDGES.tolist(), "counts": totals["gap_bins"].tolist()},
                ratio_histogram={"edges": RATIO_EDGES.tolist(), "counts": totals["ratio_bins"].tolist()},
                token_rows=token_rows(audited.shown, tokenizer),
                worst_tokens=audited.worst.tokens(tokenizer),
            )
        if self.scheduler and (ledger := self.scheduler.ledger) is not None:
            snapshot = replace(snapshot, task_counts=ledger.counts(), tasks=ledger.most_urgent(_TASKS_IN_SNAPSHOT))
        return snapshot

    def _note_rollouts(self, record: StepRecord) -> None:
        generations = self.tally.generations
        record.rollouts = rollouts = Rollouts.concatenate([generation.rollouts for generation in generations])
        self._generated_tokens += int(rollouts.lengths.sum())
        for route in rollouts.routes:
            self.routes[route] += 1
        record.metrics |= rollout_metrics(rollouts, self.facts) | {"tokens/generated": self._generated_tokens}
        record.metrics |= {key: float(np.mean([g.metrics[key] for g in generations])) for key in generations[0].metrics}
        entropy = (
            latest_mean(self._trainer._metrics["train"], "entropy", len(self.tally.micro_batches))
            if record.loss
            else None
        )
        record.logged = replace(rollout_means(rollouts, self.facts), entropy=entropy)
        if self.facts.tool_names:
            rounds = sum(len(generation.rounds) for generation in generations)
            calls, failures = (
                latest_mean(self._trainer._metrics["train"], f"tools/{key}_frequency", rounds)
                for key in ("call", "failure")
            )
            record.logged = replace(
                record.logged, tool_calls=max(calls or 0, record.logged.tool_calls or 0), tool_failures=failures
            )
        if self.scheduler is not None:
            record.routing, metrics = self.scheduler.report()
            record.metrics |= metrics
            for generation in generations:
                self._account.add_batch([played.rollouts for played in generation.rounds])
            if record.routing is not None:
                stock = (self._trainer.args.generation_batch_size or 0) * len(generations)
                self._account.add_left_out(stock, len(rollouts.routes), record.routing.rows_left_out)

    def _audit(self, record: StepRecord, fresh: Batch, totals: dict[str, Any], obstacle: str) -> None:
        if SAMPLER_LOGPS in fresh:
            fresh, ratio_totals = without_foreign_tokens(fresh, totals)
            if ratio_totals["count"] and self.facts.settings.ratio_audit:
                self.audited, metrics = Audited.of(fresh, ratio_totals), ratio_metrics(ratio_totals)
                record.metrics |= {f"ratio/{name}": value for name, value in metrics.items()}
                record.diagnosis = self._experiments.explain_gap(record.step, fresh, ratio_totals, obstacle)
        if "reference_gap" in totals and totals["tokens"] and not self.has_updated:
            gap = totals["reference_gap"] / totals["tokens"]
            record.reference_gap = self._experiments.compare_reference(record.step, fresh, gap, obstacle)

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


class ContainedObserver:
    """Runs the observer so that its errors, on whichever rank, cost the watching and not the run.

    What it noted of a broken step cannot be trusted, so after one error it is off for good, on every rank. The guard
    then goes on as `GuardCallback` does, with what the trainer logs.
    """

    def __init__(self, trainer: TRLTrainer, observer: Observer, watch: Watch, builds_the_batch: bool) -> None:
        """With `builds_the_batch`, stock TRL's batch is not the one that the user asked for, so it cannot stand in."""
        self._trainer, self._observer, self._watch = trainer, observer, watch
        self._builds_the_batch = builds_the_batch
        self._deferred = DeferredError()  # of this rank. The others hear of it when they next meet.
        self._is_on = True

    def generate(self, rows: list[dict[str, Any]]) -> Batch:
        observer, policy = self._observer, self._observer.policy
        if self._builds_the_batch:
            generation = observer.assemble(rows)
            self._together(lambda: observer.note_generation(generation))
            return generation.batch
        trace = self._deferred.run(lambda: policy.new_trace(deferred=self._deferred)) if self._is_on else None
        if trace is None:
            return super(TRLTrainer, self._trainer)._generate_and_score_completions(rows)
        batch = generate(self._trainer, rows, trace)

        def note() -> Batch:
            return observer.note_generation(observer.assembler.as_given(policy.describe(dict(batch), trace)))

        return self._together(note) or batch

    def note_evaluation(self, rows: list[dict[str, Any]]) -> None:
        self._together(lambda: self._observer.note_evaluation(rows))

    def step_begins(self) -> None:
        if self._is_on:
            self._deferred.run(self._observer.step_begins)

    def add_loss(self, inputs: Batch, loss: ShapedLoss) -> None:
        if self._is_on or self._builds_the_batch:  # Routing asks the tally whether a step has any tokens.
            self._deferred.run(lambda: self._observer.tally.add_loss(inputs, loss))

    def before_update(self) -> StepRecord | None:
        return self._together(lambda: self._observer.before_update())

    def updated(self) -> None:
        if self._is_on:
            self._deferred.run(lambda: self._observer.optimizer.updated())

    def after_update(self, record: StepRecord | None, is_final: bool) -> StepRecord | None:
        def complete() -> StepRecord:
            assert record is not None
            record.final = is_final
            self._observer.after_update(record)
            return record

        completed = self._together(complete)
        if not self._is_on:
            self._deferred.run(lambda: setattr(self._observer, "tally", StepTally()))
        return completed

    def _together(self, action: Callable[[], T]) -> T | None:
        if not self._is_on:
            return None

        def unless_it_failed_before() -> T:
            self._deferred.reraise()
            return action()

        result, error = attempt_together(unless_it_failed_before, self._trainer.accelerator.num_processes)
        if error:
            self._is_on, self._observer.has_updated = False, True
            self._watch.facts.evidence = frozenset({Evidence.LOGS})
            consequence = "From here on it reads only the logs: it skips no update, and does not adapt β."
            self._watch.part_failed("watching a step", error, self._watch.history.step + 1, True, consequence)
        return result


def standing_notes(facts: RunFacts) -> list[str]:
    return [what_is_lost(facts.blind_spot)] if facts.blind_spot else []
