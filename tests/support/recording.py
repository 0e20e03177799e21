"""Record the steps that a real run gives to `Monitor`, and replay them with no trainer.

A replay takes a twentieth of the run's time, and is the same on any release of the libraries. It tests the checks, and
not what the trainer measures, so each code also keeps a real run. Tests use the `replay` fixture. After a change to a
replayed run, or to the fields of `StepRecord`, record again with

    pytest --record             # or only some: pytest --record tests/checks/test_gamed.py

A recording is xz-compressed JSON, one object a line: the run's facts, each step or evaluation, and last any true values
that the test took from the trainer. A dataclass is stored by its name and those fields that are not at their defaults,
and a float to four digits.
"""

import json
import lzma
import re
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from enum import Enum
from pathlib import Path
from unittest import mock

import numpy as np

from trl_grpo_guard import Finding
from trl_grpo_guard.monitor import records, rollouts
from trl_grpo_guard.monitor.monitor import Monitor
from trl_grpo_guard.monitor.snapshot import Verdict

FOLDER = Path(__file__).parents[1] / "recorded"
_CLASSES = vars(records) | vars(rollouts)
_DIGITS = 4


@dataclass
class Replay:
    """What `Monitor` made of a recorded run. `truth` is what the test measured on the trainer after training."""

    findings: list[Finding]
    verdict: Verdict
    rewards: list[float]
    metrics: list[dict[str, float]]  # of each step, without the prefix `guard/`
    truth: float | None


def path_of(name):
    return FOLDER / f"{re.sub(r'[^a-z0-9]+', '-', name.lower())}.jsonl.xz"


def replay(name):
    facts, *events, end = (json.loads(line, object_hook=_decode) for line in _lines(name))
    facts.args = facts.settings  # The checks ask only whether the config has the guard's settings.
    monitor, rewards, metrics = Monitor(facts), [], []
    monitor.history.notes |= end.get("notes", {})
    monitor.begin(0, facts.planned_steps)
    for event in events:
        if isinstance(event, records.StepRecord):
            monitor.observe(replace(event, run=facts))
            rewards.append(event.logged.reward)
            metrics.append(event.metrics)
        else:
            step, logged, slices = event
            monitor.evaluated(step, logged, slices=slices)
    monitor.take_last_look()
    return Replay(list(monitor.findings), monitor.judge(has_ended=True), rewards, metrics, end["truth"])


def record(name, train, measure_truth=None):
    """Store the steps of `train()`, which returns its trainer. Raises if a replay would not say what the run said."""
    events, hashes, facts, notes = [], {}, None, {}
    observe, evaluated = Monitor.observe, Monitor.evaluated

    def observe_and_keep(monitor, step):
        nonlocal facts
        if facts is None:  # The trainer has noted the rate that steering starts from.
            notes.update(monitor.history.notes)
        facts = replace(step.run, args=None, checkpoints=None)
        step.recall = step.recall and _Answers(step.recall)
        step.swap = step.swap and replace(step.swap, sample=_Answers(step.swap.sample))
        groups = step.rollouts and _with_short_hashes(step.rollouts, hashes)
        # The checks add to the metrics, and timings would differ from one recording to the next.
        events.append(replace(step, run=None, metrics=dict(step.metrics), seconds=None, rollouts=groups))
        return observe(monitor, step)

    def evaluate_and_keep(monitor, step, logged, slices=None):
        events.append([step, logged, slices])
        return evaluated(monitor, step, logged, slices=slices)

    with mock.patch.multiple(Monitor, observe=observe_and_keep, evaluated=evaluate_and_keep):
        trainer = train()
    end = {"truth": measure_truth(trainer) if measure_truth else None, "notes": notes}
    lines = [json.dumps(_encode(each), separators=(",", ":")) for each in (facts, *events, end)]
    FOLDER.mkdir(exist_ok=True)
    path_of(name).write_bytes(lzma.compress("\n".join(lines).encode(), preset=9 | lzma.PRESET_EXTREME))
    assert _outcome(replay(name)) == _outcome(trainer), f"The replay of {name!r} differs from its run."


def _lines(name):
    if not path_of(name).exists():
        raise FileNotFoundError(f"{name!r} has no recording. Run this test once with --record.")
    return lzma.decompress(path_of(name).read_bytes()).decode().splitlines()


def _outcome(watcher):
    findings = [(found.code, found.severity, found.step, found.subject) for found in watcher.findings]
    return findings, {link.name: link.status for link in watcher.verdict.links}


def _with_short_hashes(groups, numbers):
    """Hashes do not compress, and only their equality counts, so number them as they come."""

    def numbered(hashes):
        return np.array([[numbers.setdefault(each, len(numbers) + 1) for each in row] for row in hashes.tolist()])

    prompts, completions = numbered(groups.prompt_hashes), numbered(groups.completion_hashes)
    return replace(groups, prompt_hashes=prompts, completion_hashes=completions)


class _Answers:
    """Stands in for a function of a record, such as `recall`, and keeps what it answered."""

    def __init__(self, function, known=()):
        self.function, self.known = function, dict(known)

    def __call__(self, number):
        if self.function:
            self.known[int(number)] = self.function(number)
        if number not in self.known:
            raise LookupError(f"The recorded run was not asked about {number}. Run this test once with --record.")
        return self.known[number]


def _encode(value):
    if isinstance(value, np.ndarray):
        values = _encode(value.ravel().tolist())
        return {"type": "array", "dtype": value.dtype.str, "shape": value.shape, "values": values}
    if isinstance(value, np.generic):
        return _encode(value.item())
    if isinstance(value, float):
        return float(f"{value:.{_DIGITS}g}")
    if isinstance(value, Enum):
        return {"type": type(value).__name__, "member": value.name}
    if is_dataclass(value):
        given = {item.name: _encode(getattr(value, item.name)) for item in fields(value) if _is_set(value, item)}
        return {"type": type(value).__name__, "fields": given}
    if isinstance(value, _Answers):
        return {"type": "answers", "items": _encode([list(pair) for pair in value.known.items()])}
    if isinstance(value, dict):
        return {"type": "dict", "items": _encode([list(pair) for pair in value.items()])}
    if isinstance(value, frozenset):
        return {"type": "frozenset", "items": _encode(sorted(value, key=repr))}
    if isinstance(value, tuple):
        return {"type": "tuple", "items": _encode(list(value))}
    if isinstance(value, list):
        return [_encode(each) for each in value]
    return value


def _is_set(instance, item):
    value = getattr(instance, item.name)
    return item.default is MISSING or type(value) is not type(item.default) or value != item.default


def _decode(stored):
    match stored.get("type"):
        case None:
            return stored
        case "array":
            return np.array(stored["values"], stored["dtype"]).reshape(stored["shape"])
        case "answers":
            return _Answers(None, stored["items"])
        case "dict" | "frozenset" | "tuple" as name:
            return {"dict": dict, "frozenset": frozenset, "tuple": tuple}[name](stored["items"])
        case name if "member" in stored:
            return _CLASSES[name][stored["member"]]
        case name:
            try:
                known = {item.name for item in fields(_CLASSES[name])}  # A field that is gone needs no new recording.
                return _CLASSES[name](**{key: value for key, value in stored["fields"].items() if key in known})
            except (KeyError, TypeError) as error:
                raise TypeError(f"{name} has changed since this was recorded. Run pytest --record.") from error
