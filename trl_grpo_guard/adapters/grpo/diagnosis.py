"""The checks on one batch, with no update."""

import copy
from typing import Any

from trl.trainer.utils import (
    split_pixel_values_by_grid,
    split_tensor_dict,
    unsplit_pixel_values_by_grid,
)

from ...core.findings import Finding
from ...core.snapshot import Verdict
from .extensions import build_feed
from .guard import Guard
from .isolation import in_mode, off_the_record, own_randomness, swapped
from .publisher import verdict_of
from .shadow import find_overlap


class Diagnosis(list[Finding]):
    """The findings, and the verdict that they lead to."""

    verdict: Verdict


def diagnose(trainer: Any, guard: Guard) -> Diagnosis:
    """`guard` is a fresh one, so the run's own findings and ledger stay as they are."""
    args, ranks = trainer.args, guard.ranks
    # Scoring moves the adaptive entropy bonus, and reads a count that only the training loop sets.
    loop_state = {name: getattr(trainer, name) for name in ("entropy_coef", "_last_world_entropy")}
    loop_state |= {"_entropy_window_stats": None, "current_gradient_accumulation_steps": 1}
    with (
        own_randomness(ranks.device, args.seed + ranks.index),
        off_the_record(trainer, args.generation_batch_size, {}),
        swapped(trainer, _guard=guard, **loop_state),
        in_mode(trainer.model, training=True),
    ):
        feed = build_feed(trainer)
        prompts = [feed.row(feed.advance()) for _ in range(args.generation_batch_size // args.num_generations)]
        rows = [copy.deepcopy(row or {}) for row in prompts for _ in range(args.num_generations)]
        with trainer.accelerator.autocast():  # Training wraps the model in this, but only once it starts.
            batch = guard.generate(rows[ranks.my_part(len(rows))])
        for part in split_tensor_dict(split_pixel_values_by_grid(batch), args.steps_per_generation):
            trainer._compute_loss(trainer.model, unsplit_pixel_values_by_grid(part))
        record = guard.measure({})
        record.final = True
        guard.check(record)
        if guard.run.has_shadow and guard.extensions.has_dataset:
            overlap = find_overlap(guard.extensions.shadow_rows, trainer.train_dataset, record.step)
            guard.monitor.log.replace("shadow_overlap", [overlap] if overlap else [])
    diagnosis = Diagnosis(guard.monitor.log.findings)
    diagnosis.verdict = verdict_of(guard, record.step)
    return diagnosis
