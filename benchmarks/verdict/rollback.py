"""Does a rollback save a run? The task is addition, scored exactly on held-out rows.

The simple alternative is to keep every checkpoint of the stock run and pick the best afterwards.
"""

import tempfile
from collections.abc import Iterator
from typing import Any

from transformers import TrainerCallback

from trl_grpo_guard.demo.run import Accident

from ..common import MODELS, build, train_quietly
from ..routing.tasks import AdditionTask

SEEDS, STEPS, SAVE_STEPS, RATE = range(5), 200, 10, 3e-4


class BestCheckpoint(TrainerCallback):
    def __init__(self, task: AdditionTask) -> None:
        self.task, self.score = task, 0.0

    def on_save(self, *event: Any, model: Any, **_: Any) -> None:
        self.score = max(self.score, self.task.score(model, True)["pass_at_1"])
        model.train()


def _case(name: str) -> dict[str, Any]:
    return {
        "undisturbed": {},
        "rate too high": {"learning_rate": 20 * RATE, "warmup_steps": 60},
        "accident": {"callbacks": [Accident(after=64)]},
    }[name]


def _run(task: AdditionTask, case: str, seed: int, stock: bool) -> dict[str, Any]:
    options = task.rollout_settings | task.trainer_arguments | {"model": task.folder, "train_dataset": task.train}
    options |= {"learning_rate": RATE, "lr_scheduler_type": "linear", "max_steps": STEPS, "seed": seed}
    options |= {"per_device_train_batch_size": 64, "save_strategy": "steps", "save_steps": SAVE_STEPS}
    options |= {"save_total_limit": 2} | ({} if stock else {"max_rollbacks": 4}) | _case(case)
    with tempfile.TemporaryDirectory() as folder:
        trainer = build(stock, **options | {"output_dir": folder})
        if stock:
            trainer.add_callback(best := BestCheckpoint(task))
        train_quietly(trainer)
    result = {"case": case, "seed": seed, "arm": "stock" if stock else "guard", "steps": trainer.state.global_step}
    result["score"] = round(task.score(trainer.model, True)["pass_at_1"], 3)
    if stock:
        return result | {"best_checkpoint": round(best.score, 3)}
    lost = [found.evidence["steps_lost"] for found in trainer.findings if found.code == "guard.rolled_back"]
    return result | {"steps_lost": lost, "headline": trainer.verdict.headline}


def measure() -> Iterator[dict[str, Any]]:
    """Undisturbed, the guard trains exactly as stock does, so that case has one arm."""
    task = AdditionTask(MODELS)
    for seed in SEEDS:
        yield _run(task, "undisturbed", seed, stock=False)
        for case in ("rate too high", "accident"):
            yield from (_run(task, case, seed, stock) for stock in (True, False))
