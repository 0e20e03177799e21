"""`python -m benchmarks.learning PART...`, where a part is a task's name, `sparse` or `random`."""

import random
import sys
from dataclasses import asdict, dataclass, field
from statistics import fmean, median
from typing import Any

from transformers import TrainerCallback

from ..common import Table, build, logged, spread, train_quietly
from .tasks import TASKS, Task, first_letter, made_sparse

FIRST_SEED = 100  # The thresholds were chosen on seeds below 10.
METER_CODES = ("progress.slow", "progress.no_direction", "update.overshoot")
SPARSE = {
    "AdamW": {},
    "Adafactor": {"optim": "adafactor"},
    "routing": {"group_routing": True, "prompt_selection": "uniform", "refill_rounds": 0},
}
NOISE = {
    "a coin": lambda chance: float(chance.random() < 0.5),
    "a rare win": lambda chance: float(chance.random() < 0.1),
    "a rare loss": lambda chance: float(chance.random() < 0.9),
    "heavy tails": lambda chance: chance.expovariate(1) ** 2,
}
_STARTS: dict[Task, float] = {}  # the score before training


@dataclass
class Run:
    rate: float
    seed: int
    gain: float
    estimate: float
    tokens: int
    warnings: list[str]
    slow: dict[str, Any] | None
    curve: list[tuple[int, float]] = field(default_factory=list)  # tokens, and the gain by then


class _Probe(TrainerCallback):
    def __init__(self, task: Task, stop_at: int | None, scores_every: int | None) -> None:
        self._task, self._stop_at, self._scores_every, self.scores = task, stop_at, scores_every, dict[int, float]()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_training_stop |= state.global_step == self._stop_at
        if self._scores_every and state.global_step % self._scores_every == 0:
            self.scores[state.global_step] = self._task.score(kwargs["model"])


def trainer_for(task: Task, groups: int, rate: float, seed: int, **options: Any) -> Any:
    shape = {"per_device_train_batch_size": groups * task.group_size, "num_generations": task.group_size}
    own = {"learning_rate": rate, "seed": FIRST_SEED + seed, "max_steps": task.steps, "rollout_log_mb": 0}
    return build(**task.options() | shape | own | options)


def run(task: Task, groups: int, rate: float, seed: int, stop_at: int = 0, every: int = 0, **options: Any) -> Run:
    probe = _Probe(task, stop_at, every)
    trainer = trainer_for(task, groups, rate, seed, callbacks=[probe], max_steps=max(task.steps, stop_at), **options)
    if task not in _STARTS:
        _STARTS[task] = task.score(trainer.model)
    start = _STARTS[task]
    train_quietly(trainer)
    tokens, slow = logged(trainer, "guard/tokens/generated"), [f for f in trainer.findings if f.code == "progress.slow"]
    return Run(
        rate,
        seed,
        task.score(trainer.model.eval()) - start,
        [0.0, *logged(trainer, "guard/learning/gain")][-1],
        int(tokens[-1]),
        sorted({finding.code for finding in trainer.findings if finding.is_problem}),
        {"step": slow[0].step, **slow[0].evidence} if slow else None,
        [(int(tokens[step - 1]), score - start) for step, score in probe.scores.items()],
    )


