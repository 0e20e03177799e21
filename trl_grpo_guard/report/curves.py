"""Which curves to show, in the order of diagnosis. The W&B workspace and the HTML report both draw from this list."""

import re
from dataclasses import dataclass
from typing import Literal

from ..monitor.rollouts import ROUTES

QUESTIONS = (
    "Is it learning, and fast enough?",
    "What is it learning, and is that what I meant?",
    "If not, why?",
    "Which run, and which checkpoint, do I ship?",
)
TASK_STATUSES = {
    "learning": "Trained on whenever its rows come up.",
    "staged": "Too hard for now, so easier stages or hints of it are trained on.",
    "resting": "Its groups all fail alike, so it is passed over for a few visits.",
    "mastered": "Nearly always solved, so it only comes back for reviews.",
    "blocked": "Never solved, and getting no closer. It is set aside, and tried again now and then.",
}
_LEVELS = ("token", "turn", "sequence")


@dataclass(frozen=True)
class Curve:
    """One chart.

    Attributes:
        lines: Legend label by key of `Trainer.log`. A `*` in a key stands for a name of the user's, and in its label
            for the same name. A curve with such a key has no other.
        hint: How to read it.
        scale: `share` runs from 0 to 1.
    """

    title: str
    lines: dict[str, str]
    hint: str
    scale: Literal["linear", "log", "share"] = "linear"
    stacked: bool = False


@dataclass(frozen=True)
class Section:
    """The curves behind some links of the verdict."""

    name: str
    question: str
    links: tuple[str, ...]
    curves: tuple[Curve, ...]


def key_pattern(key: str) -> str:
    """A regular expression for `key`, with a group for its `*`."""
    return "(.+)".join(map(re.escape, key.split("*")))


