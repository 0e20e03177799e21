"""A stored run's verdict: the guard's own if it saw the run end, and else that of a `Monitor` fed with the log."""

import math
import os
import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

from ..checks.measurements import rollout_means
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
from .folders import has_guard_files
from .log import Log

if TYPE_CHECKING:
    import pandas


class Replay:
    """Feeds a log to a `Monitor`. Given the same run's log again, it takes only the rows that are new."""

    def __init__(self) -> None:
        self._feed: LogFeed | None = None
        self._taken: list[Row] = []

    def watch(self, log: Log, completions: "pandas.DataFrame | None") -> Monitor:
        tables = {} if completions is None else dict(iter(completions.groupby("step")))
        rows = log.rows or [{"step": step} for step in tables]
        # A few stray files say too little of the run to stand in for its logs.
        if 2 * sum(row["step"] in tables for row in rows) <= sum("reward" in row for row in rows):
            tables = {}
        # One rollout for each prompt, as in an evaluation, has text to read but nothing to say of groups.
        facts = _facts(log, has_rollouts=any(table["group"].duplicated().any() for table in tables.values()))

        # A resume changes rows that were taken. NaN is not equal to itself, but its text is.
        is_same = all(new == old or repr(new) == repr(old) for new, old in zip(rows, self._taken, strict=False))
        feed = self._feed
        if feed and is_same and len(rows) > len(self._taken) and feed.monitor.facts.evidence == facts.evidence:
            new_rows = rows[len(self._taken) :]
        else:
            new_rows = rows
            feed = LogFeed(Monitor(facts), is_live=False)
            feed.monitor.begin(0, None)
        feed.monitor.facts.planned_steps = log.max_steps or (int(rows[-1]["step"]) if rows else None)

        self._feed = None
        for row in new_rows:
            # An evaluation may yet join the last row, and a last look cannot be taken back. So a copy gets both.
            if row is rows[-1] and log.state == "running":
                self._feed = feed
                self._taken = rows[:-1]
                feed = deepcopy(feed)
            step = int(row["step"])
            rollouts = _as_rollouts(tables[step], facts) if step in tables else None
            means = row if rollouts is None or log.rows else rollout_means(rollouts, facts).as_row()
            feed.take(step, means, final=False, rollouts=rollouts)
        feed.monitor.take_last_look()
        return feed.monitor


def judge(
    log: Log, scores: dict[str, Series], read_completions: "Callable[[], pandas.DataFrame | None]", replay: Replay
) -> tuple[list[Finding], Snapshot, Path | None]:
    """Return the run's findings, a snapshot with its verdict, and the checkpoint to ship."""
    findings, snapshot = log.findings, log.snapshot
    # The first formats had no link for progress, so their runs are judged anew.
    if snapshot is None or all(link.name != PROGRESS for link in snapshot.verdict.links):
        findings, snapshot = _judge_by_log(log, read_completions(), replay)
    elif _is_outdated(snapshot, findings):
        snapshot = _catch_up(log, snapshot, replay)
    best, checkpoint = _choose_best(log, scores, findings, snapshot.verdict)
    return findings, replace(snapshot, verdict=replace(snapshot.verdict, best=best)), checkpoint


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


def _is_outdated(snapshot: Snapshot, findings: Sequence[Finding]) -> bool:
    if snapshot.state == "crashed":  # It saw the crash, which is a finding of the step that never ended.
        return False
    return snapshot.state == "running" or any(finding.step > snapshot.step for finding in standing(findings))


def _judge_by_log(log: Log, completions: "pandas.DataFrame | None", replay: Replay) -> tuple[list[Finding], Snapshot]:
    """Findings that the guard stored stand, and the replay adds the codes that they lack."""
    was_guarded = bool(log.findings) or (log.owns_guard_files and has_guard_files(log.folder))
    if not was_guarded and (completions is None or completions.empty):
        _require_rewards(log)
    watch = replay.watch(log, completions)
    step = watch.history.step
    if log.error:
        watch.log.add(make_finding("guard.crashed", step + 1, "from_a_log", error=log.error), "guard")
    elif log.state == "interrupted":
        watch.log.add(make_finding("guard.crashed", step + 1, "interrupted", summary=""), "guard")

    state: RunState
    if log.snapshot:
        state = log.snapshot.state
    elif log.finished or (log.state == "unknown" and not was_guarded):
        state = "finished"
    else:
        state = "crashed" if log.error else "running"
    has_ended = state in ("finished", "stopped")
    verdict = watch.judge(has_ended, log.remarks if has_ended else [*log.remarks, *_age(log)])

    known = {finding.code for finding in standing(log.findings)}
    added = [finding for finding in watch.log.findings if finding.code not in known]
    findings = log.findings + added
    # After a rollback, only their order tells which findings are of abandoned steps.
    if added and ROLLED_BACK not in known:
        findings.sort(key=lambda finding: finding.step)
    if was_guarded:
        links = verdict.links + (log.snapshot.verdict.links if log.snapshot else [])
        still_open = [finding for finding in watch.log.open if finding.code not in known]
        verdict = _verdict_with_stored_findings(log, step, links, has_ended, added, still_open)
    if log.snapshot:
        return findings, replace(log.snapshot, verdict=verdict)
    return findings, Snapshot(step, log.max_steps or 0, state, log.written_at, verdict)


