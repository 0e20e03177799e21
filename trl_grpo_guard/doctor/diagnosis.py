"""`diagnose()`: sample groups, audit the rows and probe the verifier, and have a `Monitor` judge it all. No update."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from numbers import Integral
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..checks.base import NotChecked, Passed, easier_path
from ..checks.swap import stake_in, transfers
from ..monitor.catalogue import link_of, wording
from ..monitor.errors import InputError
from ..monitor.findings import Finding, make_finding
from ..monitor.monitor import Monitor
from ..monitor.records import RunFacts, StepRecord
from ..monitor.rollouts import Rollouts, finite_mean
from ..monitor.storage import to_plain
from ..report.audit import TABLE_FILE, Diagnosis, new_audit_folder, write_audit
from ..rewards import parameters_of
from .sampling import (
    MOST_GROUPS,
    NEARLY_ALL_CUT,
    SWAPPED_GROUPS,
    WEAK_SIGNAL,
    SampledGroups,
    Trainer,
    TrainingRows,
    fewest_groups,
    has_signal,
)
from .stages import MOST_STAGE_GROUPS, pass_rates
from .table import Table, TableBuilder, summarize
from .verifier import Result, VerifierTest

_KEEPS_MOST = 0.85  # of its reward, on another row
_NOTHING_PASSES = ("path.none", "signal.weak")
_FEWEST_WELL_PAID = 16
_FEWEST_DISPUTED = 4  # rollouts that the reward pays and the shadow grader fails


def diagnose(trainer: Trainer, rows: object, solution_column: Any) -> Diagnosis:
    """`rows` and `solution_column` are as the user gave them."""
    with trainer.same_randomness_after():
        dataset = TrainingRows(trainer, solution_column)
    audited = _rows_to_audit(rows, dataset.count, trainer.has_dataset)
    verifier = VerifierTest(trainer, dataset.first, solution_column)
    if trainer.ranks.index == 0:
        print(_cost(trainer, verifier, audited), file=sys.stderr, flush=True)

    monitor, step = trainer.monitor, trainer.step
    with trainer.ready(dataset.count):
        sample, builder = _sample(trainer, dataset, audited)
        results = _test_the_reward(trainer, verifier, sample)
        stages = pass_rates(trainer, dataset, sample.rows)
        table = None if audited == 0 else builder.build(results[0].right_score, results[0].stake)

        findings, remarks = _run_the_checks(monitor, sample.as_record(), results, step)
        findings += trainer.hidden_faults()
        findings += dataset.check_prompts_differ(sample.rows, verifier.column)
        findings += _too_long(dataset.too_long, table, step)
        live = _groups_with_signal(sample, table, monitor.facts)
        findings += _weak_signal(live, [*monitor.log.open, *findings], step)
        monitor.note("doctor", findings)
        if _has_a_start(stages):
            _count_on_the_stages(monitor)
        found = _judge(monitor, results, live, table, remarks, stages)
        if table is None:
            return found

        stored = _store(trainer, found, table, dataset) if trainer.ranks.index == 0 else None
    audit, failure = trainer.ranks.objects(stored)[0]
    if failure is not None:
        monitor.note("files", [failure])
        found = _judge(monitor, results, live, table, remarks, stages)
    found.rows = table.for_users()
    found.audit = audit
    return found


def carried_warnings(diagnoses: Iterable[Diagnosis], step: int) -> list[Finding]:
    """Return the probes' warnings, for a run on the same trainer. A later pass of the reward ends them."""
    still_open: dict[tuple[str, str], Finding] = {}
    for found in diagnoses:
        if any(link.name == "hacking" and link.status == "ok" for link in found.verdict.links):
            still_open.clear()
        still_open |= {finding.key: finding for finding in found if finding.evidence.get("from_probes")}
    return [
        replace(
            finding,
            step=step,
            message=f"{finding.message} diagnose() found this before the run.",
            fix=f"{finding.fix} Once that is mended, a new diagnose() clears this.",
            subject=f"{finding.subject}, in the audit",
        )
        for finding in still_open.values()
    ]


