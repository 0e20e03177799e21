"""Runs controlled experiments when a gap calls for them. Weights, modes and random streams stay untouched."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, TypeVar

from ...audit.causes import History, diagnose_gap
from ...audit.rounding import BF16_ROUNDING, EXACT_FLOOR, judge_by_size, noise_floor
from ...audit.schedule import ExperimentSchedule
from ...core.containment import Failures, attempt
from ...core.records import GapDiagnosis
from ...engine.batches import Batch
from ..randomness import own_randomness
from ..ranks import Ranks
from . import probe, scoring
from .isolation import in_mode
from .tapped import TappedTrainer
from .token_views import gap_profile

T = TypeVar("T")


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
        self._schedule, self._history = ExperimentSchedule(), History()
        self._anchor: Batch | None = None

    def explain_gap(self, step: int, batch: Batch, gap: float, obstacle: str) -> GapDiagnosis | None:
        """`gap` is that of all ranks, so all of them take the same branch."""
        diagnosis = None
        if self._schedule.is_due(step, gap):
            obstacle = obstacle or ("the experiments failed" if self._failures.is_off("experiments") else "")
            results = [] if obstacle else self._on_all_ranks(step, lambda: self._diagnose(batch))
            if results:
                diagnosis, self._history = max(results, key=lambda result: result[0].gap)
                diagnosis = replace(diagnosis, gap=gap)
            else:
                rounding = probe.rounding_of(self._trainer) if self._samples_itself else BF16_ROUNDING
                diagnosis = judge_by_size(gap, obstacle or "the experiments failed", rounding)
            self._schedule.note(diagnosis)
        elif gap <= EXACT_FLOOR:
            self._history = History(gap if self._history.baseline is None else self._history.baseline)
        if not self._samples_itself and self._schedule.is_at_its_best(gap):
            self._anchor = batch
        return diagnosis

    def compare_reference(self, step: int, batch: Batch, gap: float, obstacle: str) -> tuple[float, float] | None:
        """The gap and its floor. Dropout makes a gap too, so one that shows is measured again in eval mode."""
        trainer = self._trainer
        floor = noise_floor(probe.rounding_of(trainer))
        if gap <= floor:
            return gap, floor

        def measure() -> float:
            rows = scoring.select(batch, range(min(probe.ROWS, len(batch["prompt_ids"]))))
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

    def _diagnose(self, batch: Batch) -> tuple[GapDiagnosis, History] | None:
        trainer = self._trainer
        capture = trainer._capture if self._samples_itself else None
        trials = probe.run_trials(trainer, batch, self._anchor, capture, self._given_prompts)
        if trials is None:
            return None
        diagnosis, history = diagnose_gap(trials, self._history)
        profile, worst = gap_profile(batch, trainer._tokenizer)
        return replace(diagnosis, profile=profile | {"worst_tokens": [asdict(token) for token in worst]}), history

    def _on_all_ranks(self, step: int, experiment: Callable[[], T | None]) -> list[T]:
        with own_randomness(self._ranks.device, seed=step):
            outcomes = self._ranks.objects(attempt(experiment))
        if error := next((error for _, error in outcomes if error), None):
            self._failures.switch_off("experiments", error)
            return []
        return [result for result, _ in outcomes if result is not None]