def _catch_up(log: Log, stored: Snapshot, replay: Replay) -> Snapshot:
    """A running guard stores its verdict only now and then, so findings and rows may have come since."""
    links = {link.name: link for link in stored.verdict.links}
    step, written_at = stored.step, stored.written_at
    if stored.state == "running" and log.rows and log.rows[-1]["step"] > stored.step:
        latest = replay.watch(log, None).judge(has_ended=False)
        step, written_at = latest.step, log.written_at
        if links[PROGRESS].status == "ok":
            progress = next(link for link in latest.links if link.name == PROGRESS)
            has_changed = Link(PROGRESS, "not checked", "the reward has changed since the last stored verdict")
            links[PROGRESS] = progress if progress.status in ("ok", "not checked") else has_changed
    verdict = _verdict_with_stored_findings(log, step, list(links.values()), stored.has_ended)
    return replace(stored, verdict=verdict, written_at=written_at)


def _verdict_with_stored_findings(
    log: Log,
    step: int,
    links: list[Link],
    has_ended: bool,
    added: Sequence[Finding] = (),
    added_and_open: Sequence[Finding] = (),
) -> Verdict:
    """`links` say how each stands where no finding is open. Of two with one name, the later counts."""
    stored = log.snapshot.verdict if log.snapshot else None
    findings = standing(log.findings)
    step = max(step, stored.step if stored else 0, *(finding.step for finding in findings))
    still_open = [finding for finding in findings if not (stored and stored.has_cleared(finding))]
    by_name = {link.name: link for link in links}
    passing = {name: link for name, link in by_name.items() if link.status in ("ok", "not checked")}
    remarks = [*(stored.remarks if stored else []), *([] if has_ended else _age(log))]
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


def _choose_best(
    log: Log, scores: dict[str, Series], findings: Sequence[Finding], verdict: Verdict
) -> tuple[Best | None, Path | None]:
    """The step to ship, and the path of the best checkpoint that is whole and this run's own."""
    stored = log.snapshot.verdict.best if log.snapshot else None
    first_step = next((row["step"] for row in log.rows if is_training(row)), math.inf)

    def may_ship(step: int, path: Path) -> bool:
        # The log cannot vouch for a checkpoint from before its first step, but the guard knew whose it was.
        is_inherited = stored is not None and path.name == stored.checkpoint and step < first_step
        return (is_inherited or is_of_run(path, log.rows)) and why_not_whole(path) is None

    # Only a verdict that is the guard's last word names a checkpoint already.
    chosen = verdict.best.checkpoint if verdict.best else None
    open_codes = {finding.code for finding in findings if not verdict.has_cleared(finding)}
    for folder in _output_dirs(log):
        saved = checkpoints_in(folder)
        steps = {path.name: step for step, path in saved.items()}
        best = verdict.best if chosen in steps else None
        # Each check reads a whole `trainer_state.json`, so only those that would be named are checked.
        while saved:
            best = best or find_best(scores, findings, open_codes, saved)
            if best is None or best.checkpoint is None:
                break
            step = steps[best.checkpoint]
            if may_ship(step, saved[step]):
                return best, saved[step]
            del saved[step]
            best = None
    if verdict.best and not chosen:
        return verdict.best, None
    return find_best(scores, findings, open_codes, {}), None


def _output_dirs(log: Log) -> list[Path]:
    """The run's folder, and the `output_dir` that its settings name."""
    folders, named = [log.folder], log.settings.get("output_dir")
    if isinstance(named, str):
        # W&B keeps its runs in `wandb/`, in the working directory.
        folders += [log.folder.parent.parent / named, Path.cwd() / named]
    return [folder for folder in dict.fromkeys(folders) if os.path.isdir(folder)]