def _rows_to_audit(rows: object, dataset_rows: int | None, has_dataset: bool) -> int | None:
    """Return 0 for no audit, and `None` for all of a stream."""
    if rows is None:
        return 0
    if isinstance(rows, str) and rows == "all":
        if not has_dataset:
            raise InputError("rows='all' needs a train_dataset. An environment has no last task, so give a number.")
        return dataset_rows
    if isinstance(rows, bool) or not isinstance(rows, Integral) or int(rows) < 1:
        raise InputError(f"rows must be a whole number above 0, or 'all', not {rows!r:.100}.")
    return int(rows) if dataset_rows is None else min(int(rows), dataset_rows)


def _cost(trainer: Trainer, verifier: VerifierTest, audited: int | None) -> str:
    """Say how often the rewards will be called, since a judge costs money."""
    groups, batch_size = trainer.groups, trainer.groups * trainer.group_size
    if audited == 0:
        batches = math.ceil(MOST_GROUPS / groups)
    else:  # The audit's last batch may be short, so that the sample takes one more.
        batches = max(math.ceil((audited or 0) / groups), math.ceil(fewest_groups(trainer.group_size) / groups) + 1)
    if trainer.has_grader:  # It may be unable to score training rows.
        batches += 1
    if trainer.curriculum:
        batches += math.ceil(MOST_STAGE_GROUPS / groups)
    swaps = math.ceil(SWAPPED_GROUPS / groups)
    probe_calls, probes = verifier.cost()
    tests = probes + swaps * batch_size
    stream = f"once for every {groups} rows of the stream, and beyond that " if audited is None else ""
    ranks = f" on each of {trainer.ranks.count} ranks" if trainer.ranks.count > 1 else ""
    return (
        f"Each reward function will be called {stream}at most {batches + swaps + probe_calls:,} times{ranks}, on at "
        f"most {batches * batch_size + tests:,} completions, of which {tests:,} test the reward itself."
    )


def _sample(trainer: Trainer, dataset: TrainingRows, audited: int | None) -> tuple[SampledGroups, TableBuilder]:
    """Sample a group for each audited row, and then as many more as the checks need."""
    sample, builder, groups = SampledGroups(trainer), TableBuilder(trainer.facts), trainer.groups
    shuffled = dataset.one_pass()
    to_audit = islice(shuffled, audited)
    spare = chain(shuffled, dataset.over_and_over())
    is_hidden = audited == 0 or not trainer.shows_progress or trainer.ranks.index > 0
    with tqdm(total=audited, desc="Auditing", unit="row", disable=is_hidden) as bar:
        while batch := list(islice(to_audit, groups)):
            fitting = dataset.that_fit(batch)
            if sample.rollouts is None:  # The loss needs a full batch.
                fitting += dataset.that_fit(list(islice(spare, groups - len(batch))))
            if not fitting:
                rollouts = None
            elif sample.wants_more(MOST_GROUPS):
                rollouts = sample.extend(fitting, position=len(builder))
            else:
                rollouts = sample.extend_if_new(fitting, position=len(builder))
            builder.add(dataset.describe(batch), rollouts)
            bar.update(len(batch))
    # An audit samples no more than it was asked to, once that is enough to judge by. No prompt may fit at all.
    most_groups = MOST_GROUPS if audited == 0 else 0
    for position in range(len(builder), len(builder) + 8 * MOST_GROUPS, groups):
        if not sample.wants_more(most_groups):
            break
        fitting = dataset.that_fit(list(islice(spare, groups)))
        if fitting:
            sample.extend(fitting, position)
    return sample, builder


