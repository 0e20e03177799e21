"""What a check is, and what it can say."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, is_dataclass, replace
from typing import Any, ClassVar

from ..monitor import keys
from ..monitor.catalogue import wording
from ..monitor.findings import Finding, make_finding
from ..monitor.history import History
from ..monitor.records import Evidence, RunFacts, StepRecord
from ..monitor.text import as_typed
from ..settings import GuardSettings


@dataclass(frozen=True)
class Passed:
    """The check looked, and found nothing. `detail` goes into the verdict, and makes its link ok."""

    detail: str = ""


@dataclass(frozen=True)
class NotChecked:
    """The check cannot tell. With `blocks_ok`, what it saw speaks against the link, so no other check makes it ok."""

    reason: str
    blocks_ok: bool = False


@dataclass(frozen=True)
class LastGoodStep:
    """The run may have been better at this step, so its checkpoint is worth keeping."""

    step: int
    fall_is_likely: bool = False


@dataclass(frozen=True)
class Fatal:
    """A finding after which the run cannot go on, whatever `stop_on` says."""

    finding: Finding


Outcome = Finding | Fatal | LastGoodStep | Passed | NotChecked
CheckFunc = Callable[[StepRecord], Finding | Iterable[Finding] | None]


@dataclass(frozen=True)
class BuiltinCheck:
    """A pure function of the history. One that yields no finding and no `Passed` leaves its earlier findings open.

    Attributes:
        key: Checkpoints store what it has found under this name, so a change needs an upgrade.
        link: The link of the verdict that its `Passed` and `NotChecked` speak of.
        needs: Without this evidence it does not run, and is "not checked".
        looks_back: It rests on many steps, so what it has found outlasts a repair for a while.
    """

    function: Callable[[History], Iterable[Outcome]]
    key: str
    link: str
    needs: Evidence
    looks_back: bool = False

    def run(self, history: History) -> list[Outcome]:
        return list(self.function(history))


def check(
    key: str, link: str, needs: Evidence = Evidence.LOGS, looks_back: bool = False
) -> Callable[[Callable[[History], Iterable[Outcome]]], BuiltinCheck]:
    """Declare a function to be a built-in check."""
    return lambda function: BuiltinCheck(function, key, link, needs, looks_back)


def finding_for(history: History, code: str, /, *cases: str | None, **values: Any) -> Finding:
    """`make_finding` at the present step. Its templates can read the run's facts as `run`."""
    facts = history.facts
    values = _lower_rate(history) | ({} if history.has(Evidence.ROLLOUTS) else {"or_more": " or more"}) | values
    finding = make_finding(code, history.step, *cases, run=facts, easier_path=easier_path(facts), **values)
    settings = wording(code, *cases)["settings"]
    if not settings or isinstance(facts.args, GuardSettings):
        return finding
    # Someone who changed one import, or added a callback, has a config that lacks the settings in the fix.
    if history.has(Evidence.MODEL):
        place = "GuardedGRPOConfig, in place of GRPOConfig"
    else:
        place = "GuardedGRPOTrainer and GuardedGRPOConfig"
    return replace(finding, fix=f"{finding.fix} For {' and '.join(settings)}, use {place}.")


def easier_path(facts: RunFacts) -> str:
    """The catalogue's advice for tasks that are too hard, less what the run already uses."""
    has_solutions = facts.settings.solution_column is not None
    if not facts.settings.group_routing:
        in_use = "_with_solutions" if has_solutions else ""
    elif has_solutions:
        in_use = "_with_teaching"
    else:
        in_use = "_with_stages" if facts.has_stages else "_with_routing"
    return wording("path.none")["easier_path" + in_use]


def _lower_rate(history: History) -> dict[str, str]:
    """The catalogue's phrase `lower_rate`: a third of the rate that the run has mostly had, or the meter's if less."""
    rates = history[keys.LEARNING_RATE]
    # The upper quartile is near the peak of a schedule, and is not moved by a spike.
    ordered = sorted(rates.part(history.resumed_at).values or rates.values)
    rate = ordered[3 * len(ordered) // 4] / 3 if ordered else 0.0
    rate = min(rate, history.meter.good_rate) if history.meter else rate
    not_steered = " and adaptive_learning_rate=False" if history.facts.settings.adaptive_learning_rate else ""
    return {"lower_rate": f"={as_typed(rate)}{not_steered}"} if rate > 0 else {}


def first_sample(history: History) -> list[dict[str, Any]]:
    """The first rollout of the latest step, if it has any, in the form of `evidence["samples"]`."""
    rollouts = history.latest.rollouts
    return [rollouts.sample(0)] if rollouts else []


class Check:
    """A check of your own that remembers something. It looks at each step's record, and yields findings.

    One that is a dataclass has its fields saved with each checkpoint, so they must be plain JSON values.
    """

    needs: ClassVar[Evidence] = Evidence.LOGS  # Without it the check does not run.

    def __call__(self, record: StepRecord) -> Iterable[Outcome]:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return asdict(self) if is_dataclass(self) else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
