"""A stored run's scores, and the checkpoints that are its own."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from ..monitor.best import find_best
from ..monitor.checkpoints import checkpoints_in, is_of_run, why_not_whole
from ..monitor.findings import Finding
from ..monitor.logged import Logged, reward_means
from ..monitor.snapshot import SCORES, Best, Snapshot
from ..stats import Series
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


def choose_best(
    log: StoredLog, scores: dict[str, Series], findings: Sequence[Finding], snapshot: Snapshot
) -> tuple[Best | None, Path | None]:
    """The step to ship, and the path of the best checkpoint that is whole and this run's own."""
    verdict = snapshot.verdict
    chosen = verdict.best.checkpoint if verdict.best else None
    first_step = log.rows[0]["step"] if log.rows else math.inf

    def may_ship(step: int, path: Path) -> bool:
        # The guard's log lacks the steps before it took over a stock run, but the guard knew their checkpoints.
        is_inherited = path.name == chosen and step < first_step
        return (is_inherited or is_of_run(path, log.rows)) and why_not_whole(path) is None

    open_codes = {finding.code for finding in findings if not verdict.has_cleared(finding)}
    for folder in _output_dirs(log):
        saved = checkpoints_in(folder)
        # A run that was killed may have saved another since its last verdict.
        for step, path in saved.items():
            if path.name == chosen and snapshot.state != "running" and may_ship(step, path):
                return verdict.best, path
        # Each check reads a whole `trainer_state.json`, so only those that would be named are checked.
        while saved:
            best = find_best(scores, findings, open_codes, saved)
            if best is None or best.checkpoint is None:
                break
            step = next(step for step, path in saved.items() if path.name == best.checkpoint)
            if may_ship(step, saved[step]):
                return best, saved[step]
            del saved[step]
    if verdict.best and not chosen:
        return verdict.best, None
    return find_best(scores, findings, open_codes, {}), None


def _output_dirs(log: StoredLog) -> list[Path]:
    """The run's folder, and the `output_dir` that its settings name."""
    folders, named = [log.folder], log.settings.get("output_dir")
    if isinstance(named, str):
        # W&B keeps its runs in `wandb/`, in the working directory.
        folders += [log.folder.parent.parent / named, Path.cwd() / named]
    return [folder for folder in dict.fromkeys(folders) if os.path.isdir(folder)]