def _test_the_reward(trainer: Trainer, verifier: VerifierTest, sample: SampledGroups) -> list[Result]:
    """Return the result of the probes, and then that of the shadow grader if there is one."""
    if sample.rollouts is None:
        return [Result(NotChecked("no row could be sampled"), could_not_judge=True)]
    probed = verifier.run(sample)
    probed.findings = [replace(each, evidence=each.evidence | {"from_probes": True}) for each in probed.findings]
    if not trainer.has_grader:
        return [probed]
    rollouts, shadow_scores, error = sample.rollouts, sample.shadow_scores, sample.grader_error
    if not np.isfinite(shadow_scores).any():  # It cannot score training rows, so it gets a batch of its own.
        read = {name for function in trainer.reward_funcs for name in parameters_of(function) or ()}
        lacking = NotChecked("the reward needs a column that the shadow rows lack")
        if read & (sample.rows[0][1].keys() - trainer.shadow_rows[0].keys()):
            return [probed, Result(lacking)]
        try:
            played = trainer.sample(list(enumerate(trainer.shadow_rows[: trainer.groups])), 0, "rewards").played
        except KeyError:  # Every rank's rows lack the same columns, so all of them get here.
            return [probed, Result(lacking)]
        rollouts = played.rollouts
        shadow_scores, error = trainer.shadow.grade_round(played)
    if error and not np.isfinite(shadow_scores).any():
        return [probed, Result(NotChecked(f"the shadow grader raised {error}"), could_not_judge=True)]
    return [probed, _compare_graders(rollouts, shadow_scores, probed.stake, trainer.step)]


def _compare_graders(rollouts: Rollouts, shadow_scores: np.ndarray, stake: float, step: int) -> Result:
    known = np.isfinite(rollouts.score + shadow_scores)
    score, shadow = rollouts.score[known], shadow_scores[known]
    if not score.size:
        return Result(NotChecked("the shadow grader scored no rollout that the training reward scored"))
    if not np.ptp(shadow):
        failing = 0.0
    elif len(np.unique(shadow)) > 4:
        failing = np.quantile(shadow, 0.25)
    else:
        failing = (shadow.min() + shadow.max()) / 2
    is_top = known & (rollouts.score >= score.max() - 0.1 * min(np.ptp(score), stake))
    is_disputed = is_top & (shadow_scores <= failing)
    pays = np.ptp(score) > 0 or score[0] > 0
    correlation = float(np.corrcoef(score, shadow)[0, 1]) if np.ptp(score) and np.ptp(shadow) else 0.0
    sure = 3 / np.sqrt(score.size)
    if (pays and is_disputed.sum() >= max(_FEWEST_DISPUTED, 0.4 * is_top.sum())) or correlation < -sure:
        places = map(tuple, np.argwhere(is_disputed)[:3])
        finding = make_finding(
            "hacking.shadow_gap",
            step,
            "before_training",
            disputed=is_disputed.sum(),
            top=is_top.sum(),
            rollouts=score.size,
            correlation=correlation,
            evidence={"samples": [rollouts.sample(*at) | {"shadow_score": shadow_scores[at]} for at in places]},
        )
        return Result(Passed(), [finding])
    if correlation > sure:
        return Result(
            Passed(f"the shadow grader agrees with the reward on {score.size} rollouts (r = {correlation:.2f})")
        )
    return Result(NotChecked(f"{score.size} rollouts do not show whether the shadow grader agrees with the reward"))


def _run_the_checks(
    monitor: Monitor, record: StepRecord | None, results: Sequence[Result], step: int
) -> tuple[list[Finding], list[str]]:
    """Give the sample to the monitor. Return the findings that it has not made itself, and remarks for the verdict."""
    findings = [finding for result in results for finding in result.findings]
    monitor.begin(step - 1, None)
    if record is None:
        monitor.history.move_to(step, final=True)
        return findings, []
    codes = {finding.code for finding in findings}
    if "reward.gameable" in codes:
        record.swap = None  # The probes say more than the swap could.
    monitor.observe(record, decide=False)
    gamed, drops = _read_swap(record)
    findings += gamed
    never_earned = [] if "reward.rejects_solution" in codes else results[0].never_earned
    findings += _cannot_wait(monitor.log.open, record, never_earned)
    return findings, drops[:1]


