"""Reads and writes the lists of which TRL logs the means at its next logging step."""

import math
from collections.abc import Sequence

from ..monitor.findings import Finding
from ..monitor.publisher import finding_counts
from ..monitor.records import LOGGED_AS_LARGEST, LOGGED_AS_LATEST, RunFacts, StepRecord
from ..monitor.rollouts import finite_mean
from ..routing.assembly import Generation
from .compat import TRLTrainer
from .loss import reshapes_kl


def log_step(trainer: TRLTrainer, record: StepRecord, findings: Sequence[Finding]) -> None:
    logged = trainer._metrics["train"]
    for name, value in (record.metrics | finding_counts(findings)).items():
        values = logged[f"guard/{name}"]
        if name in LOGGED_AS_LARGEST:
            values[:] = [max([*values, float(value)])]
        elif name.partition("/")[0] in LOGGED_AS_LATEST:
            values[:] = [value]
        else:
            values.append(float(value))
    if "kl/value" in record.metrics and reshapes_kl(trainer.importance_sampling_level, record.run.settings):
        logged["kl"] = list(logged["guard/kl/value"])  # TRL's own figure is missing or off.


def correct_logs(trainer: TRLTrainer, facts: RunFacts, generation: Generation) -> None:
    """TRL logged its own advantages, and a mean reward for each round of routing, stages included."""
    advantages = generation.advantages
    if advantages is not None:
        logged = trainer._logs["advantages"]
        for back in range(1, min(len(logged), advantages.size) + 1):
            logged[-back] = float(advantages.flat[-back])
    if facts.settings.group_routing:
        rollouts = generation.rollouts
        series = {f"rewards/{name}/mean": rollouts.rewards[..., i] for i, name in enumerate(facts.reward_names)}
        for key, values in (series | {"reward": rollouts.total}).items():
            mean = finite_mean(values[rollouts.kinds != "stage"])
            trainer._metrics["train"][key][-len(generation.rounds) :] = [math.nan if mean is None else mean]


def latest_mean(logged: dict[str, list[float]], key: str, count: int) -> float | None:
    """Of the last `count` values that TRL has noted under `key`."""
    values = logged.get(key, [])[-count:] if count else []
    return sum(values) / len(values) if values else None
