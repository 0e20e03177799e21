"""What every reader gives: rows of numbers under TRL's keys, and notes between them, in the order of the log."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from ..monitor.records import EVALUATION_SET, LOGGED_KEYS

Row = dict[str, float]
# "running" is a run that is known not to have ended, or was killed. "unknown" is one whose log cannot tell.
State = Literal["finished", "interrupted", "crashed", "running", "unknown"]

# TRL's key, and what other trainers call it, the best first. `monitor/records.py` knows the keys of earlier TRLs.
ALIASES = {
    "step": ("global_step", "training/global_step", "eval_global_step", "steps", "iteration", "iter"),
    "epoch": ("training/epoch",),
    "loss": ("actor/pg_loss", "policy_loss", "training_loss"),
    "reward": ("critic/score/mean", "critic/rewards/mean", "rollout/reward_mean"),
    "reward_std": ("group_reward_std", "rollout/reward_std"),
    "kl": ("actor/kl_loss", "actor/reward_kl_penalty", "critic/kl"),
    "entropy": ("actor/entropy", "actor/entropy_loss", "entropy/mean", "entropy_loss"),
    "grad_norm": ("actor/grad_norm", "actor_grad_norm"),
    "learning_rate": ("actor/lr", "actor_lr", "lr"),
    "completions/mean_length": ("response_length/mean", "response_length"),
    "completions/max_length": ("response_length/max",),
    "completions/min_length": ("response_length/min",),
    "completions/clipped_ratio": ("response_length/clip_ratio", "response_clip_ratio"),
    "eval_loss": ("validation_loss",),
}
_MEANS = ("{}/mean", "{}_mean", "mean_{}", "{}/avg", "{}_avg", "avg_{}", "average_{}", "{}")
_REWARDS = [mean.format(name) for name in ("reward", "rewards", "total_reward") for mean in _MEANS]
# What people call these in logs of their own. A script may log one beside TRL's key, and then means something else.
OWN_NAMES = {
    "reward": _REWARDS,
    "reward_std": ["reward/std", "rewards/std", "rewards_std", "std_reward"],
    "eval_reward": [f"{prefix}{name}" for prefix in ("eval_", "val/", "val_") for name in _REWARDS],
    "kl": [mean.format(name) for name in ("kl", "kl_divergence") for mean in _MEANS],
    "entropy": [mean.format("entropy") for mean in _MEANS],
    "completion_length": [mean.format(name) for name in ("completion_length", "response_length") for mean in _MEANS],
}
RUN_COLUMNS = ("run", "run_id", "run_name", "Name", "Run")
COLUMNS_NAMED = 8  # in a message
CALL = "_step"  # W&B's count of the calls of `log`
TIME = "_timestamp"

# verl and OpenRLHF put the name of the data set into the key of its score.
_EVALUATION = re.compile(r"val/test_score/.+|val-core/.+/(?:reward|acc)/mean@\d+|eval_(?!rewards/).+_pass1")
_TRL_KEY = {alias: key for key, aliases in ALIASES.items() for alias in aliases}
_RANK = {alias: rank for rank, alias in enumerate(_TRL_KEY)}
_KNOWN = {*ALIASES, *_TRL_KEY, *LOGGED_KEYS, *chain.from_iterable(OWN_NAMES.values())}
_REWARD_FUNCTION = re.compile(r"rewards/(?P<name>[^/]+)(?P<figure>/mean|/std|)", re.IGNORECASE)
_TRACKER_SECTIONS = {"train": "", "eval": "eval_", "test": "test_"}
_TRAINING_KEYS = ("step", "epoch", "loss", "eval_loss", "grad_norm", "kl", "entropy", "train_runtime")
_STEP_OF_TOTAL = re.compile(r"(\d+) */ *(\d+)")  # ms-swift logs "35/500"
_MAX_STEP = 2**53


@dataclass(frozen=True)
class Note:
    """What a log says of its run. The latest word on each field stands.

    Attributes:
        new_run: The name of another run, which begins here.
        reached: A step that the run is known to have done.
        error: What a crashed run ended with.
        remark: A sentence on what had to be passed over or guessed.
        table: The key of a table in W&B, and its file.
        headline: That of the verdict which the guard sent to W&B.
    """

    new_run: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    max_steps: int | None = None
    reached: int | None = None
    state: State | None = None
    error: str = ""
    remark: str = ""
    table: tuple[str, Path] | None = None
    headline: str = ""


Entry = Row | Note


def to_row(cells: Iterable[tuple[str, Any]]) -> Row:
    """The numbers among `cells`, under TRL's keys. `step` is an int, and is left out where there is none."""
    row: Row = {}
    for key, value in cells:
        if value is None or value == "" or value is True or value is False:
            continue
        try:
            row[logged_name(key)] = float(value)
        except (TypeError, ValueError, OverflowError):
            row |= step_of_total(key, value)
    row.pop("", None)
    if "global_step" in row:  # Beside it, `step` is a tracker's own count.
        row.pop("step", None)
    # Of several aliases of one key, the best is renamed and the others stay as they are.
    for alias in sorted(_TRL_KEY.keys() & row.keys(), key=_RANK.__getitem__):
        if _TRL_KEY[alias] not in row:
            row[_TRL_KEY[alias]] = row.pop(alias)
    for number, key in enumerate(_evaluation_scores(tuple(row)), start=1):
        row.setdefault(evaluation_key(number), row[key])
    step = as_count(row.pop("step", None))
    return row if step is None else {"step": step, **row}