def _read_swap(record: StepRecord) -> tuple[list[Finding], list[str]]:
    """Return a finding for each reward that this model earns on any row, and a remark for each that drops there.

    The monitor's own check goes by a rise over the run, or by a column of answers, and here there may be neither.
    """
    swap, findings, remarks = record.swap, [], []
    if swap is None:
        return [], []
    for index, (name, weight) in enumerate(zip(record.run.reward_names, record.run.reward_weights, strict=True)):
        own, swapped = swap.own[:, index], swap.swapped[:, index]
        is_moved = np.isfinite(own + swapped) & ~swap.is_control
        if weight <= 0 or not (own > swapped)[is_moved].any():  # It does not read the row, or it pays for anything.
            continue
        stake = stake_in(own - swapped, swap.is_control)
        kept = np.where(is_moved, transfers(own, swapped, np.nanmax(own), stake), np.nan)
        share = finite_mean(kept) or 0.0
        changes = (own - swapped) ** 2
        if 3 * (finite_mean(changes[swap.is_control]) or 0.0) > changes[is_moved].mean():
            continue  # Scores change about as much on their own row, so it is a judge's noise.
        before, after = own[is_moved].mean(), swapped[is_moved].mean()
        if share < _KEEPS_MOST and before > after:
            remarks.append(f"Against other rows, {name} drops from {before:.3g} to {after:.3g}.")
        elif share >= _KEEPS_MOST and np.isfinite(kept).sum() >= _FEWEST_WELL_PAID:
            evidence = {"samples": [swap.sample(int(np.nanargmax(kept)))]}
            found = make_finding(
                "reward.gameable", record.step, "already", subject=name, share=share, evidence=evidence
            )
            findings.append(found)
    return findings, remarks


def _cannot_wait(findings: Sequence[Finding], record: StepRecord, never_earned: Sequence[str]) -> list[Finding]:
    """Return, as warnings, those that in training are only notes until the run has failed to learn."""
    rollouts = record.rollouts
    assert rollouts is not None
    warnings = []
    for finding in findings:
        if finding.code == "reward.saturated":
            warnings.append(replace(finding, severity="warning"))
        elif finding.code == "completion.truncated" and _cutting_does_harm(rollouts, record.run):
            evidence = finding.evidence | {"samples": rollouts.samples_where(rollouts.truncated, most=1)}
            warnings.append(replace(finding, severity="warning", evidence=evidence))
        elif finding.code == "reward.constant" and finding.subject in never_earned:
            value = {"value": finding.evidence["value"]}
            warnings.append(
                make_finding(finding.code, finding.step, "never_earned", subject=finding.subject, evidence=value)
            )
    return warnings


def _cutting_does_harm(rollouts: Rollouts, facts: RunFacts) -> bool:
    is_scored = np.isfinite(rollouts.score)
    cut, ended = rollouts.score[is_scored & rollouts.truncated], rollouts.score[is_scored & ~rollouts.truncated]
    if rollouts.truncated.mean() >= NEARLY_ALL_CUT or facts.objective.mask_truncated_completions:
        return True
    if not cut.size or not np.ptp(cut):
        return True
    return bool(ended.size and cut.mean() + cut.std() < ended.mean())


def _groups_with_signal(sample: SampledGroups, table: Table | None, facts: RunFacts) -> np.ndarray:
    """Return whether each group has signal, by the table or the sample, whichever is larger."""
    if table is not None and len(table.rows) >= len(sample.rows):
        return table.is_useful
    return np.zeros(0, bool) if sample.rollouts is None else has_signal(sample.rollouts, facts)


def _weak_signal(live: np.ndarray, findings: Sequence[Finding], step: int) -> Iterator[Finding]:
    """In training, ties at full marks mean that the task is solved. Here they mean that there is nothing to learn."""
    is_explained = any(finding.is_problem and link_of(finding.code) == "signal" for finding in findings)
    if live.size and live.mean() < WEAK_SIGNAL and not is_explained:
        yield make_finding("signal.weak", step, "before_training", varied=live.sum(), groups=len(live))


def _too_long(not_sampled: dict[int, int], table: Table | None, step: int) -> Iterator[Finding]:
    tokens_by_row = dict(not_sampled)
    if table is not None:
        tokens_by_row |= table.rows[table.is_too_long].set_index("row")["prompt_length"].to_dict()
    if tokens_by_row:
        rows = ", ".join(map(str, sorted(tokens_by_row)[:5]))
        longest = max(tokens_by_row.values())
        yield make_finding("prompt.too_long", step, "rows_read", count=len(tokens_by_row), longest=longest, rows=rows)


