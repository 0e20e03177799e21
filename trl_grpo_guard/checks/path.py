"""The link "path": does any rollout succeed, and do the tools, routing and teaching give it a way to?"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..learned.sample import own_part
from ..monitor import keys
from ..monitor.history import History
from ..monitor.records import Evidence, StepRecord
from ..monitor.rollouts import Rollouts, is_correct
from ..monitor.text import private
from ..routing.lifecycle import PASS_RATE
from ..stats import Series
from .base import NotChecked, Outcome, Passed, check, finding_for, first_sample
from .curves import LASTING_STEPS, is_doing_well, is_stalled
from .swap import is_mostly_earned

_FEWEST_ROLLOUTS, _ROLLOUTS_AFTER_A_SUCCESS = 64, 256
_TASKS_NAMED_ONE_BY_ONE = 8
_FAILING = 0.9  # A model that is still learning a tool's arguments fails less often than this.
_CALLS = _GROUPS = 16
_IN_USE = 0.2  # calls for each rollout
_GIVEN_UP = 0.1  # of the calls that it once made
_BARE_TOKENS = 16  # room for an answer and its tags
_TIMES_LONGER = 4
_ERROR = "{'error': "  # how TRL's reply to a call that raised begins
_WRONG_ARGUMENTS = re.compile(r"\(\) (got an unexpected keyword|missing \d+ required)")


def measure_tools(history: History, record: StepRecord) -> None:
    logged, run, rollouts = record.logged, record.run, record.rollouts
    if rollouts is not None and run.tool_names:
        calls, failures, samples = _tool_replies(rollouts, run.tool_names)
        for name, count in calls.items():
            history.add(keys.TOOL_FAILURES + name, failures[name] / count, count)
        for name, sample in samples.items():
            history.add(keys.TOOL_MISCALLED + name, float(bool(_WRONG_ARGUMENTS.search(sample["error"]))))
    if rollouts is not None and logged.tool_calls is None:  # Only TRL logs a count of calls.
        mean = sum(len(own_part(completion)[1]) for completion in rollouts.completions) / rollouts.present.sum()
        if mean or history[keys.TOOL_CALLS].count:
            history.add(keys.TOOL_CALLS, mean)
    if logged.tool_calls:  # TRL drops a reply that is too long, as an error may well be. Its own count still has it.
        all_calls = logged.tool_calls * record.groups * (run.group_size or 2)
        history.add(keys.TOOL_FAILURES, logged.tool_failures, all_calls)


def _tool_replies(rollouts: Rollouts, tools: list[str]) -> tuple[Counter[str], Counter[str], dict[str, Any]]:
    """By tool: its calls, those that raised, and a sample of the first that did."""
    calls, failures = Counter[str](), Counter[str]()
    samples = {}
    for row, completion in enumerate(rollouts.completions):
        if isinstance(completion, str):
            continue
        for message in completion:
            name, reply = message.get("name"), message.get("content")
            if message.get("role") != "tool" or name not in tools:
                continue
            calls[name] += 1
            if isinstance(reply, str) and reply.startswith(_ERROR):
                failures[name] += 1
                if name not in samples:
                    sample = rollouts.sample(*divmod(row, rollouts.total.shape[1]))
                    samples[name] = sample | {"error": reply[len(_ERROR) : -1][:500]}
    return calls, failures, samples


@check("tool_failures", "path", looks_back=True)
def tool_failures(history: History) -> Iterator[Outcome]:
    """The name "" stands for all tools together."""
    names = history.names(keys.TOOL_FAILURES)
    if not names:
        return
    yield Passed()
    fewest = _CALLS / 4 if history.final else _CALLS / 2
    latest = {name: history[keys.TOOL_FAILURES + name].recent(weight=2 * _CALLS) for name in names}
    failing = {
        name: calls
        for name, calls in latest.items()
        if (calls.weight >= fewest and calls.mean > 0.999) or (calls.weight >= _CALLS and calls.mean >= _FAILING)
    }
    rollouts = history.latest.rollouts
    samples = _tool_replies(rollouts, history.facts.tool_names)[2] if failing and rollouts else {}
    for name, calls in failing.items():
        if not name and (len(failing) > 1 or (calls.weight < _CALLS and not history.final)):
            continue  # A tool is named already, or may soon be.
        # Training can teach a tool's arguments, as long as other calls work.
        is_miscalled = history[keys.TOOL_MISCALLED + name].latest == 1
        can_be_learned = is_miscalled and "" not in failing and not is_stalled(history)
        yield finding_for(
            history,
            "tool.failing",
            None if name else "all_tools",
            severity="info" if can_be_learned else "warning",
            evidence={"share": calls.mean, "samples": [samples[name]] if name in samples else []},
            subject=name,
            calls=calls.weight,
        )


@check("tool_use", "path", looks_back=True)
def tool_use(history: History) -> Iterator[Outcome]:
    facts, calls = history.facts, history[keys.TOOL_CALLS]
    if history.has(Evidence.MODEL) and not facts.tool_names and facts.sampler != "rollout_func":
        return  # There are no tools, so a model does well to stop calling them.
    if not calls.highest > 0:
        if calls.weight >= (_GROUPS / 4 if history.final else _GROUPS):
            yield finding_for(
                history,
                "tool.unused",
                severity="info" if is_doing_well(history) else "warning",
                evidence={"samples": first_sample(history)},
                groups=calls.weight,
            )
        return
    latest = calls.recent(LASTING_STEPS, 2 * _GROUPS)
    if latest.mean >= _IN_USE:
        yield Passed()
        return
    before = _highest_level(calls.part(until=latest.since - 1))
    if before < _IN_USE or latest.mean > 2 * _GIVEN_UP * before:
        yield Passed()
    elif latest.mean <= _GIVEN_UP * before:
        since = calls.streak(lambda mean: mean < before / 2).since or history.step
        yield finding_for(
            history,
            "tool.unused",
            "given_up",
            severity="info" if is_mostly_earned(history) else "warning",  # It may have learned to do without them.
            evidence={"since_step": since, "samples": first_sample(history)},
            before=before,
            now=latest.mean,
        )


def _highest_level(calls: Series) -> float:
    """Calls can be trained away within a few steps, so the start is looked at closely."""
    from_the_start = (calls.between(calls.start, calls.start + 2**power) for power in range(32))
    levels = [stretch.mean for stretch in from_the_start if stretch.weight >= _GROUPS / 2]
    if not levels:
        return 0.0
    batches = max(min(int(calls.weight / _GROUPS), 8), 1)
    return max(*levels, *calls.batches(batches)[1])


def measure_success(history: History, record: StepRecord) -> None:
    rollouts, settings = record.rollouts, record.run.settings
    if rollouts is None or not settings.success_is_defined:
        return
    scores = rollouts.score[rollouts.kinds != "stage"]
    scores = scores[np.isfinite(scores)]
    if scores.size:
        history.add(keys.SUCCESS, float(is_correct(scores, settings).mean()), scores.size)


@check("path", "path", Evidence.ROLLOUTS, looks_back=True)
def any_success(history: History) -> Iterator[Outcome]:
    settings, successes = history.facts.settings, history[keys.SUCCESS]
    if not settings.success_is_defined:
        yield NotChecked("set success_threshold to say which reward is a success")
        return
    failures = successes.streak(lambda share: share == 0)
    has_succeeded = successes.highest > 0
    has_waited = history.step - failures.since + 1 >= settings.path_steps or history.final
    if has_succeeded and not (has_waited and failures.weight >= _ROLLOUTS_AFTER_A_SUCCESS):
        latest = successes.recent(steps=failures.steps + 10)
        yield Passed(f"{latest.total:,.0f} of the latest {latest.weight:,.0f} rollouts succeeded")
    elif not failures.weight:
        return
    elif is_being_taught(history):
        yield NotChecked("no rollout has succeeded yet, and solutions are being taught")
    elif history.facts.has_stages and not has_waited:
        yield NotChecked("no rollout has succeeded yet, and routing has stages or hints to try")
    elif has_waited or (failures.weight >= _FEWEST_ROLLOUTS and (history.step == 1 or history[keys.TIED].lowest == 1)):
        yield finding_for(
            history,
            "path.none",
            "lost" if has_succeeded else None,
            evidence={"samples": first_sample(history)},
            failures=failures.weight,
            best=history.ranges[keys.SCORE][1],
        )
    else:
        yield NotChecked(f"none of {failures.weight:,.0f} rollouts succeeded, which is too few to tell")


@check("blocked_tasks", "path", Evidence.MODEL)
def blocked_tasks(history: History) -> Iterator[Outcome]:
    rollouts, routing = history.latest.rollouts, history.latest.routing
    if rollouts is None or routing is None:
        return
    if not routing.blocked:
        yield Passed()
    are_many = routing.blocked > _TASKS_NAMED_ONE_BY_ONE
    for task in routing.newly_blocked:
        last_group = _last_group(rollouts, task)
        stage = _stage_of(rollouts, last_group)
        yield finding_for(
            history,
            "path.blocked",
            "taught" if history.latest.teaching else None,
            "at_a_stage" if stage else None,
            "many" if are_many else None,
            evidence={"task": task, "blocked_tasks": routing.blocked, "samples": [rollouts.sample(last_group)]},
            magnitude=routing.blocked if are_many else None,
            shown_task=private(task),
            others=routing.blocked - 1,
            stage=stage,
        )


@check("given_up", "path", Evidence.MODEL)
def given_up(history: History) -> Iterator[Outcome]:
    rollouts, routing = history.latest.rollouts, history.latest.routing
    if rollouts is None or routing is None:
        return
    is_stage = rollouts.kinds == "stage"
    stages_work = is_correct(rollouts.score[is_stage], history.facts.settings).any()
    if stages_work or history[keys.SUCCESS].recent(steps=LASTING_STEPS).mean >= PASS_RATE:
        yield Passed()
    for task, tries in routing.given_up:
        if task is None:
            samples = [rollouts.sample(int(is_stage.argmax()))]
            yield finding_for(history, "routing.given_up", "all_rows", evidence={"samples": samples}, tries=tries)
            continue
        group = _last_group(rollouts, task)
        yield finding_for(
            history,
            "routing.given_up",
            evidence={"task": task, "samples": [rollouts.sample(group)]},
            shown_task=private(task),
            stage=_stage_of(rollouts, group) or "its stage",
            tries=tries,
        )


def _last_group(rollouts: Rollouts, task: str) -> int:
    return max(group for group, name in enumerate(rollouts.tasks) if name == task)


def _stage_of(rollouts: Rollouts, group: int) -> str:
    """As in "stage 2 of 5", or "" for the real task. What the stage changes is left out, as it is the dataset's."""
    return rollouts.stages[group].partition(":")[0] if rollouts.stages else ""


