"""The checks on one batch, with no update."""

import copy
from typing import Any

from trl.trainer.utils import split_pixel_values_by_grid, split_tensor_dict, unsplit_pixel_values_by_grid

from ...core.findings import Findings
from ...core.snapshot import Verdict
from ...core.totals import Totals
from ...engine.monitor import Monitor
from ..randomness import own_randomness
from ..ranks import Ranks
from .extensions import build_feed
from .isolation import in_mode, off_the_record, swapped
from .observer import Observer
from .sharding import ready_to_run
from .snapshots import standing_notes
from .tapped import TappedTrainer


class Diagnosis(Findings):
    """The findings, and the verdict that they lead to."""

    verdict: Verdict

    def _repr_html_(self) -> str:
        return self.verdict._repr_html_() + super()._repr_html_()


def diagnose(trainer: TappedTrainer, observer: Observer, monitor: Monitor) -> Diagnosis:
    """`observer` and `monitor` are fresh ones, so the run's own findings and ledger stay as they are."""
    ranks, groups, group_size = Ranks(trainer.accelerator), trainer._groups_per_generation, trainer.num_generations
    # Scoring moves the adaptive entropy bonus, and reads a count that only the training loop sets.
    loop_state = {name: getattr(trainer, name) for name in ("entropy_coef", "_last_world_entropy")}
    loop_state |= {"_entropy_window_stats": None, "current_gradient_accumulation_steps": 1}
    monitor.begin(trainer.state.global_step, None)
    with (
        own_randomness(ranks.device, trainer.args.seed + ranks.index),
        ready_to_run(trainer),
        off_the_record(trainer, groups * group_size, {}),
        swapped(trainer, **loop_state),
        in_mode(trainer.model, training=True),
    ):
        feed = build_feed(trainer)
        prompts = [feed.row(feed.advance()) for _ in range(groups)]
        rows = [copy.deepcopy(row or {}) for row in prompts for _ in range(group_size)]
        with trainer.accelerator.autocast():  # Training wraps the model in this, but only once it starts.
            batch: Any = split_pixel_values_by_grid(observer.generate(rows[ranks.my_part(len(rows))]))
        parts: list[Any] = split_tensor_dict(batch, monitor.facts.objective.steps_per_generation)
        for part in parts:
            trainer._compute_loss(trainer.model, unsplit_pixel_values_by_grid(part))
        record, _ = observer.measure(Totals())
        record.final = True
        monitor.observe(record)
        monitor.note("shadow_overlap", observer.shadow.find_overlap(record.step))
    diagnosis = Diagnosis(finding for finding in monitor.log.findings if finding.code != "guard.stopped")
    diagnosis.verdict = monitor.verdict(True, standing_notes(monitor.facts))
    return diagnosis
