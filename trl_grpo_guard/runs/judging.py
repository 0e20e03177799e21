"""A stored run's verdict: the guard's own if it saw the run end, and else that of a `Monitor` fed with the log."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

from ..monitor.checkpoints import checkpoints_in, is_of_run, why_not_whole
from ..monitor.feed import LogFeed, rollouts_from_groups
from ..monitor.findings import ROLLED_BACK, Finding, make_finding, with_rollbacks
from ..monitor.monitor import Monitor
from ..monitor.records import Evidence, Logged, Objective, RunFacts, reward_means
from ..monitor.rollouts import Rollouts
from ..monitor.snapshot import PROGRESS, SCORES, Best, Link, RunState, Snapshot, Verdict
from ..monitor.verdict import find_best, form_verdict
from ..report.rendering import duration
from ..stats import Series
from .entries import COLUMNS_NAMED, Row, as_count, is_training, likely_rewards, no_reward_column
from .log import Log

if TYPE_CHECKING:
    import pandas


def has_stored_verdict(log: Log) -> bool:
    """One from before there was a link for progress does not count."""
    return log.snapshot is not None and any(link.name == PROGRESS for link in log.snapshot.verdict.links)


def stored_judgement(log: Log) -> Snapshot:
    """The guard's last snapshot, brought up to date with any findings and rows that came after it."""
    stored = log.snapshot
    assert stored is not None
    has_later_findings = any(finding.step > stored.step for finding in standing(log.findings))
    # A crash is a finding of the step that never ended, so it is always later.
    if stored.state == "crashed" or (stored.has_ended and not has_later_findings):
        return stored
    links = list(stored.verdict.links)
    if stored.state == "running" and log.last_step > stored.step:
        latest = _replay(log, None).judge(has_ended=False)
        if any(link.name == PROGRESS and link.status == "ok" for link in links):
            progress = next(link for link in latest.links if link.name == PROGRESS)
            has_changed = Link(PROGRESS, "not checked", "the reward has changed since the last stored verdict")
            links.append(progress if progress.status in ("ok", "not checked") else has_changed)
        return replace(stored, verdict=_form_verdict(log, latest.step, links, False), written_at=log.written_at)
    return replace(stored, verdict=_form_verdict(log, stored.step, links, stored.has_ended))


def new_judgement(log: Log, completions: "pandas.DataFrame | None") -> tuple[list[Finding], Snapshot]:
    """Run the log through the checks. Findings that the guard stored stand, and this adds the codes that they lack."""
    was_guarded = bool(log.findings) or log.has_guard_files
    if not was_guarded and (completions is None or completions.empty):
        _require_rewards(log)
    monitor = _replay(log, completions)
    step = monitor.history.step
    if log.error:
        monitor.log.add(make_finding("guard.crashed", step + 1, "from_a_log", error=log.error), "guard")
    elif log.state == "interrupted":
        monitor.log.add(make_finding("guard.crashed", step + 1, "interrupted", summary=""), "guard")

    state: RunState
    if log.snapshot:
        state = log.snapshot.state
    elif log.finished or (log.state == "unknown" and not was_guarded):
        state = "finished"
    else:
        state = "crashed" if log.error or log.state == "interrupted" else "running"
    has_ended = state in ("finished", "stopped")
    verdict = monitor.judge(has_ended, log.remarks if has_ended else [*log.remarks, *_age(log)])

    known = {finding.code for finding in standing(log.findings)}
    added = [finding for finding in monitor.log.findings if finding.code not in known]
    findings = log.findings + added
    # After a rollback, only their order tells which findings are of abandoned steps.
    if added and ROLLED_BACK not in known:
        findings.sort(key=lambda finding: finding.step)
    if was_guarded:
        links = verdict.links + (log.snapshot.verdict.links if log.snapshot else [])
        still_open = [finding for finding in monitor.log.open if finding.code not in known]
        verdict = _form_verdict(log, step, links, has_ended, added, still_open)
    if log.snapshot:
        return findings, replace(log.snapshot, verdict=verdict)
    return findings, Snapshot(step, log.max_steps or 0, state, log.written_at, verdict)


def standing(findings: Sequence[Finding]) -> list[Finding]:
    """All but those of steps that a rollback abandoned."""
    return [finding for finding, rollback in with_rollbacks(findings) if rollback is None]


def scores_of(rows: list[Row]) -> dict[str, Series]:
    """By the keys of `SCORES`."""
    scores = {name: Series() for name in SCORES}
    for row in rows:
        # Under routing, TRL's mean says little of the policy, and `Logged` knows what does.
        is_plain = "reward" in row and "guard/tasks/mastered" not in row
        step = int(row["step"])
        scores["shadow"].add(step, row.get("guard/shadow/score"))
        scores["evaluation"].add(step, row.get("eval_reward"))
        scores["training"].add(step, row["reward"] if is_plain else Logged.from_row(row, 1).reward)
    return scores


def _replay(log: Log, completions: "pandas.DataFrame | None") -> Monitor:
    """A `Monitor` that has been given every row, with the rollouts of its step."""
    tables = {} if completions is None else dict(iter(completions.groupby("step")))
    # A few stray files say too little of the run to stand in for its logs.
    if 2 * sum(row["step"] in tables for row in log.rows) <= sum("reward" in row for row in log.rows):
        tables = {}
    # One rollout for each prompt, as in an evaluation, has text to read but nothing to say of groups.
    facts = _facts(log, has_rollouts=any(table["group"].duplicated().any() for table in tables.values()))
    monitor = Monitor(facts)
    monitor.begin(0, log.max_steps or log.last_step or None)
    feed = LogFeed(monitor, is_live=False)
    for row in log.rows:
        step = int(row["step"])
        feed.take(step, row, rollouts=_as_rollouts(tables[step], facts) if step in tables else None)
    monitor.take_last_look()
    return monitor


