"""Are the tools called, and do they work?"""

import re
from collections.abc import Iterator
from typing import Any

from ..core.checks import Outcome, Passed, check
from ..core.findings import Finding
from ..core.history import History
from ..core.records import StepRecord
from ..core.rollouts import Rollouts
from .course import is_doing_well, is_stalled

_FAILING = 0.9  # A model that is still learning a tool's arguments fails less often than this.
_CALLS = _GROUPS = 16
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
    calls, rollouts = history["tool_calls"], history.latest.rollouts
    if calls.highest > 0:
        yield Passed()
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
