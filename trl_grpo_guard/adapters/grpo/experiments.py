"""Runs controlled experiments when a gap calls for them. Weights, modes and random streams stay untouched."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from ...audit.causes import BF16_ROUNDING, EXACT_FLOOR, History, diagnose_gap, noise_floor
from ...audit.schedule import ExperimentSchedule
from ...core.records import Cause, GapDiagnosis
from ...engine.runner import attempt
from . import batches, probe, scoring
from .batches import Batch
from .isolation import in_mode, own_randomness
from .token_views import gap_profile

if TYPE_CHECKING:
    from .guard import Guard

_TYPICAL_LOGIT = 20.0  # for a noise floor where no logits are at hand


class Experiments:
    def __init__(self, guard: "Guard") -> None:
        self._guard = guard
        self._schedule, self._history = ExperimentSchedule(), History()
        self._anchor: Batch | None = None

    def explain_gap(self, batch: Batch, gap: float, obstacle: str) -> GapDiagnosis | None:
        """`gap` is that of all ranks, so all of them take the same branch."""
        guard, diagnosis = self._guard, None
        if self._schedule.is_due(guard.step, gap):
            obstacle = obstacle or ("the experiments failed" if "experiments" in guard.monitor.switched_off else "")
            results = [] if obstacle else self._on_all_ranks(lambda: self._diagnose(batch))
            if results:
                diagnosis, self._history = max(results, key=lambda result: result[0].gap)
                diagnosis = replace(diagnosis, gap=gap)
            else:
                diagnosis = self._without_experiments(gap, obstacle or "the experiments failed")
        elif gap <= EXACT_FLOOR:
            self._history = History(gap if self._history.baseline is None else self._history.baseline)
        if guard.run.sampler != "generate" and self._schedule.is_at_its_best(gap):
            self._anchor = batch
        return diagnosis

    def compare_reference(self, batch: Batch, gap: float, obstacle: str) -> tuple[float, float] | None:
        """The gap and its floor. Dropout makes a gap too, so one that shows is measured again in eval mode."""
        trainer = self._guard.trainer
        floor = noise_floor(probe.rounding_of(trainer), _TYPICAL_LOGIT)
        if gap <= floor:
            return gap, floor

        def measure() -> float:
            rows = batches.select(batch, range(min(probe.ROWS, len(batch["prompt_ids"]))))
            with in_mode(trainer.model, training=False):
                difference = scoring.score(trainer, rows) - scoring.score_reference(trainer, rows)
            return float(difference.abs()[rows["completion_mask"].bool()].mean().nan_to_num())

        gaps = [] if obstacle else self._on_all_ranks(measure)
        return (max(gaps), floor) if gaps else None

    def state_dict(self) -> dict[str, Any]:
        return {"schedule": asdict(self._schedule), "history": asdict(self._history)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A restart is when settings get changed, so any gap is examined afresh.
        self._schedule = replace(ExperimentSchedule(**state["schedule"]), examined_gap=0.0, runs=0)
        self._history = History(**state["history"])

    def _diagnose(self, batch: Batch) -> tuple[GapDiagnosis, History] | None:
        trainer = self._guard.trainer
        capture = trainer._capture if self._guard.run.sampler == "generate" else None
        trials = probe.run_trials(trainer, batch, self._anchor, capture)
        if trials is None:
            return None
        diagnosis, history = diagnose_gap(trials, self._history)
        profile, worst = gap_profile(batch, trainer._tokenizer)
        return replace(diagnosis, profile=profile | {"worst_tokens": [asdict(token) for token in worst]}), history

    def _on_all_ranks(self, experiment: Callable[[], Any]) -> list[Any]:
        guard = self._guard
        with own_randomness(guard.ranks.device, seed=guard.step):
            outcomes = guard.ranks.objects(attempt(experiment))
        if error := next((error for _, error in outcomes if error), None):
            guard.fail("experiments", error)
            return []
        return [result for result, _ in outcomes if result is not None]

    def _without_experiments(self, gap: float, reason: str) -> GapDiagnosis:
        own = self._guard.run.sampler == "generate"
        floor = noise_floor(probe.rounding_of(self._guard.trainer) if own else BF16_ROUNDING, _TYPICAL_LOGIT)
        cause = Cause("ratio.unexplained", gap) if gap > floor else Cause("ratio.precision", gap, {"in_sampler": False})
        return GapDiagnosis(gap, gap, floor, [cause], [], not_run=reason)
