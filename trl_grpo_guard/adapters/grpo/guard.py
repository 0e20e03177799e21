"""Follows one run, step by step: tally, gather, experiment, decide on the update, and run the checks."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...audit.tokens import ratio_metrics
from ...core.findings import Finding
from ...core.records import ROUTES, Rollouts, StepRecord, Update
from ...core.settings import GuardSettings
from ...core.storage import GUARD_DIR
from ...engine.runner import Monitor, attempt
from ...health.metrics import rollout_metrics
from ...objective.kl import next_beta
from ...objective.metrics import objective_metrics
from ...routing.groups import success_column
from . import updates
from .assembly import assemble
from .batches import SAMPLER_LOGPS, Batch
from .experiments import Experiments
from .extensions import Extensions
from .isolation import own_randomness
from .loss import reshapes_kl
from .ranks import Ranks
from .rounds import Round
from .shadow import Shadow
from .tally import StepTally, without_foreign_tokens

_MOST_SAVED_BATCHES = 10


class Guard:
    def __init__(self, trainer: Any, settings: GuardSettings, extensions: Extensions, trains: bool = True) -> None:
        self.trainer, self.extensions = trainer, extensions
        self.run = extensions.describe_run(trainer, settings)
        self.ranks = Ranks(trainer.accelerator)
        self.success_column = success_column(settings, self.run.reward_names)
        self.scheduler = extensions.build_scheduler(trainer, settings) if settings.group_routing and trains else None
        self.monitor = Monitor(extensions.checks)
        self.needs_sampler_logps = settings.ratio_audit or settings.sampler_correction is not None
        self.tally = StepTally()
        self.step = trainer.state.global_step + 1
        self.routes = dict.fromkeys(ROUTES, 0)
        self.audited: tuple[Batch, dict[str, Any]] | None = None  # the latest compared batch, and its sums
        self.latest_round: Round | None = None
        self._experiments, self._shadow = Experiments(self), Shadow(self)
        self._weights: updates.WeightSample | None = None
        self._effect_measured = False
        self._generated_tokens = self._saved_batches = 0

    def generate(self, rows: list[dict[str, Any]]) -> Batch:
        generation = assemble(self, rows)
        self.tally.add_generation(generation)
        self.latest_round = generation.last_round
        return generation.batch

    def fail(self, name: str, error: str) -> None:
        self.monitor.switch_off(name, self.step, error)

    def measure(self, extra: dict[str, torch.Tensor], obstacle: str = "") -> StepRecord:
        """Read the step's sums from all ranks, and look into what they show while the weights are still the same."""
        tally, settings = self.tally, self.run.settings
        fresh = tally.fresh_batch(self.trainer._tokenizer.pad_token_id)
        totals = self.ranks.reduce(tally.totals(fresh, self.run.sampler == "rollout_func") | extra)
        record = StepRecord(self.step, False, objective_metrics(totals), None, self.run, totals)
        if self.trainer.beta:
            record.metrics["kl/beta"] = self.trainer.beta
        if fresh is None:
            return record

        self._note_rollouts(record)
        if SAMPLER_LOGPS in fresh:
            fresh, ratio_totals = without_foreign_tokens(fresh, totals)
            if ratio_totals["count"] and settings.ratio_audit:
                self.audited = fresh, ratio_totals
                record.metrics |= {f"ratio/{name}": value for name, value in ratio_metrics(ratio_totals).items()}
                record.diagnosis = self._experiments.explain_gap(fresh, record.metrics["ratio/sampler_gap"], obstacle)
        if "reference_gap" in totals and totals["tokens"] and not self.trainer._has_updated:
            gap = totals["reference_gap"] / totals["tokens"]
            record.reference_gap = self._experiments.compare_reference(fresh, gap, obstacle)
        return record

    def before_update(self) -> StepRecord:
        trainer, settings = self.trainer, self.run.settings
        if not self.tally.micro_batches and self._intervenes():
            raise RuntimeError(
                "Routing and the guard's objective work through GRPOTrainer's own loss, and this subclass does not "
                "call it. Call super() in its compute_loss and _compute_loss, or switch those settings off."
            )
        parameters = [] if trainer.is_deepspeed_enabled else updates.with_gradients(trainer.optimizer)
        record = self.measure({"gradient": updates.gradient_norm(parameters)}, self._obstacle())
        if trainer.is_deepspeed_enabled:
            record.update = Update(gradient_not_checked="DeepSpeed updates inside its backward pass")
            trainer._has_updated = True
            return record

        scaled = trainer.accelerator.scaler is not None
        non_finite = not math.isfinite(record.totals["gradient"]) and not scaled
        nothing_left = settings.group_routing and not record.totals.get("tokens")
        skipped = nothing_left or (non_finite and settings.skip_non_finite)
        not_checked = "the fp16 scaler skips non-finite updates itself" if scaled else ""
        record.update = Update(non_finite, skipped, not_checked, saved_batch=self._save_batch() if non_finite else None)
        if skipped:
            trainer.optimizer.zero_grad(set_to_none=True)  # Zeros would still move Adam.
        else:
            trainer._has_updated = True
            if self._should_measure_effect(record):
                self._weights = updates.WeightSample(parameters)
        return record

    def after_update(self, record: StepRecord) -> list[Finding]:
        """Finish the record, run the checks, and return all that they find now."""
        trainer, settings = self.trainer, self.run.settings
        assert record.update is not None
        if self._weights is not None:
            counts, self._weights = self.ranks.reduce(self._weights.totals()), None
            if counts["pushed"] >= 32:
                self._effect_measured = True
                record.update = replace(record.update, changed_share=counts["changed"] / counts["pushed"])
                record.metrics["update/changed_share"] = counts["changed"] / counts["pushed"]
        record.metrics["update/skipped"] = float(record.update.skipped)
        if self.run.has_shadow and record.is_due(settings.shadow_steps):
            self.evaluate_shadow(record)
        if settings.adaptive_beta:
            trainer.beta = next_beta(trainer.beta, record.metrics.get("kl/value"), settings)
        self.tally = StepTally()
        return self.check(record)

    def evaluate_shadow(self, record: StepRecord) -> None:
        if "shadow_gap" not in self.monitor.switched_off:
            record.shadow, error = attempt(lambda: self._shadow.evaluate(self.latest_round))
            if error := next(filter(None, self.ranks.objects(next(iter(self._shadow.errors), error))), None):
                self.fail("shadow_gap", error)

    def check(self, record: StepRecord) -> list[Finding]:
        found = self.monitor.run_builtin(record)
        if self.monitor.has_own_checks:
            with own_randomness(self.ranks.device):
                found += self.monitor.run_own(record, self.ranks.objects)
        return found

    def state_dict(self) -> dict[str, Any]:
        return {
            "beta": self.trainer.beta,
            "monitor": self.monitor.state_dict(),
            "experiments": self._experiments.state_dict(),
            "scheduler": self.scheduler.state_dict() if self.scheduler else None,
            "routes": self.routes,
            "generated_tokens": self._generated_tokens,
            "effect_measured": self._effect_measured,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        settings = self.run.settings
        if settings.adaptive_beta and state["beta"]:
            self.trainer.beta = min(max(state["beta"], settings.beta_min), settings.beta_max)
        self.monitor.load_state_dict(state["monitor"])
        self._experiments.load_state_dict(state["experiments"])
        if self.scheduler and state["scheduler"]:
            self.scheduler.load_state_dict(state["scheduler"])
        self.routes |= state["routes"]
        self._generated_tokens, self._effect_measured = state["generated_tokens"], state["effect_measured"]

    def _note_rollouts(self, record: StepRecord) -> None:
        generations = self.tally.generations
        record.rollouts = rollouts = Rollouts.concatenate([generation.rollouts for generation in generations])
        self._generated_tokens += int(rollouts.lengths.sum())
        for route in rollouts.routes:
            self.routes[route] += 1
        record.metrics |= rollout_metrics(rollouts, self.run) | {"tokens/generated": self._generated_tokens}
        record.metrics |= {key: float(np.mean([g.metrics[key] for g in generations])) for key in generations[0].metrics}
        entropies = self.trainer._metrics["train"].get("entropy", [])[-len(self.tally.micro_batches) :]
        if entropies and record.totals.get("tokens"):
            record.entropy = float(np.mean(entropies))
        if (scheduler := self.scheduler) is not None and scheduler.ledger is not None:
            record.metrics |= {f"tasks/{status}": count for status, count in scheduler.ledger.counts().items()}
            record.passed_over, record.newly_blocked = dict(scheduler.passed_over), list(scheduler.newly_blocked)
            scheduler.passed_over.clear()
            scheduler.newly_blocked.clear()

    def _intervenes(self) -> bool:
        settings = self.run.settings
        shaped = settings.sampler_correction or reshapes_kl(self.trainer.importance_sampling_level, settings)
        return bool(shaped or settings.group_routing or settings.adaptive_beta or self.extensions.step_reward_funcs)

    def _obstacle(self) -> str:
        """Why no experiment can run between the backward pass and the update."""
        if self.trainer.is_deepspeed_enabled:
            return "DeepSpeed has already updated the weights by the time that the gap is known"
        if self.trainer.is_fsdp_enabled and not self.trainer.accelerator.is_fsdp2:
            return "FSDP1 cannot take another forward pass between the backward pass and the update"
        return ""

    def _should_measure_effect(self, record: StepRecord) -> bool:
        # During warm-up and at the end of a decay, updates are meant to be tiny.
        rate = max(float(group["lr"]) for group in self.trainer.optimizer.param_groups)
        peak = max(float(group.get("initial_lr", group["lr"])) for group in self.trainer.optimizer.param_groups)
        due = not self._effect_measured or self.step % self.run.settings.signal_steps == 0
        return due and rate >= peak / 2 > 0 and 1e-4 < record.totals["gradient"] < math.inf

    def _save_batch(self) -> str | None:
        self._saved_batches += 1
        if self._saved_batches > _MOST_SAVED_BATCHES:
            return None
        folder = Path(self.trainer.args.output_dir, GUARD_DIR, "non_finite", f"step-{self.step}")
        saved = updates.save_batches(folder / f"rank-{self.ranks.index}.safetensors", self.tally.micro_batches)
        return str(folder) if any(self.ranks.objects(saved)) else None