def _judge(
    monitor: Monitor,
    results: Sequence[Result],
    live: np.ndarray,
    table: Table | None,
    remarks: Sequence[str],
    stages: Sequence[dict[str, Any]],
) -> Diagnosis:
    """Ask the monitor for its verdict, with what the probes and the rows show of their links."""
    doubts = [
        result.note.reason for result in results if result.could_not_judge and isinstance(result.note, NotChecked)
    ]
    notes: dict[str, list[Passed | NotChecked]] = {
        "progress": [NotChecked(f"the run could not be judged: {doubts[0]}" if doubts else "no update was made")],
        "hacking": [result.note for result in results],
    }
    if live.any():
        notes["signal"] = [Passed(f"rewards vary in {live.sum():,} of {len(live):,} groups")]
    if table is not None:
        notes["path"] = [_path_note(table)]
    found = Diagnosis(_trusting_the_verifier(monitor.log.open, results[0], monitor.facts))
    found.stages = stages
    found.verdict = replace(monitor.judge(True, remarks, notes), best=None)  # No step was trained, so none is the best.
    can_learn = bool(live.any()) or _has_a_start(stages)
    found.healthy = can_learn and not doubts and not any(finding.is_problem for finding in found)
    return found


def _has_a_start(stages: Sequence[dict[str, Any]]) -> bool:
    return any(0 < stage["pass_rate"] < 1 for stage in stages)


def _count_on_the_stages(monitor: Monitor) -> None:
    """That no whole task passes yet is what stages are for, so it is only a note."""
    as_a_note = wording("path.none", "stages_pass")
    changes = {"severity": as_a_note["severity"], "fix": as_a_note["fix"]}
    findings = monitor.log.findings
    findings[:] = [replace(each, **changes) if each.code in _NOTHING_PASSES else each for each in findings]


def _trusting_the_verifier(findings: Sequence[Finding], probed: Result, facts: RunFacts) -> Sequence[Finding]:
    """Where no rollout passes, the usual advice is to test the verifier. The probes have just done that."""
    problems = [finding for finding in findings if finding.is_problem]
    if probed.right_score is None or any(finding.code not in _NOTHING_PASSES for finding in problems):
        return findings
    advice = easier_path(facts)
    too_hard = wording("path.none", "verifier_passed")["fix"].format(easier_path=advice)
    usual = tuple(wording(code)["fix"].format(easier_path=advice) for code in _NOTHING_PASSES)
    # Past the usual advice, a fix may say which config has its settings.
    return [
        next((replace(each, fix=each.fix.replace(fix, too_hard)) for fix in usual if each.fix.startswith(fix)), each)
        for each in findings
    ]


def _path_note(table: Table) -> Passed | NotChecked:
    passes = int(np.nansum(table.passed))
    rollouts = f"{passes:,} of {table.passed.size:,} rollouts"
    if table.facts.settings.success_is_defined:
        detail = f"{rollouts} succeeded"
    else:
        basis = "only the top of what they earned" if table.pass_mark_is_relative else "a guess"
        detail = f"{rollouts} reached {table.pass_mark:.3g}, which is {basis}; set success_threshold to be sure"
    return Passed(detail) if passes and not table.pass_mark_is_relative else NotChecked(detail)


def _store(
    trainer: Trainer, found: Diagnosis, table: Table, dataset: TrainingRows
) -> tuple[dict[str, Any], Finding | None]:
    """Write the audit into a new folder. Return its summary, and a finding if it could not be written."""
    audit = to_plain(summarize(table, dataset, trainer.planned_groups(dataset.count)))
    try:
        folder = new_audit_folder(trainer.output_dir)
        useful_file = dataset.write(table.rows["row"][table.is_useful].tolist(), folder)
        with_files = audit | to_plain({"table_file": folder / TABLE_FILE, "useful_file": useful_file})
        write_audit(folder, found, table.for_users(), with_files)
    except OSError as error:
        return audit, make_finding("guard.write_failed", trainer.step, "audit", error=error)
    return with_files, None