def step_of_total(key: str, value: Any) -> Row:
    """The step and the planned steps, if the cell holds both."""
    is_step = trl_key(logged_name(key)) in ("step", "global_step/max_steps")
    match = _STEP_OF_TOTAL.fullmatch(value) if is_step and isinstance(value, str) else None
    return {"step": float(match[1]), "max_steps": float(match[2])} if match else {}


def rows_by_run(records: Iterable[Mapping[str, Any]]) -> Iterator[Entry]:
    """The rows of `records`, each after the name of its run where a column gives that."""
    current = None
    for record in records:
        name = next((str(record[key]) for key in RUN_COLUMNS if record.get(key) not in (None, "")), current)
        if name and name != current:
            current = name
            yield Note(new_run=name)
        yield to_row(record.items())


@functools.lru_cache(maxsize=4096)
def logged_name(key: str) -> str:
    """The name that the trainer logged, or "" for a tracker's own bookkeeping."""
    name = key.strip().replace(" / ", "/")
    if name.lower() in (CALL, TIME):
        return name.lower()
    if name.startswith(("_", "profiling/", "Unnamed: ")):
        return ""
    section, _, rest = name.partition("/")
    if rest and section.lower() in _TRACKER_SECTIONS:
        name = _TRACKER_SECTIONS[section.lower()] + rest
    # People and notebooks write a heading as words, but the name of a reward function stays as it is.
    as_key = name.lower().replace(" ", "_")
    if as_key in _KNOWN or (name.isupper() and as_key.startswith(("guard/", "completions/", "val", "eval_"))):
        return as_key
    function = _REWARD_FUNCTION.fullmatch(name)
    return f"rewards/{function['name']}{function['figure'].lower()}" if function else name


def trl_key(name: str) -> str:
    return _TRL_KEY.get(name, name)


def evaluation_key(number: int) -> str:
    """The key of an evaluation set's reward. Sets are counted from 1."""
    return "eval_reward" if number == 1 else f"{EVALUATION_SET}{number}"


def has_training_keys(names: Iterable[str]) -> bool:
    return any(trl_key(name) in _TRAINING_KEYS or "reward" in name or name.startswith("completion") for name in names)


def likely_rewards(names: Iterable[str]) -> list[str]:
    """The names that may be that of the reward, the likeliest first."""
    words = ("reward", "score", "return", "acc", "correct", "success", "pass")
    means = [name for name in names if not re.search(r"std|var|min|max", name.lower().rpartition("/")[2])]
    return list(dict.fromkeys(name for word in words for name in means if word in name.lower()))


def no_reward_column(place: object, key: str, names: Sequence[str]) -> ValueError:
    listed = ", ".join((likely_rewards(names) or names)[:COLUMNS_NAMED])
    return ValueError(
        f"{place} has no column {key!r}. Name the one that holds the reward with --reward_key (in Python, "
        f"reward_key). Likely columns: {listed:.600}."
    )


def ended_with(error: str) -> Note:
    return Note(state="interrupted") if error == "KeyboardInterrupt" else Note(state="crashed", error=error)


def is_training(entry: Entry) -> bool:
    return isinstance(entry, dict) and ("loss" in entry or "reward" in entry)


def as_count(value: Any) -> int | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return int(number) if number.is_integer() and 0 <= number < _MAX_STEP else None


@functools.lru_cache(maxsize=64)
def _evaluation_scores(names: tuple[str, ...]) -> list[str]:
    return sorted(filter(_EVALUATION.fullmatch, names))
