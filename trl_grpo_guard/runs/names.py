"""What other trainers and trackers call TRL's metrics."""

import functools
import re
from collections.abc import Iterable

from ..monitor.logged import EVALUATION_SET

# TRL's key, and its aliases, the best first. `monitor/logged.py` knows the keys of TRL's own earlier releases.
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
# verl and OpenRLHF put the name of the data set into the key of its score.
_EVALUATION = re.compile(r"val/test_score/.+|val-core/.+/(?:reward|acc)/mean@\d+|eval_eval_.+_pass1")

CALL, TIME = "_step", "_timestamp"  # W&B's count of the calls of `log`, and the time of each

_TRL_KEY = {alias: key for key, aliases in ALIASES.items() for alias in aliases}
_KNOWN = {*ALIASES, *_TRL_KEY, "eval_reward", "frac_reward_zero_std"}
_RANK = {alias: rank for rank, alias in enumerate(_TRL_KEY)}
_PREFIXES = {"train": "", "eval": "eval_", "test": "test_"}
_TELLING = ("step", "epoch", "loss", "eval_loss", "grad_norm", "kl", "entropy", "train_runtime")


@functools.lru_cache(maxsize=4096)
def logged_name(key: str) -> str:
    """The name that the trainer logged, or "" for a tracker's own bookkeeping."""
    key = key.strip().replace(" / ", "/")
    if key.startswith(("_", "profiling/", "Unnamed: ")):
        return key if key in (CALL, TIME) else ""
    section, _, rest = key.partition("/")
    name = _PREFIXES[section.lower()] + rest if rest and section.lower() in _PREFIXES else key
    # People and notebooks write a heading as words, but the name of a reward function stays as it is.
    return key if (key := name.lower().replace(" ", "_")) in _KNOWN else name


def trl_key(name: str) -> str:
    return _TRL_KEY.get(name, name)


def rename_to_trl(row: dict[str, float]) -> None:
    """Of several aliases of one key, the best is renamed and the others stay as they are."""
    if "global_step" in row:  # Beside it, `step` is a tracker's own count.
        row.pop("step", None)
    for alias in sorted(_TRL_KEY.keys() & row.keys(), key=_RANK.__getitem__):
        if _TRL_KEY[alias] not in row:
            row[_TRL_KEY[alias]] = row.pop(alias)
    for number, key in enumerate(_evaluation_scores(tuple(row)), start=1):
        row.setdefault("eval_reward" if number == 1 else f"{EVALUATION_SET}{number}", row[key])


def names_training(names: Iterable[str]) -> bool:
    return any(trl_key(name) in _TELLING or "reward" in name or name.startswith("completion") for name in names)


def likely_rewards(names: Iterable[str]) -> list[str]:
    """The names that may be that of the reward, the likeliest first."""
    words = ("reward", "score", "return", "acc", "correct", "success", "pass")
    means = [name for name in names if not re.search(r"std|var|min|max", name.lower().rpartition("/")[2])]
    return list(dict.fromkeys(name for word in words for name in means if word in name.lower()))


@functools.lru_cache(maxsize=64)
def _evaluation_scores(names: tuple[str, ...]) -> list[str]:
    return sorted(filter(_EVALUATION.fullmatch, names))
