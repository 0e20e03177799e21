"""Run folders written by hand through the real storage code, for states that training cannot be asked to produce."""

import json
from dataclasses import asdict, replace

from trl_grpo_guard.core import storage
from trl_grpo_guard.core.findings import Finding
from trl_grpo_guard.core.snapshot import Link, Snapshot, TaskEntry, TokenRow, Verdict, WorstToken

HOSTILE = "</script><img src=planted onerror=document.title=1><a href='planted'>x</a> {{ 7*7 }} &lt; \"q\""


def make_snapshot(text="plain", failing=None, **changes):
    """`failing` has the status and the open codes of each link that fails."""
    links = {"path": ("ok", ""), "signal": ("ok", ""), "sampler": ("ok", ""), "reference": ("not checked", "")}
    links = [Link(name, *state) for name, state in (links | (failing or {})).items()]
    snapshot = Snapshot(
        step=20,
        max_steps=20,
        state="finished",
        written_at=0.0,
        verdict=Verdict(20, "the stored headline.", links),
        gap_histogram={"edges": [1e-6, 1e-3, 1.0], "counts": [3, 1]},
        ratio_histogram={"edges": [0.0, 1.0, 2.0], "counts": [1, 3]},
        routes={"train": 6, "mastered": 2},
        task_counts={"staged": 1},
        tasks=[TaskEntry(f"task {text}", "staged", 2, 4, True, 0.25, 9, 0, 20)],
        token_rows=[TokenRow(f"prompt {text}", [text, "reply", "end"], [0.7, None, -1e-6], [True, False, True])],
        worst_tokens=[WorstToken(0, 0, f"context {text}", text, -1.0, -0.3)],
    )
    return replace(snapshot, **changes)


def make_finding(code="ratio.temperature", severity="warning", step=1, text="plain", **changes):
    sample = {"prompt": f"asked {text}", "completion": f"answered {text}", "reward": 0.125}
    evidence = {"summary": "They differ by 0.57.", "samples": [sample]}
    return replace(Finding(code, severity, step, f"{code} happened.", evidence, f"Undo {code}."), **changes)


def make_metrics(steps=20, **extra):
    routes = {"guard/groups/train": 0.75, "guard/groups/mastered": 0.25}
    return [{"step": step, "reward": step / steps, "loss": 0.5, **routes, **extra} for step in range(1, steps + 1)]


def store_run(folder, snapshot=None, findings=None, metrics=None):
    guard = folder / storage.GUARD_DIR
    if snapshot is not None:
        storage.write_json(guard / storage.SNAPSHOT_FILE, asdict(snapshot))
    if findings is not None:
        storage.write_lines(guard / storage.FINDINGS_FILE, [finding.to_dict() for finding in findings])
    if metrics is not None:
        storage.write_lines(guard / storage.METRICS_FILE, metrics)
    return folder


def store_stock_run(folder, rewards):
    folder.mkdir(parents=True, exist_ok=True)
    history = [{"step": step, "reward": reward} for step, reward in enumerate(rewards, start=1)]
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    return folder
