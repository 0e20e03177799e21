"""Runs controlled experiments when a gap calls for them. Weights, modes and random streams stay untouched."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, TypeVar

from ...audit.causes import History, diagnose_gap
from ...audit.requested import PROCESSED, named_by_settings
from ...audit.rounding import BF16_ROUNDING, EXACT_FLOOR, judge_by_size, noise_floor
from ...audit.schedule import ExperimentSchedule
from ...core.containment import Failures, attempt
from ...core.records import Cause, GapDiagnosis
from ...engine import batches
from ...engine.batches import TRAINER_LOGPS, Batch
from ..randomness import own_randomness
from ..ranks import Ranks
from . import probe, scoring
from .capture import SamplerCapture
from .isolation import in_mode
from .tapped import TappedTrainer
from .token_views import WorstRows, gap_profile
from .vllm_settings import VllmSettings

T = TypeVar("T")
_FAILED = "the experiments failed"


class Experiments:
    def __init__(
        self,
        trainer: TappedTrainer,
        sampler: str,
        ranks: Ranks,
        failures: Failures,
        given_prompts: Mapping[tuple[int, int], Any],
    ) -> None:
        self._given_prompts = given_prompts
        self._trainer, self._ranks, self._failures = trainer, ranks, failures
        self._samples_itself = sampler == "generate"
        self._vllm = VllmSettings(trainer, ranks) if trainer.use_vllm else None
        self._schedule, self._history = ExperimentSchedule(), History()
        self._anchor: Batch | None = None
        self._latest: GapDiagnosis | None = None

    def explain_gap(self, step: int, batch: Batch, totals: Mapping[str, Any], obstacle: str) -> GapDiagnosis | None:
        """`totals` are the ratio's sums over all ranks, so all of them take the same branch."""
        diagnosis, gap = None, float(totals["gap"] / totals["count"])
        # A server that reports raw log-probs agrees with the trainer whatever it does to them afterwards.
        may_hide = self._vllm is not None and self._vllm.logprobs_mode != PROCESSED and self._latest is None
        if self._schedule.is_due(step, gap) or may_hide:
            obstacle = obstacle or (_FAILED if self._failures.is_off("experiments") else "")
            results = [] if obstacle else self._on_all_ranks(step, lambda: self._diagnose(batch))
            if results:
                diagnosis, self._history = max(results, key=lambda result: result[0].gap)
                diagnosis = replace(diagnosis, gap=gap)
            else:
                diagnosis = self._without_experiments(step, batch, totals, obstacle or _FAILED)
            self._schedule.note(diagnosis)
            self._latest = diagnosis
        if gap <= EXACT_FLOOR:
            self._history = History(gap if self._history.baseline is None else self._history.baseline)
            hidden = (
                [cause for cause in self._latest.causes if "logprobs_mode" in cause.details] if self._latest else []
            )
            diagnosis = replace(self._latest, gap=gap, causes=hidden) if self._latest and hidden else None
        if not self._samples_itself and self._schedule.is_at_its_best(gap):
            self._anchor = batches.moved_to(probe.telling_rows(batch), "cpu")
        return diagnosis

    def score_dropped(self, step: int, batch: Batch) -> Batch | None:
        """A few rows that no loss will see, with the trainer's log-probs. A broken sampler may spoil every group."""
        if self._failures.is_off("experiments"):
            return None
        count = len(batch["prompt_ids"])
        rows = scoring.select(batch, range(count)[:: max(count // probe.ROWS, 1)][: probe.ROWS])

        def score() -> None:
            with in_mode(self._trainer.model, training=True):
                rows[TRAINER_LOGPS] = scoring.score(self._trainer, rows).float()

        self._on_all_ranks(step, score)
        return None if self._failures.is_off("experiments") else rows

    def compare_reference(self, step: int, batch: Batch, gap: float, obstacle: str) -> tuple[float, float] | None:
        """The gap and its floor. Dropout makes a gap too, so one that shows is measured again in eval mode."""
        trainer = self._trainer
        floor = noise_floor(probe.rounding_of(trainer))
        if gap <= floor:
            return gap, floor

        def measure() -> float:
            rows = scoring.select(batch, range(min(probe.ROWS, len(batch["prompt_ids"]))))
            rows = batches.moved_to(rows, self._ranks.device)
            with in_mode(trainer.model, training=False):
                difference = scoring.score(trainer, rows) - scoring.score_reference(trainer, rows)
            return float(difference.abs()[rows["completion_mask"].bool()].mean().nan_to_num())

        gaps = [] if obstacle else self._on_all_ranks(step, measure)
        return (max(gaps), floor) if gaps else None

    def state_dict(self) -> dict[str, Any]:
        return {"schedule": asdict(self._schedule), "history": asdict(self._history)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A restart is when settings get changed, so any gap is examined afresh.
        self._schedule = replace(ExperimentSchedule(**state["schedule"]), examined_gap=0.0, runs=0)
        self._history = History(**state["history"])

    def _settings(self) -> SamplerCapture | VllmSettings | None:
        if self._samples_itself:
            return self._trainer._capture
        return None if self._vllm is None or self._vllm.is_greedy else self._vllm

    def _without_experiments(self, step: int, batch: Batch, totals: Mapping[str, Any], why: str) -> GapDiagnosis:
        trainer, count = self._trainer, float(totals["count"])
        gap, signed = float(totals["gap"] / count), float(totals["log_ratio"] / count)
        rounding = probe.rounding_of(trainer) if self._samples_itself else BF16_ROUNDING
        diagnosis = judge_by_size(gap, why, rounding, signed, count)

        def read_settings() -> list[Cause] | None:
            if (settings := self._settings()) is None or trainer.rollout_func is not None:
                return None
            chain = settings.processors_after(batch["prompt_ids"][0].to(self._ranks.device))
            mode = self._vllm.logprobs_mode if self._vllm else None
            return named_by_settings(chain, mode, trainer.args.temperature, max(gap, EXACT_FLOOR))

        named = [] if self._failures.is_off("experiments") else self._on_all_ranks(step, read_settings)
        return replace(diagnosis, causes=named[0]) if named and named[0] else diagnosis

    def _diagnose(self, batch: Batch) -> tuple[GapDiagnosis, History] | None:
        trainer = self._trainer
        trials = probe.run_trials(trainer, batch, self._anchor, self._settings(), self._given_prompts)
        if trials is None:
            return None
        diagnosis, history = diagnose_gap(trials, self._history)
        worst = [asdict(token) for token in WorstRows.of(batch).tokens(trainer._tokenizer)]
        return replace(diagnosis, profile=gap_profile(batch) | {"worst_tokens": worst}), history

    def _on_all_ranks(self, step: int, experiment: Callable[[], T | None]) -> list[T]:
        with own_randomness(self._ranks.device, seed=step):
            outcomes = self._ranks.objects(attempt(experiment))
        if error := next((error for _, error in outcomes if error), None):
            self._failures.switch_off("experiments", error)
            return []
        return [result for result, _ in outcomes if result is not None]
