"""Are the tools called, and do they work?"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..core.checks import Check, Outcome, Passed
from ..core.findings import Finding
from ..core.records import StepRecord
from ..core.rollouts import Rollouts

_FAILING = 0.9  # A model that is still learning a tool's arguments fails less often than this.
_CALLS = 16
_ERROR = "{'error': "  # how TRL's reply to a call that raised begins
_ANY_TOOL = ""
_WRONG_ARGUMENTS = re.compile(r"\(\) (got an unexpected keyword|missing \d+ required)")


@dataclass
class ToolFailures(Check):
    link = "path"
    periodic = True
    counts: dict[str, list[float]] = field(default_factory=dict)  # the latest calls of each tool, and failures
    miscalled: dict[str, bool] = field(default_factory=dict)  # whether its latest error was the model's own mistake

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        logged, samples = record.logged, dict[str, Any]()
        latest: dict[str, list[float]] = {}
        if record.rollouts is not None and record.run.tool_names:
            latest, samples = _replies(record.rollouts, record.run.tool_names)
        # TRL drops a reply that is too long, as an error may well be. Its own count still has it.
        if logged.tool_calls and logged.tool_failures is not None:
            calls = logged.tool_calls * record.groups * (record.run.group_size or 2)
            latest[_ANY_TOOL] = [calls, calls * logged.tool_failures]
        if not latest and not (record.final and self.counts):
            return
        yield Passed()
        for name, (calls, failures) in latest.items():
            before = self.counts.get(name, [0.0, 0.0])
            kept = min(1.0, max(2 * _CALLS - calls, 0) / (before[0] or 1))
            self.counts[name] = [kept * before[0] + calls, kept * before[1] + failures]
        self.miscalled |= {name: bool(_WRONG_ARGUMENTS.search(sample["error"])) for name, sample in samples.items()}
        fewest = _CALLS / 4 if record.final else _CALLS / 2
        failing = {
            name: (calls, failures)
            for name, (calls, failures) in self.counts.items()
            if (calls >= fewest and failures >= 0.999 * calls) or (calls >= _CALLS and failures >= _FAILING * calls)
        }
        for name, (calls, failures) in failing.items():
            if name != _ANY_TOOL or (len(failing) == 1 and (calls >= _CALLS or record.final)):
                # Training can teach a tool's arguments, as long as other calls work.
                can_be_learned = (
                    self.miscalled.get(name) and _ANY_TOOL not in failing and record.standing.course != "flat"
                )
                yield Finding(
                    "tool.failing",
                    "info" if can_be_learned else "warning",
                    record.step,
                    f"{f'Calls of the tool {name!r}' if name else 'Tool calls'} fail, and the model reads only errors.",
                    {
                        "summary": f"{failures / calls:.0%} of the latest {calls:.0f} calls raised.",
                        "share": failures / calls,
                        "samples": [samples[name]] if name in samples else [],
                    },
                    "read the error, and call the tool by hand with the model's arguments. TRL turns a tool's "
                    "exception into its reply, so nothing else shows it.",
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


@dataclass
class ToolUse(Check):
    link = "path"
    periodic = True
    groups: float = 0.0  # with tools on offer
    was_called: bool = False

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if (calls := record.logged.tool_calls) is not None and not self.was_called:
            self.groups, self.was_called = self.groups + record.groups, calls > 0
            yield Passed()
        if self.was_called or self.groups < (4 if record.final else 16):
            return
        learns = record.standing.course in ("rising", "level") or record.standing.solved
        yield Finding(
            "tool.unused",
            "info" if learns else "warning",
            record.step,
            "Tools are set, and no call of one has ever been parsed.",
            {
                "summary": f"there was none in {self.groups:,.0f} groups.",
                "samples": [record.rollouts.sample(0)] if record.rollouts else [],
            },
            "read a completion. If it holds a call, the tokenizer's response template expects another syntax. If it "
            "does not, check that the chat template shows the tools, or warm-start the model on a few calls.",
        )
