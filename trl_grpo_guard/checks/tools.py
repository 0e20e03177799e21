"""Are the tools called, and do they work?"""

import re
from collections.abc import Iterator
from typing import Any

from ..learned.sample import own_part
from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import Evidence, StepRecord
from ..monitor.rollouts import Rollouts
from .base import Outcome, Passed, check
from .course import LASTING_STEPS, is_doing_well, is_stalled
from .swap import is_mostly_earned

_FAILING = 0.9  # A model that is still learning a tool's arguments fails less often than this.
_CALLS = _GROUPS = 16
_IN_USE, _GIVEN_UP = 0.2, 0.1  # calls for each rollout; and what is left of them, as a share
_ERROR = "{'error': "  # how TRL's reply to a call that raised begins
_WRONG_ARGUMENTS = re.compile(r"\(\) (got an unexpected keyword|missing \d+ required)")


def measure(history: History, record: StepRecord) -> None:
    """`tool failures/NAME` is the share of a tool's calls that raised. With no name, it is that of all calls."""
    logged, run = record.logged, record.run
    if record.rollouts is not None and run.tool_names:
        counts, samples = _replies(record.rollouts, run.tool_names)
        for name, (calls, failures) in counts.items():
            history.add(f"tool failures/{name}", failures / calls, calls)
        for name, sample in samples.items():
            history.add(f"tool miscalled/{name}", float(bool(_WRONG_ARGUMENTS.search(sample["error"]))))
    # Only TRL logs a count of calls.
    if logged.tool_calls is None and (rollouts := record.rollouts) is not None:
        mean = sum(len(own_part(completion)[1]) for completion in rollouts.completions) / rollouts.present.sum()
        history.add("tool_calls", mean if mean or history["tool_calls"].count else None)
    # TRL drops a reply that is too long, as an error may well be. Its own count still has it.
    if logged.tool_calls:
        history.add("tool failures/", logged.tool_failures, logged.tool_calls * record.groups * (run.group_size or 2))


@check("path", looks_back=True)
def tool_failures(history: History) -> Iterator[Outcome]:
    if not (names := history.names("tool failures/")):
        return
    yield Passed()
    latest = {name: history[f"tool failures/{name}"].recent(weight=2 * _CALLS) for name in names}
    fewest = _CALLS / 4 if history.final else _CALLS / 2
    failing = {
        name: calls
        for name, calls in latest.items()
        if (calls.weight >= fewest and calls.mean > 0.999) or (calls.weight >= _CALLS and calls.mean >= _FAILING)
    }
    rollouts = history.latest.rollouts
    samples = _replies(rollouts, history.facts.tool_names)[1] if failing and rollouts else {}
    for name, calls in failing.items():
        if name or (len(failing) == 1 and (calls.weight >= _CALLS or history.final)):
            # Training can teach a tool's arguments, as long as other calls work.
            can_be_learned = (
                history[f"tool miscalled/{name}"].latest == 1 and "" not in failing and not is_stalled(history)
            )
            yield Finding(
                "tool.failing",
                "info" if can_be_learned else "warning",
                history.step,
                f"{f'Calls of the tool {name!r}' if name else 'Tool calls'} fail, and the model reads only errors.",
                {
                    "summary": f"{calls.mean:.0%} of the latest {calls.weight:.0f} calls raised.",
                    "share": calls.mean,
                    "samples": [samples[name]] if name in samples else [],
                },
                "read the error, and call the tool by hand with the model's arguments. TRL turns a tool's exception "
                "into its reply, so nothing else shows it.",
                subject=name,
            )


def _replies(rollouts: Rollouts, tools: list[str]) -> tuple[dict[str, list[float]], dict[str, Any]]:
    counts: dict[str, list[float]] = {}
    samples = {}
    for row, completion in enumerate(rollouts.completions):
        for message in [] if isinstance(completion, str) else completion:
            if message.get("role") == "tool" and (name := message.get("name")) in tools:
                reply, count = message.get("content"), counts.setdefault(name, [0.0, 0.0])
                count[0] += 1
                if isinstance(reply, str) and reply.startswith(_ERROR):
                    count[1] += 1
                    if name not in samples:
                        sample = rollouts.sample(*divmod(row, rollouts.total.shape[1]))
                        samples[name] = sample | {"error": reply[len(_ERROR) : -1][:500]}
    return counts, samples


@check("path", looks_back=True)
def tool_use(history: History) -> Iterator[Outcome]:
    facts, calls, rollouts = history.facts, history["tool_calls"], history.latest.rollouts
    if history.has(Evidence.MODEL) and not facts.tool_names and facts.sampler != "rollout_func":
        return  # There are no tools, so a model does well to stop calling them.
    if calls.highest > 0:
        yield from _given_up(history)
    elif calls.weight >= (_GROUPS / 4 if history.final else _GROUPS):
        yield Finding(
            "tool.unused",
            "info" if is_doing_well(history) else "warning",
            history.step,
            "Tools are set, and no call of one has ever been parsed.",
            {
                "summary": f"there was none in {calls.weight:,.0f} groups.",
                "samples": [rollouts.sample(0)] if rollouts else [],
            },
            "read a completion. If it holds a call, the tokenizer's response template expects another syntax. If it "
            "does not, check that the chat template shows the tools, or warm-start the model on a few calls.",
        )


def _given_up(history: History) -> Iterator[Outcome]:
    calls, rollouts = history["tool_calls"], history.latest.rollouts
    latest = calls.recent(LASTING_STEPS, 2 * _GROUPS)
    if latest.mean >= _IN_USE:
        yield Passed()
        return
    # Calls can be trained away within a few steps, so the start is looked at closely.
    earlier = calls.part(until=latest.since - 1)
    stretches = (earlier.between(earlier.start, earlier.start + 2**power) for power in range(32))
    levels = [stretch.mean for stretch in stretches if stretch.weight >= _GROUPS / 2]
    before = max([*levels, *earlier.batches(max(min(int(earlier.weight / _GROUPS), 8), 1))[1]]) if levels else 0.0
    if before < _IN_USE or latest.mean > 2 * _GIVEN_UP * before:
        yield Passed()
    elif latest.mean <= _GIVEN_UP * before:
        since = calls.streak(lambda mean: mean < before / 2).since or history.step
        yield Finding(
            "tool.unused",
            "info" if is_mostly_earned(history) else "warning",  # It may have learned to do without them.
            history.step,
            f"The model has given up its tools, since step {since}.",
            {
                "summary": f"a rollout made {before:.2f} calls, and now makes {latest.mean:.2f}.",
                "since_step": since,
                "samples": [rollouts.sample(0)] if rollouts else [],
            },
            "check that a rollout can earn more by calling a tool. A grader that reads the first message, and not the "
            "last, never sees what a call found, and a length penalty charges for each call.",
            subject="given up",
        )
