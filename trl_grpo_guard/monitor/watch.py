"""`Watch`, the guard for a user's own training loop."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checks.base import Check, CheckFunc
from ..checks.measurements import rollout_means, rollout_metrics
from ..learned.table import as_frame
from ..report.files import RunFolder
from ..settings import GuardSettings, RunSettings
from .checklist import as_checks
from .decisions import Decision, as_stops
from .feed import rollouts_from_groups
from .findings import Findings
from .monitor import Monitor
from .publisher import Publisher, finding_counts
from .records import Evidence, Logged, RunFacts, StepRecord, numbers_in
from .snapshot import Verdict

if TYPE_CHECKING:
    import pandas


class Watch:
    """The guard for a training loop of your own.

    Call [`Watch.step`] after each optimizer step, and [`Watch.finish`] at the end.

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
        settings = GuardSettings(stop_on=as_stops(stop_on, bool(own)) or None, success_threshold=success_threshold)
        facts = RunFacts(settings=RunSettings.of(settings), reward_names=["reward"], reward_weights=[1.0])
        self._monitor = Monitor(facts, own)
        self._publisher = Publisher(self._monitor, None if output_dir is None else RunFolder(Path(output_dir)))

    @property
    def findings(self) -> Findings:
        """All that the run has found, oldest first."""
        return self._monitor.findings

    @property
    def verdict(self) -> Verdict | None:
        """The run's health after the latest step."""
        return self._publisher.verdict

    @property
    def learned(self) -> "pandas.DataFrame":
        """The patterns that have spread or vanished in the completions, as in [`Run.learned`]."""
        return as_frame(self._publisher.patterns())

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
        facts, row = self._monitor.facts, numbers_in(logs or {})
        record = StepRecord(self._monitor.history.step + 1, False, {}, None, facts)
        if rewards is not None:
            record.rollouts = rollouts_from_groups(rewards, prompts, completions, lengths, truncated, facts.settings)
            record.metrics |= rollout_metrics(record.rollouts, facts)
            row = rollout_means(record.rollouts, facts).as_row() | row
            facts.evidence |= {Evidence.ROLLOUTS}
        elif any(given is not None for given in (prompts, completions, lengths, truncated)):
            raise ValueError("prompts, completions, lengths and truncated describe rewards, so give rewards too.")
        record.logged = Logged.from_row(row, steps=1)
        if trainer_logps is not None or sampler_logps is not None:
            from ..ratio.logps import diagnose_logps  # It imports torch.

            record.diagnosis, ratio_metrics = diagnose_logps(trainer_logps, sampler_logps, mask)
            record.metrics |= {f"ratio/{name}": value for name, value in ratio_metrics.items()}
            record.logged = replace(record.logged, sampler_gap=ratio_metrics.get("sampler_gap"))
            if record.diagnosis is not None:
                facts.evidence |= {Evidence.LOG_PROBS}

        if record.step == 1:
            self._publisher.begin()
        known = len(self.findings)
        decision = replace(self._monitor.observe(record), findings=tuple(self.findings[known:]))
        own = record.metrics | finding_counts(self.findings)
        self._publisher.logged(record.step, row | {f"guard/{name}": value for name, value in own.items()})
        self._publisher.step_ended(rollouts=record.rollouts)
        return decision

    def finish(self) -> Verdict:
        """Take a last look at the run, and print and return its verdict."""
        if not self._monitor.history.step:
            self._publisher.begin()
        return self._publisher.finish()
