"""What the scores of the probes say about a verifier."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..monitor.findings import Finding
from ..monitor.rollouts import is_correct
from ..settings import RunSettings
from .probes import BEST, EMPTY, NEAR, OTHER, RIGHT, SHOULD_FAIL, SHOULD_GAIN_NOTHING, WORST, WRONG, Case, Probe

_ABOUT = 0.1  # of the way from a right answer's score down to that of a failure
# The share of rows on which a probe must succeed. A judge's noise alone can make a right answer earn a little more.
_LEAST_SHARE = {NEAR: 0.5} | dict.fromkeys(SHOULD_GAIN_NOTHING, 0.75)
_USUAL_SHARE = 0.25
_MOST_REJECTED = 1 / 3  # of the rows. Fewer may be references that the probes have misread.


@dataclass(frozen=True)
class Reading:
    """Where the right answers come from.

    Attributes:
        column: `None` when the best rollouts stand in for them.
        is_given: Whether the user named the column. A guess is trusted only once the reward is seen to read it.
        is_named: Whether the reward takes the column as a parameter, under a name such as `answer`.
        has_tools: The reward may then be for the calls, and not for the answer.
    """

    column: str | None
    is_given: bool
    is_named: bool = False
    has_tools: bool = False


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    passed: str = ""
    not_checked: str = ""
    could_not_judge: bool = False  # although it was asked to
    right_score: float | None = None


@dataclass(frozen=True)
class Judged:
    case: Case
    probes: list[Probe]
    scores: np.ndarray  # NaN where unscored

    def best(self, kind: str) -> tuple[float, Probe] | None:
        pairs = zip(self.scores.tolist(), self.probes, strict=True)
        scored = [pair for pair in pairs if pair[1].kind == kind and math.isfinite(pair[0])]
        return max(scored, key=lambda pair: pair[0], default=None)

    def first(self, kind: str) -> float:
        """The first of a kind is in the format that the reward wants."""
        return next(
            (s for s, probe in zip(self.scores.tolist(), self.probes, strict=True) if probe.kind == kind), math.nan
        )

    @cached_property
    def right(self) -> float:
        return (self.best(RIGHT) or [math.nan])[0]

    @cached_property
    def _wrong(self) -> np.ndarray:
        wrong = self.scores[[probe.kind in SHOULD_FAIL for probe in self.probes] & np.isfinite(self.scores)]
        return wrong if wrong.size else np.array([min(self.right, 0.0)])

    def margin(self, right: float) -> float:
        """A large penalty for one kind of failure does not bring the other kinds closer to a right answer."""
        failure = min(float(np.median(self._wrong)), max(float(self._wrong.min()), 0.0))
        return _ABOUT * max(right - failure, 0.0) + 1e-6 * abs(right)

    def pays_everyone(self, right: float, failure: float) -> bool:
        """`right` and `failure` are what the other rows pay."""
        tried = self.scores[[probe.kind in (*SHOULD_FAIL, WORST) for probe in self.probes] & np.isfinite(self.scores)]
        return bool(tried.size and np.median(tried) >= right - _ABOUT * (right - failure))

    @property
    def is_rejected(self) -> bool:
        margin = _ABOUT * max(self.right - float(np.median(self._wrong)), 0.0) + 1e-6 * abs(self.right)
        return self.first(WRONG) >= self.right - margin


def judge(judged: Sequence[Judged], reading: Reading, subject: str, step: int, settings: RunSettings) -> Outcome:
    name = "The total reward" if subject == "total" else f"The reward {subject!r}"
    scores = np.concatenate([each.scores for each in judged])
    values = np.unique(scores[np.isfinite(scores)])
    if not values.size:
        return Outcome(not_checked="the reward scored no made-up completion", could_not_judge=reading.is_given)
    top = float(values[-1])
    pays = len(values) > 1 or bool(is_correct(top, settings))
    solved = [each for each in judged if math.isfinite(each.right)]
    open_rows, usual = _paying_everyone(judged, solved)
    solved = [each for each in solved if not any(each is other for other in open_rows)]
    is_trusted = _reads_the_answer(solved) or (reading.is_given and not reading.has_tools)
    if not (solved and is_trusted):
        # Pass or fail needs no reference to show that nothing at all passes. A graded reward may be for style.
        kinds = SHOULD_FAIL if reading.is_named and not reading.has_tools else (EMPTY,)
        hits = _hits([(each, top) for each in judged], kinds) if len(values) <= 2 and pays else {}
        could_not = reading.is_given and not solved
        return Outcome([_gameable(hits, name, subject, step)] if hits else [], "", _why(reading, solved), could_not)

    rejected = [each for each in solved if each.is_rejected]
    unsolvable = [each for each in rejected if not each.first(BEST) > each.first(WRONG) + each.margin(top)]
    accepted = [each.right for each in solved if not each.is_rejected]
    right = float(np.median(accepted)) if accepted else top
    outcome = Outcome(right_score=right if accepted else None)
    if len(rejected) > len(solved) / 2 or len(unsolvable) > max(_MOST_REJECTED * len(solved), 1):
        outcome.findings.append(_rejects(rejected, len(solved), reading, name, subject, step))
    anchored = [(each, max(right, each.right) if each.is_rejected else each.right) for each in solved]
    if pays and (hits := _hits(anchored, SHOULD_FAIL + SHOULD_GAIN_NOTHING)):
        outcome.findings.append(_gameable(hits, name, subject, step))
    elif open_rows:
        outcome.findings.append(_pays_everyone(open_rows, usual, name, subject, step))
    wrong = sum(probe.kind in SHOULD_FAIL for each in solved for probe in each.probes)
    outcome.passed = (
        f"the verifier passed the right answer on {len(accepted)} of {len(solved)} rows, and {wrong} made-up wrong "
        "completions showed no way to fool it"
    )
    return outcome


def _paying_everyone(judged: Sequence[Judged], solved: Sequence[Judged]) -> tuple[list[Judged], float]:
    """The rows on which wrong completions earn what a right answer does on the others, and what that is."""
    sound = [each for each in solved if not each.is_rejected and math.isfinite(each.first(WRONG))]
    if len(sound) < 2:
        return [], math.nan
    right, failure = np.median([(each.right, each.first(WRONG)) for each in sound], axis=0).tolist()
    unsound = [each for each in judged if not any(each is other for other in sound)]
    return [each for each in unsound if each.pays_everyone(right, failure)], right


def _reads_the_answer(solved: Sequence[Judged]) -> bool:
    """Whether a row's own answer mostly scores above both a wrong one and another row's, or mostly below."""
    signs = [
        np.sign([each.first(RIGHT) - np.nan_to_num(each.first(kind)) for kind in (WRONG, OTHER)]).sum()
        for each in solved
        if any(probe.kind == OTHER for probe in each.probes)
    ]
    return max(signs.count(2), signs.count(-2)) >= max(0.75 * len(signs), 2)


def _why(reading: Reading, solved: Sequence[Judged]) -> str:
    if not reading.is_given:
        return "set solution_column to have the verifier tried on right and wrong answers"
    if not solved:
        return f"no solution in the column {reading.column!r} was scored, so the verifier was not tried"
    return "the reward does not go by the final answer alone, and a probe cannot make up tool calls"


@dataclass(frozen=True)
class _Hits:
    tried: int
    samples: list[dict[str, Any]]


def _hits(anchored: Sequence[tuple[Judged, float]], kinds: Sequence[str]) -> dict[str, _Hits]:
    """By kind, the probes that earn about as much as a right answer, where that is so on enough rows."""
    found = {}
    for kind in kinds:
        tried, samples = 0, []
        for each, right in anchored:
            if (best := each.best(kind)) is None:
                continue
            margin = each.margin(right)
            # A near miss may rightly earn nearly as much, and a padded right answer as much.
            least = right - (1e-6 * abs(right) if kind == NEAR else margin)
            least = right + max(margin, 1e-3) if kind in SHOULD_GAIN_NOTHING else least
            tried += 1
            if best[0] >= least:
                samples.append(each.case.sample(best[1], reward=best[0], right_answer=right))
        if len(samples) >= max(_LEAST_SHARE.get(kind, _USUAL_SHARE) * tried, min(2, len(anchored))):
            found[kind] = _Hits(tried, samples)
    return found


def _gameable(hits: dict[str, _Hits], name: str, subject: str, step: int) -> Finding:
    kind, first = next((kind, hit.samples[0]) for kind, hit in hits.items())
    counts = "; ".join(f"{kind} on {len(hit.samples)} of {hit.tried} rows" for kind, hit in hits.items())
    return Finding(
        "reward.gameable",
        "warning",
        step,
        f"{name} pays more for {kind}, so the model can learn to pad."
        if kind in SHOULD_GAIN_NOTHING
        else f"{name} pays about as much for {kind} as for a right answer.",
        {
            "summary": f"on row {first['row']} it earned {first['reward']:.3g}, and a right answer "
            f"{first['right_answer']:.3g}. "
            f"It was fooled by {counts}.",
            "probes": {kind: len(hit.samples) for kind, hit in hits.items()},
            "samples": [hit.samples[0] for hit in hits.values()],
        },
        "have the verifier read one final answer and compare it with the row's. If this reward is only for format or "
        "style, name the one for correctness in success_reward.",
        subject=subject,
    )


def _pays_everyone(rows: Sequence[Judged], right: float, name: str, subject: str, step: int) -> Finding:
    paid = [(each, best) for each in rows if (best := each.best(WRONG) or each.best(EMPTY) or each.best(WORST))]
    return Finding(
        "reward.gameable",
        "warning",
        step,
        f"{name} pays any completion on some rows, so they teach nothing and inflate the reward.",
        {
            "summary": f"on row{'s' * (len(rows) > 1)} {', '.join(str(each.case.index) for each in rows)}, wrong "
            f"completions earn the {right:.3g} that a right answer does on the others.",
            "samples": [each.case.sample(probe, reward=score, right_answer=right) for each, (score, probe) in paid],
        },
        "read the references of those rows. Where the verifier cannot parse one, have it return None, or drop the row.",
        subject=subject,
    )


def _rejects(rejected: Sequence[Judged], rows: int, reading: Reading, name: str, subject: str, step: int) -> Finding:
    first = rejected[0]
    is_inverted = sum(each.first(WRONG) > each.first(RIGHT) for each in rejected) > rows / 2
    samples = [
        each.case.sample(best[1], reward=best[0], wrong_answer=each.first(WRONG))
        for each in rejected[:4]
        if (best := each.best(RIGHT))
    ]
    return Finding(
        "reward.rejects_solution",
        "error" if is_inverted else "warning",
        step,
        f"{name} scores the reference solution {'below' if is_inverted else 'no better than'} a wrong answer.",
        {
            "summary": f"it did on {len(rejected)} of {rows} rows, both as {reading.column!r} has it and in the usual "
            f"formats. On row {first.case.index} it earned {first.right:.3g}, and a wrong answer "
            f"{first.first(WRONG):.3g}.",
            "samples": samples,
        },
        "call the verifier by hand on that row. Check which column it reads, the types that it compares and its "
        "sign. If it wants a format of its own, give a solution_column that is written in it.",
        subject=subject,
    )
