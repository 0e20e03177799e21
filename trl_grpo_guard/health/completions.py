"""Do completions end, and do they say anything?"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from ..core.checks import Check, NotChecked, Outcome, Passed
from ..core.findings import Finding
from ..core.records import StepRecord
from ..core.rollouts import Rollouts
from .score import LASTING_STEPS
from .windows import Window, first_step_in, groups_in, mean_in, remember

_MOSTLY_CUT, _CUT_NO_MORE = 0.8, 0.6
_SHORTEST_CAP = 32  # A shorter length that never changes is more likely the length of the answer.
_READ_ROLLOUTS, _READ_WORDS = 16, 96
_LONG_LOOP = 16  # tokens


@dataclass
class Truncation(Check):
    link = "tokens"
    periodic = True
    cut: Window = field(default_factory=list)
    tied: Window = field(default_factory=list)
    first_share: float | None = None
    longest_mean: float = 0.0
    cut_rewards: list[float] = field(default_factory=list)  # up to two distinct ones, of rollouts that were cut off
    has_learned: bool = False
    is_high: bool = False
    since: int = 0

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if (share := self._share(record)) is not None:
            remember(self.cut, record, share, steps=LASTING_STEPS, groups=16)
            if self.first_share is None or record.step <= 3:
                self.first_share = mean_in(self.cut)
            if (tied := 1.0 if record.logged.reward_std == 0 else record.logged.tied) is not None:
                remember(self.tied, record, tied, steps=LASTING_STEPS, groups=16)
            if (rollouts := record.rollouts) is not None and len(self.cut_rewards) < 2:
                rewards = rollouts.score[rollouts.truncated & np.isfinite(rollouts.score)].tolist()
                self.cut_rewards = sorted({*self.cut_rewards, *rewards})[:2]
        elif not record.final:
            return
        if not self.cut:
            yield NotChecked("the share of truncated completions is not logged")
            return
        share, was_high = mean_in(self.cut), self.is_high
        self.is_high = share > (_CUT_NO_MORE if was_high else _MOSTLY_CUT)
        self.since = self.since if was_high else first_step_in(self.cut)
        if not self.is_high:
            self.has_learned = False
            yield Passed(
                f"{1 - share:.0%} of completions end by themselves"
                if record.logged.truncated is not None or record.final
                else ""
            )
            return
        course, has_enough = record.standing.course, groups_in(self.cut) >= (2 if record.final else 16)
        is_sound = not record.standing.is_falling
        learns = is_sound and (course in ("rising", "level") or record.standing.solved)
        # A run that has learned with its completions cut off has another reason if it fails later.
        learns = self.has_learned = learns or self.has_learned
        no_signal = bool(self.tied) and mean_in(self.tied) > 0.9
        is_wasted = no_signal or (share > 0.9 and len(self.cut_rewards) == 1)
        # Where those that are cut off still differ in reward, the cap leaves something to learn from.
        still_teaches = len(self.cut_rewards) > 1 and (share < 0.9 or course == "early")
        is_stuck = course == "flat" or (record.final and record.step >= 30)
        does_harm = not learns and (is_wasted or course not in ("early", "flat") or (is_stuck and not still_teaches))
        if (
            has_enough
            and (does_harm or learns or record.final)
            and (learns or course == "fallen" or not record.standing.is_falling)
        ):
            yield self._finding(record, share, does_harm, learns)
        yield NotChecked(f"{share:.0%} of completions are cut off")

    def _share(self, record: StepRecord) -> float | None:
        logged, cap = record.logged, record.run.max_completion_length
        if logged.truncated is not None or logged.length is None:
            return logged.truncated if logged.truncated is not None and 0 <= logged.truncated <= 1 else None
        # Older logs have only the mean length, which stands still at the cap when every completion hits it.
        before, self.longest_mean = self.longest_mean, max(self.longest_mean, logged.length)
        is_a_cap = logged.length == before >= _SHORTEST_CAP and logged.length % 1 == 0
        return float(logged.length >= 0.98 * cap if cap else is_a_cap)

    def _finding(self, record: StepRecord, share: float, does_harm: bool, learns: bool) -> Finding:
        cap, rollouts = record.run.max_completion_length or record.logged.longest, record.rollouts
        grew = (self.first_share or 0.0) < 0.5 and self.since > LASTING_STEPS
        if grew:
            proof = f"at the start {self.first_share:.0%} were, and most have been since step {self.since}"
            fix = "the model has learned not to stop. Make a finished completion earn more than one that is cut off."
        elif share > 0.995:
            proof = "none ends by itself, so the model may never stop"
            fix = (
                "read a completion. If it was cut before its answer, raise max_completion_length. If it goes on "
                "after it, check the end-of-sequence token and the chat template."
            )
        else:
            proof = "some do end, so the model can stop"
            fix = (
                "read a completion. If it was cut before its answer, raise max_completion_length. If it rambles on, "
                "a higher cap only costs more: ask for a shorter answer, or warm-start the model on some."
            )
        return Finding(
            "completion.truncated",
            "warning" if does_harm else "info",
            record.step,
            f"{share:.0%} of completions are cut off at the length limit{f' of {cap:.0f} tokens' if cap else ''}.",
            {
                "summary": f"{proof}.{' The reward is rising or high all the same.' * learns}",
                "share": share,
                "samples": rollouts.samples_where(rollouts.truncated, most=1) if rollouts and does_harm else [],
            },
            fix,
        )


@dataclass
class Degeneration(Check):
    link = "tokens"
    periodic = True
    empty: Window = field(default_factory=list)
    loops: Window = field(default_factory=list)
    longest: float = 0.0  # mean length
    was_sound: bool = False
    since: dict[str, int] = field(default_factory=dict)

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        rollouts, length = record.rollouts, record.logged.length
        self.longest = max(self.longest, length or 0.0)
        flags = _read(rollouts) if rollouts is not None and np.isfinite(rollouts.completion_hashes[0, 0]) else {}
        shares = {kind: sum(flagged.values()) / len(flagged) for kind, flagged in flags.items()}
        if not flags and length is not None:
            shares = {"empty": float(length <= min(1.5, self.longest / 2))}
        if not shares:
            return
        yield Passed()
        self.was_sound |= max(shares.values()) < 0.3
        for kind, share in shares.items():
            window = self.empty if kind == "empty" else self.loops
            is_full = remember(window, record, share, steps=LASTING_STEPS * self.was_sound, groups=16)
            least = 0.3 if kind in self.since else 0.75
            if not is_full or share + 0.2 <= least or mean_in(window) <= least:
                self.since.pop(kind, None)
                continue
            self.since.setdefault(kind, next((int(entry[0]) + 1 for entry in window if entry[3] > 0.5), record.step))
            places = [place for place, flagged in flags.get(kind, {}).items() if flagged][:2]
            yield self._finding(record, kind, mean_in(window), [rollouts.sample(*at) for at in places if rollouts])

    def _finding(self, record: StepRecord, kind: str, share: float, samples: list[dict[str, Any]]) -> Finding:
        length, standing = record.logged.length, record.standing
        # A few tokens that repeat may be the answer, as long as nothing has gone wrong with the reward.
        is_harmless = kind == "loops" and (length or 0) < _LONG_LOOP and standing.course not in ("fallen", "flat")
        what = "are empty" if kind == "empty" else "repeat a few tokens"
        lengths = "" if length is None else f" The mean length is {length:.3g}, and was {self.longest:.3g} at most."
        return Finding(
            "completion.degenerate",
            "info" if is_harmless else "warning",
            record.step,
            f"Completions {what}, since step {self.since[kind]}.",
            {
                "summary": f"{share:.0%} of the latest do.{lengths}".replace(
                    "latest do", "latest are" if kind == "empty" else "latest do"
                ),
                "since_step": self.since[kind],
                "samples": samples,
            },
            "if the reward pays for such text, as a length penalty or a count of words can, mend the reward. "
            "Otherwise lower learning_rate, and go back to a checkpoint from before.",
            subject=kind,
        )


def _read(rollouts: Rollouts) -> dict[str, dict[tuple[int, int], bool]]:
    """A few rollouts, spread over the groups, so that the cost does not grow with the batch."""
    places = np.argwhere(rollouts.present)
    chosen = places[np.linspace(0, len(places) - 1, min(_READ_ROLLOUTS, len(places))).astype(int)].tolist()
    width = rollouts.present.shape[1]
    texts = {(group, index): _own_text(rollouts.completions[group * width + index]) for group, index in chosen}
    return {
        "empty": {place: text is not None and not text.strip() for place, text in texts.items()},
        "loops": {place: text is not None and _loops(text) for place, text in texts.items()},
    }


def _own_text(completion: Any) -> str | None:
    """`None` for an agent's turns, which may rightly hold no text."""
    if isinstance(completion, str):
        return completion
    if len(completion) != 1 or completion[0].get("tool_calls"):
        return None
    return " ".join(value for key, value in completion[0].items() if key != "role" and isinstance(value, str))


def _loops(text: str) -> bool:
    tail = text[-12 * _READ_WORDS :]
    words = tail.split()[-_READ_WORDS:]
    if len(words) >= 6:
        return len(set(pairwise(words))) <= max(2, len(words) // 4)
    return len(tail) >= 24 and len(set(pairwise(tail[-_READ_WORDS:]))) <= len(tail[-_READ_WORDS:]) // 8