def _form_verdict(
    log: Log,
    step: int,
    links: list[Link],
    has_ended: bool,
    added: Sequence[Finding] = (),
    added_and_open: Sequence[Finding] = (),
) -> Verdict:
    """Of the stored findings, and those `added` by a replay.

    `links` say how each stands where no finding is open. Of two with one name, the later counts.
    """
    stored = log.snapshot.verdict if log.snapshot else None
    findings = standing(log.findings)
    step = max(step, stored.step if stored else 0, *(finding.step for finding in findings))
    still_open = [finding for finding in findings if not (stored and stored.has_cleared(finding))]
    by_name = {link.name: link for link in links}
    passing = {name: link for name, link in by_name.items() if link.status in ("ok", "not checked")}
    remarks = [*(stored.remarks if stored else []), *log.remarks, *([] if has_ended else _age(log))]
    return form_verdict(step, [*log.findings, *added], [*still_open, *added_and_open], passing, has_ended, remarks)


def _age(log: Log) -> list[str]:
    """A run that was killed leaves no sign but its silence."""
    written_at = log.written_at or (log.snapshot.written_at if log.snapshot else 0)
    if not written_at:
        return []
    return [f"The run has not finished, and its last step is {duration(time.time() - written_at)} old."]


def _require_rewards(log: Log) -> None:
    keys = [key for key in log.keys if key not in ("step", "epoch")]
    if "reward" in keys or "eval_reward" in keys or reward_means(dict.fromkeys(keys, 0.0)):
        return
    likely = likely_rewards(key for key in keys if not key.startswith(("rewards/", "eval_", "mean_token_")))
    place = log.source or log.name or log.folder
    if likely:
        raise no_reward_column(place, "reward", likely)
    if "completions/mean_length" not in keys:
        listed = ", ".join(keys[:COLUMNS_NAMED])
        raise ValueError(
            f"{place} is not the log of an RL run: no row has a reward. Its columns include {listed:.600}. If one of "
            "them is the reward, name it with --reward_key. A stock trainer's table in a notebook shows only the loss, "
            "so give its output_dir."
        )


def _facts(log: Log, has_rollouts: bool) -> RunFacts:
    facts = RunFacts(evidence=frozenset({Evidence.LOGS}))
    if has_rollouts:
        facts = RunFacts(evidence=facts.evidence | {Evidence.ROLLOUTS}, reward_names=["reward"], reward_weights=[1.0])
    data = log.settings.get("data")  # verl's
    cap = data.get("max_response_length") if isinstance(data, dict) else log.settings.get("max_completion_length")
    facts.max_completion_length = as_count(cap) or None
    scaling = {key: log.settings.get(key) for key in ("scale_rewards", "multi_objective_aggregation")}
    facts.objective = Objective.of(SimpleNamespace(**scaling))
    return facts


def _as_rollouts(table: "pandas.DataFrame", facts: RunFacts) -> Rollouts:
    prompts: dict[int, str] = {}
    texts: dict[int, list[str]] = {}
    rewards: dict[int, list[float | None]] = {}
    columns = (table[name].tolist() for name in ("group", "prompt", "completion", "reward"))
    for group, prompt, completion, reward in zip(*columns, strict=True):
        prompts.setdefault(group, prompt)
        texts.setdefault(group, []).append(completion)
        rewards.setdefault(group, []).append(None if math.isnan(reward) else reward)
    return rollouts_from_groups([*rewards.values()], [*prompts.values()], [*texts.values()], None, None, facts.settings)


def choose_best(
    log: Log, scores: dict[str, Series], findings: Sequence[Finding], verdict: Verdict
) -> tuple[Best | None, Path | None]:
    """The step to ship, and the path of the best checkpoint that is whole and this run's own."""
    open_codes = {finding.code for finding in findings if not verdict.has_cleared(finding)}
    for folder in _output_dirs(log):
        saved = checkpoints_in(folder)
        best = verdict.best  # The guard's last word names a checkpoint already.
        # Each check reads a whole `trainer_state.json`, so only those that would be named are checked.
        while saved:
            steps = {path.name: step for step, path in saved.items()}
            if best is None or best.checkpoint not in steps:
                best = find_best(scores, findings, open_codes, saved)
            if best is None or best.checkpoint is None:
                break
            step = steps[best.checkpoint]
            path = saved.pop(step)
            if _is_own_checkpoint(log, step, path) and why_not_whole(path) is None:
                return best, path
    if verdict.best and not verdict.best.checkpoint:
        return verdict.best, None
    return find_best(scores, findings, open_codes, {}), None


def _is_own_checkpoint(log: Log, step: int, path: Path) -> bool:
    """The log cannot vouch for a checkpoint from before its first step, but the guard knew whose it was."""
    stored = log.snapshot.verdict.best if log.snapshot else None
    first_step = next((row["step"] for row in log.rows if is_training(row)), math.inf)
    return (stored is not None and stored.checkpoint == path.name and step < first_step) or is_of_run(path, log.rows)


def _output_dirs(log: Log) -> list[Path]:
    """The run's folder, and the `output_dir` that its settings name."""
    folders = [log.folder]
    named = log.settings.get("output_dir")
    if isinstance(named, str):
        # W&B keeps its runs in `wandb/`, in the working directory.
        folders += [log.folder.parent.parent / named, Path.cwd() / named]
    return [folder for folder in dict.fromkeys(folders) if os.path.isdir(folder)]
