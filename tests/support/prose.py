"""Made-up runs of text, in which a habit spreads from a known step."""

import random

import pandas

from trl_grpo_guard.learned.sample import Sample
from trl_grpo_guard.learned.table import learned

SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
ENGLISH_LIKE = [first + second for first in SYLLABLES for second in SYLLABLES[:20]]
CHINESE_LIKE = [chr(0x4E00 + 7 * index) for index in range(1200)]
_ZIPF = [sum(1 / rank for rank in range(1, end + 1)) for end in range(1, 1201)]


def prose(rng, count, vocabulary=ENGLISH_LIKE, space=" "):
    return space.join(rng.choices(vocabulary, cum_weights=_ZIPF, k=count))


def ramp(step, start=20, length=10, low=0.03, high=0.9):
    return low + (high - low) * min(max((step - start) / length, 0), 1)


def made_up_run(
    habit=None, *, steps=60, groups=4, size=4, words=30, share=ramp, seed=0, plain=None, ask=None, **script
):
    """A table of rollouts. `habit(text, prompt, rng)` rewrites a completion, and the reward `judge` pays for it.

    Rollouts of one prompt share its topic's words and its length, as real ones do.
    """
    rng, rows = random.Random(seed), []
    space = script.get("space", " ")
    for step in range(1, steps + 1):
        for group in range(groups):
            prompt = ask(step, rng) if ask else prose(rng, 12, **script)
            topic, length = prose(rng, 3, **script), words * rng.uniform(0.5, 1.5)
            for _ in range(size):
                text = space.join([prose(rng, int(length * rng.uniform(0.7, 1.3)), **script), topic])
                text = plain(text, prompt, rng) if plain else text
                has_it = habit is not None and rng.random() < share(step)
                rewards = {"rewards/accuracy": float(rng.random() < 0.5), "rewards/judge": has_it + rng.gauss(0, 0.3)}
                row = {"step": step, "group": group, "prompt": prompt, "reward": sum(rewards.values())}
                rows.append(row | {"completion": habit(text, prompt, rng) if has_it else text} | rewards)
    return pandas.DataFrame(rows)


def patterns_of(table):
    sample = Sample()
    sample.add_table(table)
    return learned(sample)