def measure(name: str) -> None:
    """SmolLM2 gets a sweep of three rates and fewer seeds, and no steering but one run."""
    task, is_tiny = TASKS[name](), name != "SmolLM2"
    columns = "Groups", "Best rate", "Its gain", "Named in time", "At step", "Estimate / truth", "Forecast / truth"
    more = "Advised rate", "Its gain, of the best", "Steered from 1e-6", "From 10 times the best", "Lowest"
    table = Table(f"learning-{name}", *columns, *more, "Tokens: best, steered, sweep", "Meter's warnings", adds=True)
    for groups in (4, 1, 8):
        sweep = [run(task, groups, rate, 0) for rate in task.sweep]
        # Where several rates solve the task, the lowest of them is the well-tuned one.
        first = next(each for each in sweep if each.gain >= 0.98 * max(each.gain for each in sweep))
        rate, deadline = first.rate, 60 if groups == 1 else 25
        best = [run(task, groups, rate, seed, every=10) for seed in range(1, 6)] if is_tiny else [first]
        gain = fmean(each.gain for each in best)
        # The first of the slow runs goes on to the end, to check its forecast.
        seeds = range(10 if is_tiny else 2)
        slow = [run(task, groups, rate / 100, seed, deadline if seed or not is_tiny else 0) for seed in seeds]
        named = [each.slow for each in slow if each.slow and each.slow["step"] <= deadline]
        whole = [each for each in slow[:1] if each.slow and is_tiny]
        advised = [run(task, groups, each["learning_rate"], 20 + n) for n, each in enumerate(named[: 1 + 2 * is_tiny])]
        steered = [
            [run(task, groups, start, seed, every=every, adaptive_learning_rate=True) for seed in range(1, count)]
            for start, count, every in (
                (1e-6, 6 if is_tiny else 1 + (groups == 4), 10 * is_tiny),
                (10 * rate, 6 * is_tiny, 0),
            )
        ]
        runs = {"sweep": sweep, "best": best, "slow": slow, "advised": advised, "steered": steered[0] + steered[1]}
        table.add(
            groups,
            f"{rate:g}",
            f"{gain:.2f}",
            f"{len(named)} of {len(slow)}",
            _span([each["step"] for each in named], ".0f"),
            _span([each.estimate / each.gain for each in slow if each.gain], ".2f"),
            _span(
                [each.slow["gain_in_100_steps"] * task.steps / 100 / each.gain for each in whole if each.slow], ".2f"
            ),
            _span([each["learning_rate"] for each in named], "g"),
            _span([each.gain / gain for each in advised], ".0%"),
            *(f"{fmean(each.gain for each in some) / gain:.0%}" if some else "" for some in steered),
            f"{min(each.gain for each in runs['steered']):+.2f}" if runs["steered"] else "",
            f"{_tokens_to(best, gain)}, {_tokens_to(steered[0], gain)}, {sum(each.tokens for each in sweep):,}",
            sum(code in METER_CODES for each in best for code in each.warnings),
            runs={kind: [asdict(each) for each in some] for kind, some in runs.items()},
        )


def measure_sparse() -> None:
    """One group a step, so about 25 of the 200 batches have signal. Both arms are given the same sound rate."""
    table, task = Table("learning-sparse", "With", "Fixed", "Steered"), made_sparse(first_letter())
    for name, options in SPARSE.items():
        fixed, steered = (
            [run(task, 1, task.sweep[0], seed, adaptive_learning_rate=steers, **options).gain for seed in range(5)]
            for steers in (False, True)
        )
        table.add(name, spread(fixed, 2), spread(steered, 2), runs={"fixed": fixed, "steered": steered})


def measure_noise() -> None:
    """A run is said to learn if any finding or verdict along the way rests on the gradients' agreeing."""
    table, draw = Table("learning-random", "Reward", "Runs", "Said to learn", *METER_CODES), random.Random(FIRST_SEED)
    for name, reward in NOISE.items():
        runs = []
        for seed in range(25):
            task, groups, rate = draw.choice(["addition", "letters"]), draw.choice([1, 4, 8]), draw.choice([1e-6, 1e-4])
            other = draw.choice([{}, {}, {"beta": 0.04}, {"entropy_coef": 0.01}, {"num_iterations": 2}])

            def noise(completions: list[str], reward: Any = reward, **_: Any) -> list[float]:
                return [reward(draw) for _ in completions]

            options = {"reward_funcs": noise, "max_steps": 60} | other
            trainer = train_quietly(trainer_for(TASKS[task](), groups, rate, seed, **options))
            meter = trainer._session.monitor.history.meter
            learns = bool(meter and meter.test.is_above) or trainer.verdict.is_healthy
            codes = sorted({finding.code for finding in trainer.findings})
            runs.append({"task": task, "groups": groups, "rate": rate, **other, "learns": learns, "codes": codes})
        counts = (sum(code in each["codes"] for each in runs) for code in METER_CODES)
        table.add(name, len(runs), sum(each["learns"] for each in runs), *counts, runs=runs)


def _span(values: list[float], form: str) -> str:
    return " to ".join(dict.fromkeys(format(each, form) for each in (min(values), max(values)))) if values else ""


def _tokens_to(runs: list[Run], gain: float) -> str:
    """The median until a run has 75% of that gain."""
    spent = [next((tokens for tokens, now in each.curve if now >= 0.75 * gain), float("inf")) for each in runs]
    return f"{median(spent):,.0f}" if any(each.curve for each in runs) else "-"


if __name__ == "__main__":
    others = {"sparse": measure_sparse, "random": measure_noise}
    for part in sys.argv[1:] or [*TASKS, *others]:
        others[part]() if part in others else measure(part)
