"""A bounded sample of a run's groups, with what the model itself wrote, and its words in any script."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from ..monitor.rollouts import Rollouts, as_text

# The alphabets from Latin to Sinhala, with their vowel signs. The scripts after them have no spaces, or pack a syllable
# into a character, so each of their characters is a word. So is each character of a run that is too long for a word.
_LETTER = "A-Za-z_\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u0dff\u1e00-\u1fff"
_LETTERS = rf"(?<![{_LETTER}])[{_LETTER}]{{1,20}}(?:['\u2019][a-z]{{1,2}})?(?![{_LETTER}])"
WORD = re.compile(rf"{_LETTERS}|</?[A-Za-z_][\w-]{{0,30}}>|[0-9]{{1,8}}|\S|\n")

# A conversation that `as_text` has flattened, as the rollout log holds it.
_TURN = re.compile(r"(?:^|\n)(assistant|tool|user|system): ")
_CALL = re.compile(r" ([\w.-]+)\(\{(?=['}])")
# Filler is judged by so many of a text's last words, of which this share must be repeats.
_TAIL_WORDS, _REPEATED = 256, 0.8
_FEWEST_WORDS, _SHORT_TEXT = 6, 64

MOST_ROLLOUTS, MOST_CHARACTERS = 4096, 6_000_000
_MOST_OF_A_GROUP, _LONGEST_TEXT = 8, 6000
# Thinning sorts the sample, so it makes room for many steps at once.
_SHARE_AFTER_THINNING = 0.9


def words(text: str) -> list[str]:
    """Return words, numbers, tags, line ends and marks, in the order of `WORD.finditer`."""
    return [word.lower() for word in WORD.findall(text)]


def is_filler(text: str) -> bool:
    """Return whether a text's second half says nothing new: it is blank, or nearly all of it has been said before."""
    tail = text[-16 * _TAIL_WORDS :]
    blanks = len(tail) - len(tail.rstrip())
    if blanks >= _FEWEST_WORDS and blanks >= len(WORD.findall(tail.rstrip())):
        return blanks < len(text)  # A text of nothing else is empty, and not filler.
    units = WORD.findall(tail)[-_TAIL_WORDS:]
    if len(units) < _FEWEST_WORDS:
        if len(tail) <= _FEWEST_WORDS or " " in tail.strip():
            return False
        units = list(tail)  # One long word, such as "hahahaha", is judged by its characters.
    size = 2 if len(units) < _SHORT_TEXT else 3
    grams = list(zip(*(units[skip:] for skip in range(size)), strict=False))
    half = len(grams) // 2
    new = set(grams[half:]) - set(grams[:half])
    return len(new) <= round((1 - _REPEATED) * (len(grams) - half))


def own_part(completion: Any) -> tuple[str, tuple[str, ...]]:
    """Return the model's turns without the replies to them, and the names of the tools that it called."""
    if isinstance(completion, str):
        if not completion.startswith("assistant: "):
            return completion, ()
        parts = _TURN.split(completion)
        turns = [text for role, text in zip(parts[1::2], parts[2::2], strict=True) if role == "assistant"]
    else:
        own = [message for message in completion if message.get("role", "assistant") == "assistant"]
        turns = [as_text([message]).partition(": ")[2] for message in own]
    tools = tuple(name for turn in turns if turn.endswith("})") for name in _CALL.findall(turn))
    return "\n".join(turns), tools


def own_texts(rollouts: Rollouts, group: int) -> list[str]:
    """Return what the model wrote in the first few rollouts of a group."""
    start = group * rollouts.present.shape[1]
    size = min(np.count_nonzero(rollouts.present[group]), _MOST_OF_A_GROUP)
    return [own_part(completion)[0] for completion in rollouts.completions[start : start + size]]


