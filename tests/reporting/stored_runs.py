"""Run folders written by hand through the real storage code, for states that training cannot be asked to produce."""

import json
from dataclasses import asdict, replace

import numpy as np

from trl_grpo_guard.monitor import storage
from trl_grpo_guard.monitor.feed import rollouts_from_groups
from trl_grpo_guard.monitor.findings import Finding
from trl_grpo_guard.monitor.snapshot import Link, Snapshot, TaskEntry, TokenRow, Verdict, WorstToken, status_of
from trl_grpo_guard.report.rollout_log import RolloutLog
from trl_grpo_guard.settings import RunSettings

HOSTILE = "</script><img src=planted onerror=document.title=1><a href='planted'>x</a> {{ 7*7 }} &lt; \"q\""


def make_snapshot(text="plain", failing=None, **changes):
    """`failing` has the status and the open codes of each link that fails."""
    links = {"path": ("ok", ""), "signal": ("ok", ""), "sampler": ("ok", ""), "reference": ("not checked", "")}
    links["progress"] = ("ok", "the reward rose")
    links = [Link(name, *state) for name, state in (links | (failing or {})).items()]
    snapshot = Snapshot(
        step=20,
        max_steps=20,
        state="finished",
        written_at=0.0,
        verdict=Verdict(20, "the stored headline.", links, status_of(links)),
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
        stored = asdict(snapshot)
        if not snapshot.verdict.still_open:  # As in format 4, the failing links then say what is open.
            del stored["verdict"]["still_open"]
        storage.write_json(guard / storage.SNAPSHOT_FILE, stored)
    if findings is not None:
        storage.write_lines(guard / storage.FINDINGS_FILE, [finding.to_dict() for finding in findings])
    if metrics is not None:
        storage.write_lines(guard / storage.METRICS_FILE, metrics)
    return folder


def make_rollouts(text="plain", groups=2):
    """Each group has a winner, and a loser that was cut off. The later the group, the less its winner earns."""
    rewards = [[1 / (group + 1), 0.0] for group in range(groups)]
    prompts = [f"question {group}" for group in range(groups)]
    completions = [[f"won {text}", f"lost {text}"]] * groups
    made = rollouts_from_groups(rewards, prompts, completions, [[3, 8]] * groups, [[0, 1]] * groups, RunSettings())
    return replace(made, advantages=np.array([[0.5, -0.5]] * groups))


def store_rollouts(folder, steps, findings=(), room_mb=100, log=None, text="at", groups=2):
    log = log or RolloutLog(folder, room_mb)
    for step in steps:
        so_far = [finding for finding in findings if finding.step <= step]
        log.add(step, make_rollouts(f"{text} {step}", groups), ["exact"], so_far)
    return log


def make_rollback(from_step, to_step):
    evidence = {"from_step": from_step, "to_step": to_step, "cause": "progress.collapse"}
    return make_finding("guard.rolled_back", "info", to_step, evidence=evidence, subject="1")


def store_rolled_back_run(folder, text="at"):
    """It began to fall at step 14, was found collapsed at step 30, went back to step 10 and ended at step 20."""
    collapse = make_finding(
        "progress.collapse", "error", 30, message="The reward fell from step 14.", evidence={"since_step": 14}
    )
    log = store_rollouts(folder, range(1, 31), [collapse], text="first try at")
    log.begin(10, rollback=1)
    store_rollouts(folder, range(11, 21), log=log, text=text)
    given_up = [{"step": step, "reward": 0.5 if step < 14 else 0.0} for step in range(11, 31)]
    storage.write_lines(folder / "guard" / "abandoned" / "1.jsonl", given_up)
    return store_run(folder, make_snapshot(), [collapse, make_rollback(30, 10)], make_metrics())


def store_settings(folder, **settings):
    storage.write_json(folder / "guard" / "settings.json", settings)
    return folder


def store_stock_run(folder, rewards):
    folder.mkdir(parents=True, exist_ok=True)
    history = [{"step": step, "reward": reward} for step, reward in enumerate(rewards, start=1)]
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    return folder
