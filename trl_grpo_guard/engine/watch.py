"""The guard for a training loop of your own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..audit.without_model import diagnose_logps
from ..core.checks import Check, CheckFunc
from ..core.decision import Decision
from ..core.facts import Evidence, RunFacts
from ..core.findings import Findings
from ..core.logged import Logged, numbers_in
from ..core.records import StepRecord
from ..core.settings import GuardSettings, RunSettings
from ..core.snapshot import Verdict
from ..health.metrics import rollout_means, rollout_metrics
from .checklist import as_checks
from .grouping import rollouts_from_groups
from .monitor import Monitor
from .publisher import Publisher, finding_counts
from .stopping import as_stops


class Watch:
    """Call [`Watch.step`] after each optimizer step, and [`Watch.finish`] at the end.

    It changes nothing that it is given. With several processes, use it on one of them, with the data of all.

    Args:
        output_dir: Where to write the files for `grpo-guard report`. By default it only prints.
        stop_on: Finding codes or severities for which a step's decision says to stop.
        checks: Functions from a [`StepRecord`] to findings, run like the built-in checks.
        success_threshold: A rollout with this reward or more is correct. Give it to have the path checked.
    """

    def __init__(
        self,
        output_dir: str | Path | None = None,
        *,
        stop_on: str | Sequence[str] | None = None,
        checks: Check | CheckFunc | Sequence[Check | CheckFunc] | None = None,
        success_threshold: float | None = None,
    ) -> None:
        own = as_checks(checks)
        settings = GuardSettings(stop_on=as_stops(stop_on, bool(own)), success_threshold=success_threshold)
        facts = RunFacts(settings=RunSettings.of(settings), reward_names=["reward"], reward_weights=[1.0])
        self._monitor = Monitor(facts, own)
        self._publisher = Publisher(self._monitor, None if output_dir is None else Path(output_dir))

    @property
    def findings(self) -> Findings:
        """All that the run has found, oldest first."""
        return Findings(self._monitor.log.findings)

    @property
    def verdict(self) -> Verdict | None:
        """The run's health after the latest step."""
        return self._publisher.verdict

    def step(
        self,
        rewards: Any = None,
        *,
        prompts: Sequence[Any] | None = None,
        completions: Sequence[Sequence[Any]] | None = None,
        lengths: Any = None,
        truncated: Any = None,
        trainer_logps: Any = None,
        sampler_logps: Any = None,
        mask: Any = None,
        logs: Mapping[str, Any] | None = None,
    ) -> Decision:
        """Check one optimizer step. Give what you have: what is left out is reported as not checked.

        Args:
            rewards: For each group, the reward of each rollout. Groups may differ in size, and `None` is unscored.
            prompts: One for each group.
            completions: Their text, laid out as `rewards` is. So are `lengths`, in tokens, and `truncated`.
            trainer_logps: (rows, tokens), of the sampled tokens under the weights that sampled them.
            sampler_logps: (rows, tokens), as the sampler reported them.
            mask: (rows, tokens), non-zero on the tokens that are trained.
            logs: Numbers under TRL's names, such as `grad_norm`, `learning_rate`, `entropy`, `kl` and `eval_reward`.

        Returns:
            The decision. `findings` are the new ones, and `stop` is the finding for which to stop, or `None`.
        """
        monitor, facts, row = self._monitor, self._monitor.facts, numbers_in(logs or {})
        record = StepRecord(monitor.step + 1, False, {}, None, facts)
        if rewards is not None:
            record.rollouts = rollouts_from_groups(rewards, prompts, completions, lengths, truncated, facts.settings)
            record.metrics |= rollout_metrics(record.rollouts, facts)
            row = rollout_means(record.rollouts, facts).as_row() | row
        elif any(given is not None for given in (prompts, completions, lengths, truncated)):
            raise ValueError("prompts, completions, lengths and truncated describe rewards, so give rewards too.")
        record.logged = Logged.from_row(row, steps=1)
        if trainer_logps is not None or sampler_logps is not None:
            record.diagnosis, ratio_metrics = diagnose_logps(trainer_logps, sampler_logps, mask)
            record.metrics |= {f"ratio/{name}": value for name, value in ratio_metrics.items()}
            record.logged = replace(record.logged, sampler_gap=ratio_metrics.get("sampler_gap"))

        given = {Evidence.ROLLOUTS: record.rollouts, Evidence.LOG_PROBS: record.diagnosis}
        facts.evidence |= {evidence for evidence, value in given.items() if value is not None}
        if not monitor.step:
            self._publisher.begin()
        decision = monitor.observe(record)
        own = record.metrics | finding_counts(monitor.log.findings)
        self._publisher.logged(record.step, row | {f"guard/{name}": value for name, value in own.items()})
        self._publisher.step_ended(rollouts=record.rollouts)
        return decision

    def finish(self) -> Verdict:
        """Take a last look at the run, and print and return its verdict."""
        if not self._monitor.step:
            self._publisher.begin()
        return self._publisher.finish()