_PROGRESS = (
    Curve(
        "Reward",
        {
            "guard/reward/dataset": "whole dataset",
            "guard/reward/fresh": "fresh tasks",
            "reward": "all rollouts",
            "eval_reward": "evaluation",
        },
        "It should rise, and stay up. Compare runs on held-out prompts.",
    ),
    Curve(
        "Evidence of learning",
        {"guard/learning/evidence": "evidence"},
        "It climbs while fresh batches agree with the updates before them, and stays near 0 on noise.",
    ),
    Curve(
        "Gain so far",
        {"guard/learning/gain": "gain"},
        "What the updates have added to the reward, as read from the gradients.",
    ),
    Curve("Each reward", {"rewards/*/mean": "*"}, "One that never moves teaches nothing."),
    Curve(
        "Learning rate",
        {"learning_rate": "rate", "guard/learning/rate": "steered peak"},
        "A fall that follows a high rate calls for a lower one.",
    ),
)
_PATH = (
    Curve(
        "Success rate",
        {"guard/success/fresh": "fresh tasks", "guard/success/stage": "stages", "guard/success/review": "reviews"},
        "Only fresh tasks count as success. Stages and reviews are easier.",
        "share",
    ),
    Curve(
        "Tasks by status",
        {f"guard/tasks/{status}": status for status in TASK_STATUSES},
        "Tasks should end up mastered.",
        stacked=True,
    ),
)
_SIGNAL = (
    Curve(
        "Routes of groups",
        {f"guard/groups/{route}": route for route in ROUTES},
        "Only the groups marked train carry signal.",
        "share",
        stacked=True,
    ),
    Curve("Reward spread", {"reward_std": "std"}, "With no spread there is nothing to learn from."),
    Curve("Tied groups", {"frac_reward_zero_std": "tied"}, "They teach nothing.", "share"),
    Curve(
        "Make-up of a batch",
        {
            "guard/routing/filled": "filled",
            "guard/routing/stage_share": "stages",
            "guard/routing/review_share": "reviews",
        },
        "Filled is the share that is trained on, after refills.",
        "share",
    ),
    Curve("Refill rounds", {"guard/routing/refill_rounds": "rounds"}, "Each costs one more generation."),
)
_TOKENS = (
    Curve(
        "Completion length",
        {"completions/mean_length": "mean", "completions/max_length": "longest"},
        "Steady growth can mean that length is rewarded.",
    ),
    Curve(
        "Truncated and duplicates",
        {"completions/clipped_ratio": "truncated", "guard/completions/duplicates": "duplicates"},
        "Duplicates rise as the policy grows certain.",
        "share",
    ),
    Curve("Tokens generated", {"guard/tokens/generated": "total"}, "The model's own tokens, refills included."),
)
_SAMPLER = (
    Curve(
        "Sampler gap",
        {
            "guard/ratio/sampler_gap": "mean",
            "guard/ratio/sampler_gap_p99": "99th percentile",
            "guard/ratio/sampler_gap_max": "largest",
        },
        "|trainer − sampler| log-prob. It should be rounding.",
        "log",
    ),
    Curve("Effective sample size", {"guard/ratio/ess": "ESS"}, "It is 100% when the two agree.", "share"),
    Curve(
        "Divergence from the sampler",
        {"guard/ratio/kl": "KL", "guard/ratio/k3": "k3", "guard/ratio/chi2": "χ²"},
        "All are 0 when the two agree.",
    ),
    Curve(
        "Weight kept by the correction",
        {
            "guard/correction/kept": "all",
            "guard/correction/kept_short": "short",
            "guard/correction/kept_long": "long",
        },
        "Long completions should keep as much as short ones.",
    ),
)
_UPDATES = (
    Curve(
        "Entropy",
        {"entropy": "tokens", "guard/entropy/tool": "choice of tool"},
        "A fall to 0 before the task is solved is a collapse.",
    ),
    Curve("Gradient norm", {"grad_norm": "norm"}, "Look for spikes, and for a flat 0."),
    Curve("KL from the reference", {"kl": "KL", "guard/kl/beta": "β"}, "It should settle near kl_target."),
    Curve("Largest KL of a token", {"guard/kl/max": "largest"}, "Spikes here call for kl_clamp.", "log"),
    Curve(
        "Policy shift on a batch",
        {"guard/policy/approx_kl": "approximate KL"},
        "It is 0 until a batch is reused.",
    ),
    Curve(
        "Clipped share",
        {f"guard/policy/{level}/clipped": f"by {level}" for level in _LEVELS},
        "What each ratio level would clip.",
        "share",
    ),
    Curve(
        "Ratio spread",
        {f"guard/policy/{level}/spread": f"by {level}" for level in _LEVELS},
        "Set it against the clip range.",
    ),
    Curve(
        "Effect of updates",
        {"guard/update/changed_share": "weights changed", "guard/update/skipped": "updates skipped"},
        "Updates below the weights' precision change nothing.",
    ),
)
_HACKING = (
    Curve(
        "Training against shadow score",
        {"guard/shadow/train_score": "training", "guard/shadow/score": "shadow", "guard/shadow/gap": "gap"},
        "The two should rise together.",
    ),
    Curve("Rewards against other rows", {"guard/swap/*": "*"}, "One that checks the answer should pay little here."),
    Curve("Watched behaviours", {"guard/behavior/*": "*"}, "A climb can be a hack that pays."),
)

SECTIONS = (
    Section("Progress", "Is it learning?", ("progress",), _PROGRESS),
    Section("Path", "Does any rollout succeed?", ("path",), _PATH),
    Section("Signal", "Do rewards vary within groups?", ("signal",), _SIGNAL),
    Section("Tokens", "What is trained on?", ("tokens",), _TOKENS),
    Section("Sampler", "Do sampler and trainer agree?", ("sampler",), _SAMPLER),
    Section("Updates", "Does the policy move steadily?", ("reference", "updates"), _UPDATES),
    Section("Hacking", "Is the reward earned?", ("hacking",), _HACKING),
)
