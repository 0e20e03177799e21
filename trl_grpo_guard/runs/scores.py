"""A stored run's scores, and the checkpoints that are its own."""

import math
from pathlib import Path

from ..monitor.logged import Logged, reward_means
from ..monitor.snapshot import SCORES
from ..stats import Series
from . import files
from .reading import LogReader, is_of_another_run
from .stored_log import StoredLog


def scores_of(rows: list[dict[str, float]]) -> dict[str, Series]:
    """By the keys of `SCORES`."""
    scores = {name: Series() for name in SCORES}
    for row in rows:
        # Under routing, TRL's mean says little of the policy, and `Logged` knows what does.
        is_plain = "reward" in row and "guard/tasks/mastered" not in row
        reward = row["reward"] if is_plain else Logged.from_row(row, 1).reward
        for name, value in zip(SCORES, (row.get("guard/shadow/score"), row.get("eval_reward"), reward), strict=True):
            scores[name].add(int(row["step"]), value)
    return scores


def rewards_of(log: StoredLog) -> str:
    """The reward functions and their weights, as far as the log and the settings show them."""
    keys = dict.fromkeys((key for row in log.rows[:: len(log.rows) // 50 + 1] for key in row), math.nan)
    names, weights = sorted(reward_means(keys)), log.settings.get("reward_weights")
    is_weighted = isinstance(weights, list) and any(weight != 1 for weight in weights)
    return ", ".join(names) + f", with weights {weights}" * is_weighted


def checkpoints_of(log: StoredLog) -> dict[int, Path]:
    """Those in the run's folder, or in the `output_dir` that its settings name."""
    named = log.settings.get("output_dir")
    # W&B keeps its runs in `wandb/`, in the working directory.
    bases = [log.folder.parent.parent, Path.cwd()] if isinstance(named, str) else []
    for folder in (log.folder, *(base / str(named) for base in bases)):
        try:
            states = [state for state in files.trainer_states(folder)[1:] if state.is_file()]
        except (OSError, ValueError):
            continue
        last = log.rows[-1]["step"] if log.rows else math.inf
        saved = {step: path.parent for path in states if (step := files.checkpoint_step(path.parent))}
        # A folder that was used again may still hold an earlier run's checkpoints, from steps that this one never did.
        interval = last / max(len(log.rows), 1)
        saved = {step: path for step, path in saved.items() if step <= log.reached or step < last + interval}
        if saved and ((folder == log.folder and not log.name) or _is_ours(saved[max(saved)], log)):
            return saved
    return {}


def _is_ours(checkpoint: Path, log: StoredLog) -> bool:
    state, *_ = LogReader().read(checkpoint / files.TRAINER_STATE)
    return isinstance(state, StoredLog) and not is_of_another_run(state, log)
