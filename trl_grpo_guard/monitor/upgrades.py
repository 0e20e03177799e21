"""Opens the state of formats 1 to 3, in which each check kept its own."""

from typing import Any

import numpy as np

from ..stats import Fall
from .history import History

_RENAMED = {"progress": "collapse", "logged_signal": "signal", "never_earned": "constant_reward"}
_SOURCE_OF_CODE = {"progress.stalled": "stall", "progress.plateau": "plateau"}
_MOVES = ("learning_rate", "grad_norm", "kl", "entropy", "length", "truncated")


def from_format_3(state: dict[str, Any], history: History) -> dict[str, Any]:
    """Fills the history with all that looks back over the whole run. Windows over the latest steps start afresh."""
    checks, log = state["checks"], state["log"]
    _add_scores(history, checks.get("progress", {}))
    _add_shadow(history, checks.get("shadow_gap", {}))
    _add_trends(history, checks.get("behavior_drift", {}).get("trends", {}))
    solved, keys = checks.get("solved", {}), ("contests", "marks", "ties")
    tasks = {task for key in keys for task in solved.get(key, {})}
    history.notes["tasks"] = {task: {key: solved.get(key, {}).get(task, []) for key in keys} for task in tasks}
    for _, step, groups, height in solved.get("height", []):
        _add(history, "height", step, height, groups)
    if (scale := checks.get("reward_scale", {})).get("lowest") is not None:
        history.widen("score", np.array([scale["lowest"], scale["highest"]], float))
    if checks.get("reference", {}).get("judged"):
        history.notes["reference was compared"] = True
    # What has happened once need not be shown again. Each of these is asked for its highest value.
    for name, (check, key) in {
        "success": ("path", "ever_succeeded"),
        "trained tokens": ("trained_tokens", "ever_trained"),
        "stop is trained": ("trained_stop", "is_trained"),
        "tool_calls": ("tool_use", "was_called"),
    }.items():
        _add(history, name, 0, 1.0 if checks.get(check, {}).get(key) else None, 1)
    _add(history, "tied", 0, 0.0 if checks.get("signal", {}).get("had_signal") else None, 1)

    def source(case: dict[str, Any]) -> str:
        code = log["findings"][case["latest"]]["code"]
        return _SOURCE_OF_CODE.get(code) or _RENAMED.get(case["source"], case["source"])

    cases = [case | {"source": source(case)} for case in log["cases"]]
    passed = {_RENAMED.get(name, name) if name != "progress" else name: text for name, text in state["passed"].items()}
    return state | {"log": log | {"cases": cases}, "passed": passed, "doubts": {}}


def _add(history: History, name: str, step: float, value: float | None, weight: float) -> None:
    history.move_to(int(step), False)
    history.add(name, value, weight)


def _add_scores(history: History, progress: dict[str, Any]) -> None:
    """A curve's rows held sums from the start: the step, points, values, two kinds of noise, and spreads."""
    memory = progress.get("memory", {})
    for name, score in progress.items():
        if name == "memory":
            continue
        rows, groups = np.array(score["curve"]["rows"], float), score["curve"]["groups"]
        for step, (_, points, total, _, _, spread) in zip(rows[1:, 0], np.diff(rows, axis=0).tolist(), strict=True):
            _add(history, name, step, total / points, points * groups)
            _add(history, f"spread/{name}", step, spread / points, points * groups)
        if fall := score["reading"]["fall"]:
            history.falls[name] = Fall(fall["before"], fall["after"], fall["since"], fall["lasted"], 2, 100.0)
    for step, *values in memory.get("history", []):
        for name, value in zip(_MOVES, values, strict=True):
            _add(history, name, step, value, 1)
    history.notes["typical/training"] = memory.get("typical", {})
    _add(history, "updated", 0, float(memory["has_updated"]) if memory else None, 1)


def _add_shadow(history: History, shadow: dict[str, Any]) -> None:
    if not shadow.get("first"):
        return
    history.widen("shadow", np.array(shadow["bounds"], float))
    if not history["shadow"].count:  # Format 1 kept only the first evaluation.
        mean, error = shadow["first"]
        _add(history, "shadow", 1, mean, history.facts.settings.shadow_size)
        _add(history, "spread/shadow", 1, error * history["shadow"].weight ** 0.5, history["shadow"].weight)
    for step, _, _, training, _ in shadow.get("history", []):
        _add(history, "score at shadow", step, training, 48)
    _add_trends(history, shadow.get("trends", {}))


def _add_trends(history: History, trends: dict[str, Any]) -> None:
    """Each kept its first steps and its latest: the rows of each, their sum, and the groups."""
    rewards = {f"reward/{index}": f"reward/{name}" for index, name in enumerate(history.facts.weights_by_reward)}
    for name, trend in trends.items():
        name = rewards.get(name, name)
        history.widen(name, np.array(trend["bounds"], float))
        history.notes[f"typical/{name}"] = trend["typical"]
        for step, (rows, total, groups, *_) in enumerate(trend["first"], 1):
            _add(history, name, step, total / rows, groups)