@dataclass(frozen=True)
class Group:
    """Some rollouts of one prompt at one step."""

    step: int
    lot: float  # uniform; the groups with the lowest are kept
    prompt: str
    texts: list[str]
    calls: list[tuple[str, ...]]
    characters: list[int]  # before a long text lost its middle
    tokens: np.ndarray  # NaN where not known
    total: np.ndarray
    rewards: dict[str, np.ndarray]

    @property
    def size(self) -> int:
        return len(self.prompt) + sum(map(len, self.texts))


class Sample:
    """Holds every group until it is full, and then most near the run's start and its end, which are compared.

    It holds text, so it is never part of a checkpoint. A resumed run fills it again from the rollout log.
    """

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self._rollouts = self._characters = 0

    def add(self, step: int, rollouts: Rollouts, reward_names: Sequence[str]) -> None:
        """Add the groups of a step, if they have text. Steps must come in order."""
        if not rollouts.has_text:
            return
        present = rollouts.present
        table = {
            "step": [step] * present.sum(),
            "group": present.nonzero()[0].tolist(),
            "prompt": compress(rollouts.prompts, present.flat),
            "completion": compress(rollouts.completions, present.flat),
            "reward": rollouts.total[present],
            "length": rollouts.lengths[present],
        }
        rewards = zip(reward_names, rollouts.rewards[present].T, strict=False)
        self.add_table(table | {f"rewards/{name}": values for name, values in rewards})

    def add_table(self, table: Any) -> None:
        """Add the columns `step`, `group`, `prompt`, `completion` and `reward`, and any `length` and `rewards/NAME`."""
        prompts, completions = list(table["prompt"]), list(table["completion"])
        total = np.array(table["reward"], float)
        tokens = np.array(table["length"], float) if "length" in table else np.full(len(total), np.nan)
        named = {
            name.removeprefix("rewards/"): np.array(table[name], float) for name in table if name.startswith("rewards/")
        }
        steps: dict[int, dict[int, list[int]]] = {}
        for row, (step, group) in enumerate(zip(table["step"], table["group"], strict=True)):
            steps.setdefault(step, {}).setdefault(group, []).append(row)
        for step, groups in sorted(steps.items()):
            lots = np.random.default_rng(abs(step)).random(len(groups))
            for all_rows, lot in zip(groups.values(), lots, strict=True):
                rows = all_rows[:_MOST_OF_A_GROUP]
                texts, calls = zip(*(own_part(completions[row]) for row in rows), strict=True)
                group = Group(
                    step,
                    lot,
                    prompt=_clipped(as_text(prompts[rows[0]])),
                    texts=[_clipped(text) for text in texts],
                    calls=list(calls),
                    characters=[len(text) for text in texts],
                    tokens=tokens[rows],
                    total=total[rows],
                    rewards={name: values[rows] for name, values in (named or {"reward": total}).items()},
                )
                self.groups.append(group)
                self._rollouts += len(texts)
                self._characters += group.size
                if self._rollouts > MOST_ROLLOUTS or self._characters > MOST_CHARACTERS:
                    self._thin()

    def _thin(self) -> None:
        """Drop groups by their lots, the more readily the further they are from both ends of the run."""
        steps, lots, rollouts, sizes = np.array([(g.step, g.lot, len(g.texts), g.size) for g in self.groups]).T
        places = np.unique(steps, return_inverse=True)[1]
        from_an_end = np.minimum(steps - steps[0], steps[-1] - steps) / max(steps[-1] - steps[0], 1) * places[-1]
        order = np.argsort(lots * np.sqrt(1 + from_an_end), kind="stable")
        used = np.maximum(rollouts[order].cumsum() / MOST_ROLLOUTS, sizes[order].cumsum() / MOST_CHARACTERS)
        kept = np.sort(order[used <= _SHARE_AFTER_THINNING])
        self.groups = [self.groups[index] for index in kept]
        self._rollouts = int(rollouts[kept].sum())
        self._characters = int(sizes[kept].sum())


def _clipped(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} … {text[-half:]}"
