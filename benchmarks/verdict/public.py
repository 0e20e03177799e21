"""The guard and rldoctor on the logs of public runs, against labels that a model gave them from plots.

The folder has `RUN/trainer_state.json` for each run, and `labels.json`. It needs `pip install rldoctor==0.2.0`.
"""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trl_grpo_guard import read_run

# For each label, our code and the nearest of rldoctor's detectors. It has none for a collapse, so `plateau` counts.
NAMES = {
    "collapse": ("progress.collapse", "plateau"),
    "flat": ("progress.stalled", "plateau"),
    "no_signal": ("signal.weak", "advantage_collapse"),
    "truncated": ("completion.truncated", "length_pathology"),
}
TOOLS = ("guard", "rldoctor")
UNITS = ((1, -5), (10, 0), (0.001, 3))  # factors and offsets


def _in_other_units(row: dict[str, Any], factor: float, offset: float) -> dict[str, Any]:
    """And under other names."""
    changed = {}
    for key, value in row.items():
        if re.fullmatch(r"(eval_)?(reward|reward_std|rewards/.*)", key) and isinstance(value, int | float):
            value = value * factor + offset * (not key.endswith("std"))
        changed[re.sub(r"(?<=rewards/)[^/]+", lambda name: name[0][::-1], key)] = value
    return changed


def _depends_on_units(log: Path) -> bool:
    def said(run: Any) -> Any:
        return run.verdict.status, sorted((found.code, found.severity, found.step) for found in run.findings)

    state, verdicts = json.loads(log.read_text()), []
    with tempfile.TemporaryDirectory() as folder:
        for units in UNITS:
            rows = [_in_other_units(row, *units) for row in state["log_history"]]
            (other := Path(folder, log.name)).write_text(json.dumps(state | {"log_history": rows}))
            verdicts.append(said(read_run(other)))
    return verdicts != [said(read_run(log))] * len(UNITS)


def _judged(log: Path) -> dict[str, Any]:
    from rl_doctor import diagnose, load_run

    run, theirs = read_run(log), diagnose(load_run(str(log))).findings
    return {
        "guard": {
            "named": sorted({found.code for found in run.findings}),
            "warned": sorted({found.code for found in run.findings if found.is_problem}),
            "depends_on_units": _depends_on_units(log),
        },
        "rldoctor": {
            "named": sorted(found.detector for found in theirs if found.severity.name not in ("OK", "SKIPPED")),
            "warned": sorted(found.detector for found in theirs if found.severity.name in ("WARNING", "CRITICAL")),
        },
    }


def _has_a_wrong_warning(run: dict[str, Any], tool: str) -> bool:
    backed = {NAMES[label][TOOLS.index(tool)] for label in run["labels"] if label in NAMES}
    return not backed.issuperset(run[tool]["warned"])


def measure(folder: Path) -> Iterator[dict[str, Any]]:
    """One row for each run, and then the totals."""
    runs = []
    for run in json.loads((folder / "labels.json").read_text()):
        labels = [each["label"] for each in run["clear"]] + ["healthy"] * run["healthy"]
        runs.append({"run": run["id"], "labels": labels} | _judged(folder / run["id"] / "trainer_state.json"))
    yield from runs
    yield {"counts": "changes with units", "guard": sum(run["guard"]["depends_on_units"] for run in runs)}

    def count(label: str, *tests: Any) -> dict[str, Any]:
        chosen = [run for run in runs if label in run["labels"]]
        tools = zip(TOOLS, tests, strict=True)
        return {"label": label, "runs": len(chosen)} | {
            tool: sum(test(run[tool]) for run in chosen) for tool, test in tools
        }

    def has(kind: str, *names: str) -> Any:
        return lambda said: not set(names).isdisjoint(said[kind])

    for label, names in NAMES.items():
        for kind in ("named", "warned"):
            yield {"counts": kind} | count(label, *(has(kind, name) for name in names))
    well = [run for run in runs if {"learning", "steady_high"} & {*run["labels"]} and "collapse" not in run["labels"]]
    wrong = {tool: sum(_has_a_wrong_warning(run, tool) for run in well) for tool in TOOLS}
    yield {"counts": "a warning that no label backs", "label": "does well", "runs": len(well)} | wrong
