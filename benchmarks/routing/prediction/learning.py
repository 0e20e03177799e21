"""One learning curve each for predicted prompts and for DAPO-style sampling: one seed, and no tuning."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from datasets import Dataset

from trl_grpo_guard.demo.budget import TokenBudget
from trl_grpo_guard.monitor import storage

from ...common import build, logged, train_quietly
from ..tables import table
from ..training import Curve
from . import sums

TOKENS, POINTS, HELD_OUT, TRAINED_LAYERS = 15_000, 4, 160, 10
ARMS = {"predicted": "Predicted prompts", "uniform": "DAPO-style sampling"}


def measured(results: Path) -> list[dict[str, Any]]:
    path = results / "learning.jsonl"
    stored = storage.read_lines(path) if path.exists() else []
    for arm in [arm for arm in ARMS if arm not in [line["arm"] for line in stored]]:
        stored.append(_train(arm))
        storage.write_lines(path, stored)
    return stored


def describe(results: Path) -> str:
    rows = [
        [
            ARMS[run["arm"]],
            *(", ".join(format(value, style) for value in run["curve"][name]) for name, style in _COLUMNS.items()),
            f"{run['live_share']:.0%}",
            f"{run['prediction_seconds']:.0f}",
        ]
        for run in measured(results)
    ]
    header = ["Arm", "Tokens", "Steps", "Seconds", "pass@1", "Groups with signal", "Wall seconds spent predicting"]
    return "## Learning on SmolLM2\n\n" + table(header, rows)


_COLUMNS = {"tokens": ".0f", "step": ".0f", "seconds": ".0f", "pass_at_1": ".3f"}


def _train(arm: str) -> dict[str, Any]:
    parts, rows, live = sums.load(), sums.draw_sums("mixed", 3000), []
    model, tokenizer = parts["model"], parts["processing_class"]
    model.requires_grad_(False).model.layers[-TRAINED_LAYERS:].requires_grad_(True)
    curve = Curve(
        lambda model, final: {"pass_at_1": sums.mean_chance(model, tokenizer, rows[:HELD_OUT])}, TOKENS, POINTS
    )
    with TemporaryDirectory() as folder:
        trainer = build(
            **parts,
            output_dir=folder,
            reward_funcs=sums.right_number,
            train_dataset=Dataset.from_list(rows[HELD_OUT:]),
            callbacks=[curve, TokenBudget(TOKENS, curve.advance)],
            checks=lambda record: live.extend((record.rollouts.routes == "train").tolist()),
            group_routing=True,
            prompt_selection=arm,
            refill_rounds=4,
            ratio_audit=False,
            per_device_train_batch_size=32,
            max_completion_length=sums.COMPLETION_LENGTH,
            learning_rate=3e-5,
            seed=0,
        )
        train_quietly(trainer)
    seconds = round(sum(logged(trainer, "guard/routing/prediction_seconds")), 1)
    result = {"arm": arm, "curve": dict(curve.columns), "live_share": round(sum(live) / len(live), 3)}
    return result | {"prediction_seconds": seconds, "predicted_share": logged(trainer, "guard/routing/predicted_share")}
