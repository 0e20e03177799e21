"""Brings what earlier releases stored up to the present format. What is already in it passes unchanged."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from ..stats import Fall
from . import keys
from .checkpoints import TRAINER_STATE, last_training_row, log_history
from .findings import Finding, stored_finding
from .history import History, slice_key
from .snapshot import PROGRESS, Link, RunState, Snapshot, Verdict, status_of
from .storage import WRONG_SHAPE, from_stored, read_json
from .text import private

_RENAMED = {"progress": "collapse", "logged_signal": "signal", "never_earned": "constant_reward"}
_SOURCE_OF_CODE = {"progress.stalled": "stall", "progress.plateau": "plateau"}
_RENAMED_KEYS = {"height": keys.NORMALIZED_REWARD, "tasks": keys.REWARD_LEVELS}
_GONE = ("agreement", "latest_usual_text", "names_no_answer", "own_answer", "answer_by_luck")  # series and notes
_MOVES = ("learning_rate", "grad_norm", "kl", "entropy", "length", "truncated")

# Where the findings of formats 1 to 4 quote a value of the dataset.
_TASK = re.compile(r"""^Task (['"])(?!row \d+')(.*)\1(?= has never succeeded)""", re.DOTALL)
_SLICE = re.compile(r"(?<=rows with )(?![«‹])[^=]+=.*(?= never earn the reward| falls)", re.DOTALL)


def upgraded_state(state: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """All that the guard has stored in `checkpoint`.

    Up to format 4, the trainer told its checkpoints from another run's by a manifest of their files, and the callback
    by some logged values in one string.
    """
    if "last_log" in state:
        return state
    manifest: dict[str, Any] = {}
    with suppress(OSError, *WRONG_SHAPE):
        manifest = read_json(checkpoint / "guard_manifest.json")
    last_log: dict[str, Any] = {}
    if "history" in state:
        values = zip(("step", "loss", "reward", "grad_norm"), state["history"].split(), strict=True)
        row = {key: float(text) for key, text in values if text != "None"}
        last_log = last_training_row([row])
    elif _was_saved_over(checkpoint, manifest):
        last_log = {"step": -1}
    return state | {"last_log": last_log, "is_sound": manifest.get("sound", False)}


def _was_saved_over(checkpoint: Path, manifest: dict[str, Any]) -> bool:
    size = manifest.get("files", {}).get(TRAINER_STATE)
    rows = [row for row in log_history(checkpoint) or [] if "loss" in row]
    if size is None or not rows or size == (checkpoint / TRAINER_STATE).stat().st_size:
        return False
    return not any(key.startswith("guard/") for key in rows[-1])


def upgraded_config(attributes: dict[str, Any], as_default: Callable[[float], float]) -> dict[str, Any]:
    """The attributes of a pickled config. Up to format 4, `_unset` named those that showed a default."""
    attributes = dict(attributes)
    for name in attributes.pop("_unset", ()):
        attributes[name] = as_default(attributes[name]) if name == "beta" else None
    return attributes


def upgraded_monitor(state: dict[str, Any], history: History) -> dict[str, Any]:
    """The state of a `Monitor`. `history` is an empty one of the same run."""
    if "history" not in state:
        state = from_format_3(state, history) | {"history": history.state_dict()}
    findings = [upgraded_finding(stored_finding(each)).to_dict() for each in state["log"]["findings"]]
    return state | {
        "history": _with_declared_keys(_without_slice_labels(state["history"])),
        "last_good_steps": state.get("last_good_steps", state.get("doubts")),
        "log": state["log"] | {"findings": findings},
        "passed": {name: detail for name, detail in state["passed"].items() if name != "slices"},
        "rollbacks": [upgraded_rollback(each) for each in state.get("rollbacks", [])],
    }


def upgraded_rollback(rollback: dict[str, Any]) -> dict[str, Any]:
    findings = [upgraded_finding(stored_finding(each)) for each in rollback["findings"]]
    return rollback | {"findings": [finding.without_text().to_dict() for finding in findings]}


def upgraded_finding(finding: Finding) -> Finding:
    """With the dataset's values marked as private, and the audit's probes as such. Formats 1 to 4 did neither."""

    def marked(text: str) -> str:
        text = _TASK.sub(lambda match: f"Task {private(match[2])}", text)
        return _SLICE.sub(lambda match: private(match[0]), text)

    if "reward_code" in finding.evidence:
        finding = replace(finding, evidence=finding.evidence | {"from_probes": True})
    if finding.code == "guard.stopped":  # It quotes the message of its cause.
        return replace(finding, evidence=finding.evidence | {"summary": marked(finding.summary)})
    if finding.code == "path.blocked":
        return replace(finding, message=marked(finding.message))
    label = _SLICE.search(finding.message)
    if label and finding.code in ("reward.constant", "hacking.behavior_drift"):
        return replace(finding, message=marked(finding.message), evidence=finding.evidence | {"slice": label[0]})
    return finding


def stored_snapshot(stored: dict[str, Any], findings: Sequence[Finding]) -> Snapshot:
    """Read a snapshot of any format. A state that a later release has added reads as one that has not ended."""
    state = stored["state"] if stored.get("state") in get_args(RunState) else "running"
    return from_stored(Snapshot, stored | {"state": state, "verdict": stored_verdict(stored["verdict"], findings)})


def stored_verdict(stored: dict[str, Any], findings: Sequence[Finding]) -> Verdict:
    """Read a verdict of any format. `findings` are those of its run."""
    links = [from_stored(Link, link) for link in stored["links"]]
    links.sort(key=lambda link: link.name != PROGRESS)  # It came last up to format 4.
    fields: dict[str, Any] = {"links": links}
    if "status" not in stored:  # Up to format 3, only the words held these.
        lead = re.match(r"fix (\S+) first", stored["headline"])
        from_findings = ("Found earlier", "Likely effects", "A reward can rise", "The run was rolled back")
        fields["status"] = status_of(links)
        fields["lead"] = lead[1] if lead else ""
        fields["is_healthy"] = stored["headline"].startswith("Healthy")
        fields["remarks"] = [note for note in stored.get("notes", []) if not note.startswith(from_findings)]
    if "still_open" not in stored:
        fields["still_open"] = _open_by_links(links, findings)
    return from_stored(Verdict, stored | fields)


def _open_by_links(links: Sequence[Link], findings: Sequence[Finding]) -> list[tuple[str, str]]:
    """Up to format 4, a failing link listed its open codes, and had the status of the worst."""
    latest = {finding.key: finding for finding in findings}
    return [
        key
        for key, finding in latest.items()
        if finding.is_problem
        and any(link.status in ("error", finding.severity) and finding.code in link.detail for link in links)
    ]


def upgraded_ledger(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Formats 1 to 4 stored each task's name, which was `row N` for a task with none."""
    if "early_groups" not in columns:  # Its means took one group from each try.
        columns = columns | {"early_groups": columns["dry_tries"]}
    if "name" not in columns:
        return columns
    names, first_rows = np.char.decode(columns["name"], "utf-8", "ignore").astype(object), columns["position"].copy()
    for index, name in enumerate(names):
        row = re.fullmatch(r"row (\d+)", name)
        if row:
            names[index], first_rows[index] = "", int(row[1])
    return columns | {"name": names, "first_row": first_rows}


def _with_declared_keys(history: dict[str, Any]) -> dict[str, Any]:
    """Format 4 named series, ranges and notes by English phrases. Most keys of `keys.py` are those with underscores."""

    def renamed(name: str) -> str:
        kind, slash, rest = name.partition("/")
        if kind == "spread":  # The rest is a score's key, where it is else a name of the user's.
            rest = renamed(rest)
        return _RENAMED_KEYS.get(kind, re.sub("[ -]", "_", kind)) + slash + rest

    parts = ("series", "ranges", "falls", "notes")
    upgraded = {
        part: {renamed(name): each for name, each in history[part].items() if renamed(name) not in _GONE}
        for part in parts
    }
    if "tasks" in history["notes"]:
        upgraded["notes"][keys.REWARD_LEVELS] = {
            functions: {"varied": each["contests"], "usual_range": each["marks"], "tied_range": each["ties"]}
            for functions, each in history["notes"]["tasks"].items()
        }
    return history | upgraded


def _without_slice_labels(history: dict[str, Any]) -> dict[str, Any]:
    """Format 4 named a slice's series and ranges by its label."""
    labels = {name.partition("/")[2] for name in history["series"] if name.startswith(("slice/", "held-out slice/"))}
    labels = {label for label in labels if not re.search("=‹[0-9a-f]+›$", label)}

    def renamed(name: str) -> str:
        kind, _, rest = name.partition("/")
        matching = [label for label in labels if kind.endswith("slice") and f"{rest}/".startswith(f"{label}/")]
        if not matching:
            return name
        label = max(matching, key=len)
        return f"{kind}/{slice_key(label)}{rest.removeprefix(label)}"

    parts = {part: {renamed(name): each for name, each in history[part].items()} for part in ("series", "ranges")}
    return history | parts


def from_format_3(state: dict[str, Any], history: History) -> dict[str, Any]:
    """Up to format 3 each check kept its own state.

    This fills the history, under the keys of format 4, with all that looks back over the whole run. Windows over the
    latest steps start afresh.
    """
    checks, log = state["checks"], state["log"]
    _add_scores(history, checks.get("progress", {}))
    _add_shadow(history, checks.get("shadow_gap", {}))
    _add_trends(history, checks.get("behavior_drift", {}).get("trends", {}))
    solved, parts = checks.get("solved", {}), ("contests", "marks", "ties")
    tasks = {task for part in parts for task in solved.get(part, {})}
    history.notes["tasks"] = {task: {part: solved.get(part, {}).get(task, []) for part in parts} for task in tasks}
    for _, step, groups, height in solved.get("height", []):
        _add(history, "height", step, height, groups)
    scale = checks.get("reward_scale", {})
    if scale.get("lowest") is not None:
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
        fall = score["reading"]["fall"]
        if fall:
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