@check("reward_scale", "path", Evidence.MODEL)
def reward_scale(history: History) -> Iterator[Outcome]:
    """Routing's default thresholds suit rewards from 0 to 1."""
    settings = history.facts.settings
    if not settings.group_routing or keys.SCORE not in history.ranges:
        return
    low, high = history.ranges[keys.SCORE]
    is_too_easy = high > 2 * max(settings.success_threshold, 1.0) - 1e-6
    is_out_of_reach = high < 0 < settings.success_threshold and low < -1
    is_too_fine = 0 < high - low < settings.min_group_std and max(abs(low), abs(high)) < settings.min_group_std
    if is_too_easy or is_out_of_reach or is_too_fine:
        yield finding_for(
            history,
            "routing.scale",
            evidence={"lowest": low, "highest": high},
            threshold=high - 0.1 * (high - low),
            std=0.05 * (high - low),
        )
    else:
        yield Passed()


@check("stages_without_kl", "path", Evidence.MODEL)
def stages_without_kl(history: History) -> Iterator[Outcome]:
    record = history.latest
    if record.rollouts is not None and "stage" in record.rollouts.kinds:
        yield Passed() if record.metrics.get("kl/beta") else finding_for(history, "routing.no_kl")


def is_being_taught(history: History) -> bool:
    """While solutions are taking effect, groups that all fail are expected. At the run's end they no longer are."""
    teaching = history.latest.teaching
    return teaching is not None and teaching.is_improving and not history.final


@check("rejected_solutions", "path", Evidence.MODEL)
def rejected_solutions(history: History) -> Iterator[Outcome]:
    teaching = history.latest.teaching
    if teaching is None or teaching.rejection is None:
        return
    fault = teaching.rejection["fault"]
    yield finding_for(
        history,
        "reward.rejects_solution",
        "in_training",
        "unusable" if fault else None,
        evidence={"rejected": teaching.rejected, "samples": [teaching.rejection["sample"]]},
        magnitude=teaching.rejected,
        tried=teaching.rejected + teaching.taught,
        sample=teaching.rejection["sample"],
        fault=fault,
    )


@check("bare_solutions", "path", Evidence.MODEL)
def bare_solutions(history: History) -> Iterator[Outcome]:
    """It never clears, as the completions are as short as the solutions once the harm is done."""
    teaching = history.latest.teaching
    if teaching is None or teaching.lengths is None:
        return
    solution, own = teaching.lengths
    if solution <= _BARE_TOKENS <= own and own >= _TIMES_LONGER * solution:
        yield finding_for(history, "routing.bare_solutions", evidence={"solution_tokens": solution, "own_tokens": own})
