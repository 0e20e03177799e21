"""The monitor's one way in: a record goes in, and a decision comes out."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..checks.base import Check, CheckFunc, NotChecked, Passed
from ..checks.curves import follow_falls, is_falling, is_flat
from ..checks.measurements import measure_evaluation, rollout_means, rollout_metrics
from ..checks.registry import CHECKS
from ..learned.table import as_frame
from ..objective.metrics import steer
from ..report.files import RunFolder
from ..settings import GuardSettings, RunSettings
from .checklist import Checklist, Found, Gather, as_checks, internal_error
from .decisions import Decider, Decision, Rollback, as_stops
from .errors import InputError, attempt
from .feed import rollouts_from_groups
from .findings import Finding, FindingLog, Findings
from .history import History
from .publisher import Publisher, finding_counts
from .records import Evidence, Logged, RunFacts, StepRecord, numbers_in
from .snapshot import SCORES, Best, Link, Verdict
from .steering import next_rate, rate_found
from .upgrades import upgraded_monitor
from .verdict import find_best, form_verdict, passing_link

if TYPE_CHECKING:
    import pandas

T = TypeVar("T")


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
        settings = GuardSettings(stop_on=as_stops(stop_on, bool(own)), success_threshold=success_threshold)
        self._set_up(RunFacts(settings=RunSettings.of(settings), reward_names=["reward"], reward_weights=[1.0]), own)
        self._publisher = Publisher(self, None if output_dir is None else RunFolder(Path(output_dir)))

    @property
    def findings(self) -> Findings:
        """All that the run has found, oldest first."""
        return Findings(self.log.findings)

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
        facts, row = self.facts, numbers_in(logs or {})
        record = StepRecord(self.history.step + 1, False, {}, None, facts)
        if rewards is not None:
            record.rollouts = rollouts_from_groups(rewards, prompts, completions, lengths, truncated, facts.settings)
            record.metrics |= rollout_metrics(record.rollouts, facts)
            row = rollout_means(record.rollouts, facts).as_row() | row
            facts.evidence |= {Evidence.ROLLOUTS}
        elif any(given is not None for given in (prompts, completions, lengths, truncated)):
            raise ValueError("prompts, completions, lengths and truncated describe rewards, so give rewards too.")
        record.logged = Logged.from_row(row, steps=1)
        if trainer_logps is not None or sampler_logps is not None:
            from ..ratio.tokens import diagnose_logps  # It imports torch.

            record.diagnosis, ratio_metrics = diagnose_logps(trainer_logps, sampler_logps, mask)
            record.metrics |= {f"ratio/{name}": value for name, value in ratio_metrics.items()}
            record.logged = replace(record.logged, sampler_gap=ratio_metrics.get("sampler_gap"))
            if record.diagnosis is not None:
                facts.evidence |= {Evidence.LOG_PROBS}

        if not self.history.step:
            self._publisher.begin()
        decision = self.observe(record)
        own = record.metrics | finding_counts(self.log.findings)
        self._publisher.logged(record.step, row | {f"guard/{name}": value for name, value in own.items()})
        self._publisher.step_ended(rollouts=record.rollouts)
        return decision

    def finish(self) -> Verdict:
        """Take a last look at the run, and print and return its verdict."""
        if not self.history.step:
            self._publisher.begin()
        return self._publisher.finish()

    # The rest is for adapters, and is no part of the public interface.

    @classmethod
    def of(
        cls,
        facts: RunFacts,
        own_checks: Sequence[Check | CheckFunc] = (),
        gather: Gather | None = None,
        isolated: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> "Watch":
        """For an adapter, which makes the records itself. Every rank has one, and gives it the same records.

        Args:
            gather: Returns one value from each rank. `None` for a single process.
            isolated: Entered around users' checks, to keep them from moving the random streams.
        """
        watch = cls.__new__(cls)  # An adapter has a `Publisher` of its own, which `__init__` would make.
        watch._set_up(facts, own_checks, gather)
        watch._isolated = isolated
        return watch

    def _set_up(self, facts: RunFacts, own_checks: Sequence[Check | CheckFunc], gather: Gather | None = None) -> None:
        self.facts, self.history, self.log = facts, History(facts), FindingLog()
        self._checklist = Checklist(self.history, self.log, own_checks)
        self._decider = Decider(facts, self.log, gather)
        self._gather, self.has_own_checks = gather, bool(own_checks)
        self._isolated: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._between_steps: list[Finding] = []

    @property
    def stopped_by(self) -> Finding | None:
        return self._decider.stopped_by

    @property
    def rollbacks(self) -> list[Rollback]:
        """Those that were carried out."""
        return self._decider.rollbacks

    @property
    def rate_factor(self) -> float:
        """What the rollbacks have done to the learning rate."""
        return math.prod(rollback.factor for rollback in self.rollbacks)

    @property
    def is_in_trouble(self) -> bool:
        """Whether an earlier checkpoint may be better than the latest."""
        return self.stopped_by is not None or self._before_the_trouble() is not None

    def begin(self, step: int, planned_steps: int | None) -> None:
        """`step` steps are already done."""
        self.history.move_to(step, final=False)
        self.history.resumed_at, self.facts.planned_steps = step, planned_steps
        slow_to_clear = [
            finding
            for source, still_open in self.log.open_by_source().items()
            if source in CHECKS and CHECKS[source].looks_back
            for finding in still_open
        ]
        self._decider.begin(step, slow_to_clear)

    def remember(self, record: StepRecord) -> None:
        """Add a step to the history, and ask nothing of it yet."""
        self.history.move_to(record.step, record.final)
        self.history.latest = record
        record.metrics |= self._checklist.measure(record)

    def observe(self, record: StepRecord, decide: bool = True) -> Decision:
        """For a step that is long past, there is nothing left to `decide`."""
        known, settings = len(self.log.findings), self.facts.settings
        self.remember(record)
        found = self._run_builtin()
        if self.has_own_checks:
            found += self.contain("running the checks", lambda: self._run_own(record), on_all_ranks=True) or []
        if settings.max_rollbacks:
            abandoned = sum(rollback.from_step - rollback.to_step for rollback in self.rollbacks)
            record.metrics |= {"rollback/count": len(self.rollbacks), "rollback/steps_run": record.step + abandoned}
        decision = self._decide(found, known) if decide else Decision()
        if settings.adaptive_learning_rate and record.agreements:
            decision = replace(decision, learning_rate=next_rate(self.history, self.rate_factor))
            if decision.learning_rate is not None:
                record.metrics["learning/rate"] = decision.learning_rate
        kl = record.loss.kl if record.loss else None
        if not (kl and settings.adaptive_beta):
            return decision
        is_in_doubt = is_falling(self.history) or is_flat(self.history)
        return replace(decision, beta=steer(self.history, kl.beta, kl.value, is_in_doubt))

    def evaluated(
        self, step: int, logged: Logged, decide: bool = True, slices: Mapping[str, tuple[float, int]] | None = None
    ) -> Decision:
        known = len(self.log.findings)
        self.history.move_to(step, self.history.final)
        measure_evaluation(self.history, logged, slices)
        found = self._run_builtin()
        return self._decide(found, known) if decide else Decision()

    def take_last_look(self) -> None:
        """At a run that ended sooner than planned."""
        if self.history.step and not self.history.final:
            self.history.move_to(self.history.step, final=True)
            self._run_builtin()

    def note(self, source: str, findings: Sequence[Finding]) -> None:
        """Take what every rank has found outside of a step as all that `source` now finds."""
        self.log.replace(source, findings)
        self._between_steps += findings

    def is_off(self, part: str) -> bool:
        return part in self._checklist.switched_off

    def switch_off(self, part: str, error: str) -> None:
        self._checklist.switch_off(part, self.history.step + 1, error)

    def contain(self, part: str, action: Callable[[], T], on_all_ranks: bool = False) -> T | None:
        """The result of `action`, or `None` and a finding. `part` ends the sentence "The guard failed while ..."."""
        result, error = attempt(action, InputError)
        if error:
            self.part_failed(part, error, self.history.step, on_all_ranks)
        return result

    def part_failed(self, part: str, error: str, step: int, on_all_ranks: bool, consequence: str = "") -> None:
        message = f"The guard failed while {part}. Training goes on. {consequence}".strip()
        self.log.add(internal_error(part, step, error, message), source="guard" if on_all_ranks else "reporting")

    def stop_instead(self, rollback: Rollback, how_to_go_on: str) -> None:
        """For an adapter that cannot carry out a rollback."""
        self._decider.stop_instead(rollback, how_to_go_on)

    @property
    def saves_as_it_stops(self) -> bool:
        return self._decider.saves

    def step_to_keep(self) -> int | None:
        """The newest checkpoint up to this step should outlive rotation."""
        settings = self.facts.settings
        if not (settings.keep_last_good or settings.max_rollbacks):
            return None
        if self.stopped_by is not None:
            return self._decider.good_until
        step = self._before_the_trouble()
        if step is not None:
            return step
        # The update just before a save may be the one that does the harm, and no reward has shown that yet.
        steps = (each.step for each in self._checklist.last_good_steps.values())
        return min(steps, default=self.history.step - 1 if settings.max_rollbacks else None)

    def judge(
        self,
        has_ended: bool,
        remarks: Sequence[str] = (),
        notes: Mapping[str, Sequence[Passed | NotChecked]] | None = None,
    ) -> Verdict:
        """`notes` are for the links of which the caller knows more than the checks do."""

        def form() -> Verdict:
            by_link = {**self._checklist.notes_by_link(), **(notes or {})}
            passing = {name: passing_link(name, said) for name, said in by_link.items()}
            has_a_problem = any(finding.is_problem for finding in self.log.open)
            said = [*remarks, *rate_found(self.history, has_a_problem)] if has_ended else remarks
            verdict = form_verdict(self.history.step, self.log.findings, self.log.open, passing, has_ended, said)
            return replace(verdict, best=self._best())

        failed = [Link("guard", "warning", "guard.internal_error")]
        return self.contain("forming the verdict", form) or Verdict(
            self.history.step, "none could be formed.", failed, "warning"
        )

    @property
    def best_checkpoint(self) -> Path | None:
        best = self._best()
        return next((path for path in self._saved().values() if best and path.name == best.checkpoint), None)

    def _best(self) -> Best | None:
        scores = {name: self.history[name] for name in SCORES}
        return find_best(scores, self.log.findings, {finding.code for finding in self.log.open}, self._saved())

    def _saved(self) -> dict[int, Path]:
        return self.facts.checkpoints.own() if self.facts.checkpoints else {}

    def state_dict(self) -> dict[str, Any]:
        parts = {"history": self.history.state_dict(), "log": self.log.state_dict()}
        return parts | self._checklist.state_dict() | self._decider.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = upgraded_monitor(state, History(self.facts))
        self.history.load_state_dict(state["history"])
        self.log.load_state_dict(state["log"])
        for source in ("guard", "reporting"):  # What went wrong with the guard before a restart is over.
            self.log.replace(source, [])
        self._checklist.load_state_dict(state)
        self._decider.load_state_dict(state)

    def _run_builtin(self) -> list[Found]:
        self.contain("looking for a fall", lambda: follow_falls(self.history), on_all_ranks=True)
        return self.contain("running the checks", self._checklist.run_builtin, on_all_ranks=True) or []

    def _run_own(self, record: StepRecord) -> list[Found]:
        with self._isolated():
            return self._checklist.run_own(record, self._gather or (lambda results: [results]))

    def _decide(self, found: list[Found], known: int) -> Decision:
        """`known` is how many findings there were before this step."""
        still_open = self.log.open_by_source()
        found = [*found, *self._between_steps, *still_open.get("guard", [])]
        self._between_steps = []
        if not self._gather:  # Else only one rank knows what failed while reporting, so that cannot stop the run.
            found += still_open.get("reporting", [])

        def decide() -> Decision:
            is_falling = any(each.fall_is_likely for each in self._checklist.last_good_steps.values())
            return self._decider.decide(self.history, found, self._before_the_trouble(), is_falling)

        decision = self.contain("deciding whether to go on", decide, on_all_ranks=True) or Decision()
        return replace(decision, findings=tuple(self.log.findings[known:]))

    def _before_the_trouble(self) -> int | None:
        """The last good step, by the checks that have more than a hint to go on."""
        still_open = self.log.open_by_source()
        steps = [
            each.step
            for check, each in self._checklist.last_good_steps.items()
            if each.fall_is_likely or any(finding.is_problem for finding in still_open.get(check, []))
        ]
        return min(steps, default=None)
